"""Finding the slot behind one position of one request."""

from typing import NamedTuple

from kvscope.analysis.tables import Tables
from kvscope.analysis.words import numbered, quoted
from kvscope.log.events import Access, Cut, Event, Pool, Release, Request, Table, Write
from kvscope.log.store import EventLog
from kvscope.log.validation import unknown


class Place(NamedTuple):
    pool: str
    slot: int
    layer: int
    head: int
    dim: int


class Sighting(NamedTuple):
    event_index: int
    event: Access | Table
    slot: int


class Whereabouts:
    """Where the log last put one position of one request."""

    def __init__(self, request: str, position: int, layer: int | None, head: int | None) -> None:
        self.request, self.position, self.layer, self.head = request, position, layer, head
        self.pools: dict[str, Pool] = {}
        self.by_layer = False  # whether the position was accessed a few layers at a time
        self.opening = range(0)  # the events that stand in for those that were cut
        self.resolved: dict[int, list[int]] = {}  # the slots of writes that lean on a block table
        self._names: list[str] = []  # those declared, up to the request's own
        self._access: Sighting | None = None
        self._latest: Sighting | None = None
        self._released: int | None = None
        self._last = -1
        self._reach = 0

    def scan(self, log: EventLog, last: int) -> None:
        tables, self._last, cut = Tables(), last, None
        for index, event in log.timed(enumerate(log.between(0, last + 1))):
            if cut is not None and event.step is not None:
                self.opening, cut = range(cut, index), None
            if isinstance(event, Access):
                if event.slots is None and event.blocks is None and isinstance(event, Write):
                    self.resolved[index] = tables.blocks(event, self.pools[event.pool].block_size)
                if event.request == self.request:
                    self._see_access(index, event, tables)
            elif isinstance(event, Table):
                tables.apply(event)
                if event.request == self.request:
                    self._see_table(index, event)
            elif isinstance(event, Release):
                if event.holder == self.request and self._latest and self._released is None:
                    pool = self.pools[self._latest.event.pool]
                    if event.pool == pool.pool and self._latest.slot // pool.block_size in event.blocks:
                        self._released = index
            elif isinstance(event, Pool):
                self.pools[event.pool] = event
            elif isinstance(event, Request) and self.request not in self._names[-1:]:
                self._names.append(event.request)
            elif isinstance(event, Cut) and cut is None:
                cut = index
        if cut is not None:
            self.opening = range(cut, last + 1)

    def settle(self, at_cursor: bool, until: str) -> tuple[int, Event, Place, int]:
        """The event that names the slot, the place, and the moment at which to look into it.

        That is the cursor while the request holds the block. Otherwise it is its last access.
        """
        if self.request not in self._names[-1:]:
            raise ValueError(unknown("request", self.request, self._names) + until)
        head, held = self.head, at_cursor and self._released is None
        seen = self._latest if held else self._access or self._latest
        if seen is None:
            scope = "" if self.layer is None else f" in layer {self.layer}"
            scope += "" if head is None else f" in head {head}"
            reach = f"its accesses reach position {self._reach - 1}" if self._reach else "it has no accesses"
            lacks = f"has no KV for position {self.position}{scope}{until}"
            raise ValueError(f"request {quoted(self.request)} {lacks}: {reach}")
        index, event, slot = seen
        pool = self.pools[event.pool]
        if head is not None and head not in pool.heads:
            raise ValueError(
                f"pool {quoted(pool.pool)} stores {numbered('head', pool.heads)}, not head {head}"
            )
        layers = event.layers or pool.layers if isinstance(event, Access) else pool.layers
        layer = layers[0] if self.layer is None else self.layer
        last = self._last if self._released is None else self._released - 1
        heads, dims = (event.heads, event.dims) if isinstance(event, Access) else (None, None)
        head = (heads or pool.heads)[0] if head is None else head
        place = Place(pool.pool, slot, layer, head, min(dims)[0] if dims else 0)
        return index, event, place, last if held or isinstance(event, Table) else index

    def slot(self, name: str, block: int, offset: int, until: str) -> Place:
        """The place of a slot that is asked about directly."""
        if name not in self.pools:
            raise ValueError(unknown("pool", name, self.pools) + until)
        pool = self.pools[name]
        if not pool.numbered:
            raise ValueError(f"pool {quoted(name)} gives no block numbers, so it has no slots to follow")
        layer = pool.layers[0] if self.layer is None else self.layer
        head = pool.heads[0] if self.head is None else self.head
        for what, given, stored in (
            ("block", block, range(pool.blocks)),
            ("offset", offset, range(pool.block_size)),
            ("layer", layer, pool.layers),
            ("head", head, pool.heads),
        ):
            if given not in stored:
                raise ValueError(f"pool {quoted(name)} has no {what} {given}")
        return Place(name, block * pool.block_size + offset, layer, head, 0)

    def name(self, place: Place, offset: bool = True) -> str:
        if place.slot == -1:
            return f"{place.pool} slot -1, which is padding"
        block = f"{place.pool} block {place.slot // self.pools[place.pool].block_size}"
        return f"{block} (slot {place.slot})" if offset else block

    def row(self, index: int, write: Write, slot: int) -> int | None:
        """The last of a write's rows that goes to `slot`."""
        if write.slots is not None:
            return len(write.slots) - 1 - write.slots[::-1].index(slot) if slot in write.slots else None
        size = self.pools[write.pool].block_size
        blocks, (wanted, offset) = self.resolved.get(index, write.blocks) or [], divmod(slot, size)
        if wanted not in blocks:
            return None
        rows = (n * size + offset - write.start % size for n, block in enumerate(blocks) if block == wanted)
        return max((row for row in rows if 0 <= row < write.size), default=None)

    def _see_access(self, index: int, event: Access, tables: Tables) -> None:
        pool = self.pools[event.pool]
        layers = pool.layers if event.layers is None else event.layers
        if not layers or (self.layer is not None and self.layer not in layers):
            return
        if event.heads and self.head in pool.heads and self.head not in event.heads:
            return
        length = event.size
        self._reach = max(self._reach, event.start + length)
        if not 0 <= self.position - event.start < length:
            return
        if event.slots is not None:
            slot = event.slots[self.position - event.start]
        else:
            number = self.position // pool.block_size - event.start // pool.block_size
            if not (found := tables.blocks(event, pool.block_size)[number : number + 1]):
                return
            slot = self._slot(pool, found[0])
        self.by_layer = layers != pool.layers
        self._access = self._latest = Sighting(index, event, slot)
        self._released = None

    def _see_table(self, index: int, event: Table) -> None:
        pool = self.pools[event.pool]
        number = self.position // pool.block_size - event.start
        stored = self.layer is None or self.layer in pool.layers
        if stored and 0 <= number < len(event.blocks) and event.blocks[number] != -1:
            self._latest = Sighting(index, event, self._slot(pool, event.blocks[number]))
            self._released = None

    def _slot(self, pool: Pool, block: int) -> int:
        return -1 if block == -1 else block * pool.block_size + self.position % pool.block_size
