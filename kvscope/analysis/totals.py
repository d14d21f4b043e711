"""A run in numbers, step by step: occupancy, hits and transfers. A free block costs nothing here."""

from collections import Counter
from collections.abc import Iterator
from math import nan, prod
from typing import NamedTuple

from msgspec.structs import replace

from kvscope.analysis.parts import Change
from kvscope.analysis.state import State
from kvscope.analysis.tables import joined
from kvscope.layouts import Layout
from kvscope.log.budget import OverBudgetError
from kvscope.log.chunks import TraceError
from kvscope.log.events import Access, Copy, Event, Evict, Lookup, Pool, Step, Store, Table
from kvscope.log.store import EventLog

STATES = ("free", "cached", "held", "in flight", "sink")
FREE, CACHED, HELD, IN_FLIGHT, SINK = range(5)
WINDOWS = 200
_ROW_BYTES = 96


class Steps(NamedTuple):
    labels: list[int]
    ends: list[int]  # the index of each step's last event
    real: bool  # if not, the log has no steps, and these are runs of events, named by their last


def find_steps(log: EventLog) -> Steps:
    """A step lasts until a later one begins. What comes before the first belongs to it."""
    labels: list[int] = []
    ends: list[int] = []
    for index, event in enumerate(log):
        step = event.step
        if step is None and isinstance(event, Step):
            step = labels[-1] + 1 if labels else 0
        if step is not None and (not labels or step > labels[-1]):
            labels.append(step)
            ends.append(index - 1)
        last = index
    if labels:
        return Steps(labels, [*ends[1:], last], True)
    ends = list(range(len(log) - 1, -1, -max(1, -(-len(log) // WINDOWS))))[::-1]
    return Steps(ends, ends, False)


class Blocks:
    """The state of each block of one pool that has been used, and how many are in each."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.states = {block: SINK for block in pool.sink if 0 <= block < pool.blocks}
        self.counts = [pool.blocks - len(self.states), 0, 0, 0, len(self.states)]

    def update(self, numbers: list[int], state: State) -> None:
        blocks = state.blocks[self.pool.pool]
        for number in numbers:
            old = self.states.get(number, FREE)
            new = STATES.index(blocks[number].status) if number in blocks else FREE
            if old not in (new, SINK):
                self.counts[old] -= 1
                self.counts[new] += 1
                self.states[number] = new

    def recount(self, change: Change, state: State) -> None:
        """Where blocks have no numbers, the tree says how many are cached, and how large they are."""
        cached = self.counts[CACHED] = state.resident[self.pool.pool]
        self.counts[FREE] = max(self.pool.blocks - cached, 0)
        if change.node and len(change.node.tokens) > self.pool.block_size:
            self.pool = replace(self.pool, block_size=len(change.node.tokens))


class Hit(NamedTuple):
    row: int  # which of the steps
    request: str
    length: int
    tokens: dict[str, int]  # by pool


class Totals:
    """`walk` fills it in. Rows count steps from 0, whatever their labels."""

    def __init__(self, log: EventLog, steps: Steps) -> None:
        self.log, self.steps = log, steps
        self.state = State()
        self.pools: dict[str, Blocks] = {}
        self.occupancy: dict[str, list[tuple[int, ...]]] = {}  # a row a step, a column a state
        self.hits: list[Hit] = []
        self.slots: dict[str, Counter[int]] = {}  # by route, then row
        self.bytes: dict[str, dict[int, float]] = {}  # NaN where no pool gives its layout

    @classmethod
    def of(cls, log: EventLog) -> "Totals":
        totals = cls(log, find_steps(log))
        for _ in totals.walk(tables=False):
            pass
        return totals

    def walk(self, *, tables: bool = True) -> Iterator[tuple[int, Event | None, Change]]:
        """Take in each event and yield it with its row and its effect. None marks the end of a step.

        Accesses are most of a log and change no total, so they are taken in only for the sake of `tables`.
        """
        budget, index, ordering = self.log.budget(), -1, self.state.ordering
        try:
            for row, end in enumerate(self.steps.ends):
                start = index + 1
                for index, event in enumerate(self.log.between(start, end + 1), start):  # noqa: B007
                    if tables or not isinstance(event, (Access, Table)):
                        budget.tick()
                        if ordering.unpaid:
                            ordering.pay(budget)
                        if isinstance(event, Pool):
                            budget.keep(_ROW_BYTES * len(self.steps.ends), "so many pools and steps")
                        yield row, event, self._apply(row, event)
                for name, blocks in self.pools.items():
                    self.occupancy[name].append(tuple(blocks.counts))
                yield row, None, Change()
        except OverBudgetError as error:
            raise TraceError(f"{self.log.place(index)}: {error}") from None

    def _apply(self, row: int, event: Event) -> Change:
        change = self.state.apply(event)
        if isinstance(event, Access):
            return change
        for pool, numbers in change.touched:
            self.pools[pool].update(numbers, self.state)
        if isinstance(event, Copy):
            self._copy(row, event)
        elif isinstance(event, Store | Evict) and not self.state.pools[event.pool].numbered:
            self.pools[event.pool].recount(change, self.state)
        elif isinstance(event, Lookup):
            request = self.state.requests.get(event.request)
            self.hits.append(Hit(row, event.request, len(request.tokens) if request else 0, event.hits))
        elif isinstance(event, Pool):
            self.pools[event.pool] = Blocks(event)
            self.occupancy[event.pool] = [tuple(self.pools[event.pool].counts)] * row
        return change

    def _copy(self, row: int, copy: Copy) -> None:
        route = f"{copy.src} -> {copy.dst}"
        slots = sum(-1 not in pair for pair in zip(copy.src_slots, copy.dst_slots, strict=False))
        self.slots.setdefault(route, Counter())[row] += slots
        source, target = self.pools[copy.src].pool, self.pools[copy.dst].pool
        layers = target.layers if copy.layers is None else copy.layers
        heads = target.heads if copy.dst_heads is None else copy.dst_heads
        cell = _cell_bytes(target) or _cell_bytes(source) or nan
        moved = self.bytes.setdefault(route, {})
        if copy.dims is not None:
            cell *= sum(map(len, joined(copy.dims))) / target.width
        moved[row] = moved.get(row, 0) + slots * len(layers) * len(heads) * cell


def _cell_bytes(pool: Pool) -> float | None:
    """The bytes of one slot, layer and head."""
    if not isinstance(pool.layout, Layout):
        return None
    layout, outer = pool.layout, ("layer", "block", "token", "head")
    parts = [layout.axes_of(kv) for kv in range(len(layout.parts))]
    elements = sum(prod(float(axis.size) for axis in axes if axis.name not in outer) for axes in parts)
    return layout.itemsize * elements / len(parts)  # each part has counted the whole kv axis
