"""The opening of a cut log: events that rebuild the cache as it was where the kept stretch begins.

It writes each slot again, for the request whose KV it held, so a wrong hit on it still shows.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

from msgspec.structs import replace

from kvscope.analysis.checks.labels import UNKNOWN, UNWRITTEN, Chain, Label, Pending, settle
from kvscope.analysis.checks.shadows import Block, PoolShadow
from kvscope.analysis.checks.state import State
from kvscope.analysis.ordering import lane_of
from kvscope.analysis.tables import table_key
from kvscope.log import events as ev
from kvscope.log.store import EventLog

OPENING = "before the cut"
"""The source line of an opening's events, and the holder of its blocks while it fills them."""

LATE_MENTIONS = 64
"""This many of the last requests to finish stay declared, since a live log may yet name them."""


class Content(NamedTuple):
    request: str
    position: int
    slot: int
    digest: ev.Name | None


class Opening:
    """For the events that `state` has checked. If `growing`, events that no check has seen will follow."""

    def __init__(self, state: State, growing: bool) -> None:
        self._state, self._growing = state, growing
        self.lossy = False
        """Whether some content could not be rebuilt, once `events` has run."""
        self.standing: list[ev.Event] = []
        """The lines that hold for the whole run. The `cut` line comes right after them."""
        self.accesses: dict[str, int] = {}
        """Each lane's last."""
        self._finished: dict[str, ev.Finish] = {}
        self._tables: dict[str, ev.Table] = {}
        # The line that describes each node, and its block and number of copies by pool.
        self._nodes: dict[ev.Name, tuple[ev.Store, dict[str, tuple[int | None, int]]]] = {}
        for index, event in enumerate(state.log.between(0, state.events)):
            match event:
                case ev.Access() | ev.Copy():
                    self.accesses[lane_of(event.stream, event.rank)] = index
                case ev.Table():
                    self._tables[table_key(event)] = event
                case ev.Store():
                    self._store(event)
                case ev.Evict():
                    self._evict(event)
                case ev.Finish():
                    self._finished[event.request] = event
                case ev.Config() | ev.Pool() | ev.Vocab() | ev.Group() | ev.Note(what=ev.UNOBSERVED):
                    self.standing.append(event)

    def events(self, stop: int, ranks: list[int]) -> Iterator[ev.Event]:
        """For a stretch that ends at index `stop`. `state` must not advance meanwhile."""
        stretch = self._state.log.between(self._state.events, stop)
        named = {name for event in stretch for name in _requests_in(event)}
        for event in chain(self.standing, self._cuts(ranks), self._cache(named), _barrier(ranks)):
            yield replace(event, t=None, step=None, at=event.at or OPENING)

    def _cuts(self, ranks: list[int]) -> Iterator[ev.Cut]:
        groups = self._state.decisions.groups
        for rank in sorted({rank for votes in groups.values() for rank in votes.taken}) or ranks[:1]:
            own = {name: votes for name, votes in groups.items() if rank in votes.taken}
            decided = {name: votes.taken[rank] for name, votes in own.items()}
            history = {name: digest for name, votes in own.items() if (digest := votes.history[rank])}
            yield ev.Cut(decided=decided, history=history, rank=rank)

    def _cache(self, named: set[str]) -> Iterator[ev.Event]:
        state = self._state
        blocks = [event for pool in state.pools.values() for event in self._blocks(pool)]
        tables = [
            replace(last, start=0, blocks=state.accesses.tables.rows[key][:])
            for key, last in self._tables.items()
            if last.row is not None or last.request not in self._finished or last.request in named
        ]
        stores = [
            replace(first, pool=pool, block=block, copies=number)
            for first, copies in self._nodes.values()
            for pool, (block, number) in copies.items()
        ]
        kept = named | {name for event in (*blocks, *tables, *stores) for name in _requests_in(event)}
        kept |= state.chains.keys() - list(self._finished)[:-LATE_MENTIONS]
        yield from _requests(state.log, state.events, kept)
        yield from (*blocks, *tables, *self._lingering(), *stores)
        yield from (finish for name, finish in self._finished.items() if name in kept)

    def _lingering(self) -> Iterator[ev.Event]:
        """Evict again what the cache has evicted and still holds, since that may end as a leak."""
        for block, index in self._state.evictions.lingering().items():
            evict = self._state.log[index]
            assert isinstance(evict, ev.Evict)
            yield ev.Store(evict.node, evict.pool, block.number, rank=evict.rank)
            yield replace(evict, by=None)

    def _store(self, event: ev.Store) -> None:
        first, copies = self._nodes.get(event.node) or (event, {})
        copies[event.pool] = event.block, event.copies
        self._nodes[event.node] = first if first.tokens or not event.tokens else event, copies

    def _evict(self, event: ev.Evict) -> None:
        copies = self._nodes[event.node][1] if event.node in self._nodes else {}
        if (gone := copies.pop(event.pool, None)) and event.copies:
            copies[event.pool] = gone[0], event.copies
        if not copies:
            self._nodes.pop(event.node, None)

    def _blocks(self, pool: PoolShadow) -> Iterator[ev.Event]:
        known: list[int] = []
        unknown: list[int] = []
        holds: dict[str, list[int]] = defaultdict(list)
        contents: list[Content] = []
        for number, block in pool.blocks.items():  # free ones too: a use after free finds their content
            rest = self._read(block, contents)
            whole = all(label is UNWRITTEN for label in rest)
            self.lossy |= not whole and any(label is not UNKNOWN for label in rest)
            if not block.unclaimed:
                (known if whole else unknown).append(number)
            for holder, references in block.holders.items():
                holds[holder] += [number] * len(references)

        def own(op: type[ev.Ownership], blocks: list[int], holder: str) -> list[ev.Event]:
            return [op(pool.name, blocks, holder, rank=pool.event.rank)] if blocks else []

        yield from own(ev.Alloc, known, OPENING) + own(ev.Adopt, unknown, OPENING)
        contents.sort(key=lambda content: content[:3])
        for request, group in groupby(contents, lambda content: content.request):
            written = list(group)
            numbers = sorted({content.slot // pool.size for content in written})
            blocks = [number for number in numbers if not pool.blocks[number].unclaimed]
            yield from own(ev.Hold, blocks, request)
            yield from _writes(pool, written)
            yield from own(ev.Release, blocks, request)
        for holder, blocks in holds.items():
            yield from own(ev.Hold, blocks, holder)
        yield from own(ev.Release, known + unknown, OPENING)

    def _read(self, block: Block, contents: list[Content]) -> list[Label | None]:
        """Add what writes can bring back. Returns the other slots' labels, or None where there is no one."""
        pool, rest = block.pool, list[Label | None]()
        # Later reads of what a fault has spoiled follow from that fault, and must not become new findings.
        chains = self._state.chains
        if self._growing and (block.blames or any(chains[n].lost for n in block.holders if n in chains)):
            return [None]
        for offset in range(pool.size):
            label, *others = (settle(shadow.labels[offset]) for shadow in block.shadows)
            fact = block.shadows[0].facts[offset]
            if any(other != label for other in others):
                rest.append(None)
            elif not (
                fact and (writer := fact.origin.chain) and _is_current(label, writer, offset + fact.shift)
            ):
                rest.append(label)
            elif self._growing and fact.origin.blamed(offset + fact.shift, "foreign-read"):
                rest.append(None)
            else:
                slot, position = block.number * pool.size + offset, offset + fact.shift
                contents.append(Content(writer.name, position, slot, _digest(block, offset)))
        return rest


def _digest(block: Block, offset: int) -> ev.Name | None:
    """That of the one write that made the whole slot, unless a fault already explains wrong bytes there."""
    pool, (fact, *others) = block.pool, [shadow.facts[offset] for shadow in block.shadows]
    assert fact is not None
    origin, position = fact.origin, offset + fact.shift
    alike = (origin.part, origin.pool.dtype, origin.pool.event.digest) == (
        pool.whole,
        pool.dtype,
        pool.event.digest,
    )
    single = all(other and other.origin is origin for other in others)
    if origin.digests and alike and single and not origin.blamed(position, "corrupt-bytes"):
        return origin.digests[position - origin.start]
    return None


def _barrier(ranks: list[int]) -> Iterator[ev.Event]:
    """Every rank sees the whole opening done."""
    if len(ranks) > 1:
        first, *others = ranks
        yield from (ev.Record(f"{OPENING}@{rank}", rank=rank) for rank in others)
        yield from (ev.Sync(f"{OPENING}@{rank}", rank=first) for rank in others)
        yield ev.Record(f"{OPENING}@{first}", rank=first)
        yield from (ev.Sync(f"{OPENING}@{first}", rank=rank) for rank in others)


def _requests_in(event: ev.Event) -> list[str]:
    return [name for field in ("request", "holder", "by") if (name := getattr(event, field, None))]


def _requests(log: EventLog, stop: int, names: set[str]) -> Iterator[ev.Event]:
    requests: dict[str, tuple[ev.Request, list[int]]] = {}
    for event in log.between(0, stop):
        match event:
            case ev.Request() if event.request in names:
                requests[event.request] = event, list(event.tokens)
            case ev.Append() if event.request in requests:
                requests[event.request][1].extend(event.tokens)
            case ev.Rollback() if event.request in requests:
                del requests[event.request][1][event.length :]
    for name, (request, tokens) in requests.items():
        yield replace(request, tokens=tokens[: len(request.tokens)])
        if reply := tokens[len(request.tokens) :]:
            yield ev.Append(name, reply, rank=request.rank)


def _is_current(label: object, writer: Chain, position: int) -> bool:
    """Whether writing that position again would give this label. After a rollback it may not."""
    if isinstance(label, Pending):
        return label.future is writer.future
    return position + 1 < len(writer.labels) and writer.labels[position + 1] == label


def _writes(pool: PoolShadow, contents: list[Content]) -> Iterator[ev.Write]:
    runs: list[list[Content]] = []
    open_at: dict[tuple[int, bool], list[list[Content]]] = defaultdict(list)  # by the position that is next
    for content in contents:
        waiting = open_at[content.position, content.digest is None]
        run = waiting.pop(0) if waiting else []
        if not run:
            runs.append(run)
        run.append(content)
        open_at[content.position + 1, content.digest is None].append(run)
    for run in runs:
        digests = [content.digest for content in run if content.digest is not None]
        slots = [content.slot for content in run]
        yield ev.Write(
            pool.name, run[0].request, run[0].position, slots, digests=digests or None, rank=pool.event.rank
        )
