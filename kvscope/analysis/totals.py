"""A run in numbers, step by step: occupancy, hits and transfers. Nothing here grows with a pool's size."""

from collections import Counter
from collections.abc import Iterator
from math import nan, prod
from typing import NamedTuple

from kvscope.layouts import Layout
from kvscope.log.events import (
    CACHE,
    Append,
    Copy,
    Event,
    Lookup,
    Ownership,
    Pool,
    Release,
    Request,
    Rollback,
    Step,
)
from kvscope.log.store import EventLog

STATES = ("free", "cached", "held", "sink")
FREE, CACHED, HELD, SINK = range(4)
WINDOWS = 200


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
    """One pool's holders, and how many of its blocks are in each state."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.sink = {block for block in pool.sink if 0 <= block < pool.blocks}
        self.holders: dict[int, list[str]] = {}
        self.counts = [pool.blocks - len(self.sink), 0, 0, len(self.sink)]

    def state(self, block: int) -> int:
        if block in self.sink:
            return SINK
        holders = self.holders.get(block)
        return FREE if not holders else CACHED if holders.count(CACHE) == len(holders) else HELD

    def apply(self, event: Ownership) -> None:
        for block in event.blocks:
            if 0 <= block < self.pool.blocks:
                self.counts[self.state(block)] -= 1
                holders = self.holders.setdefault(block, [])
                if not isinstance(event, Release):
                    holders.append(event.holder)
                elif event.holder in holders:
                    holders.remove(event.holder)
                if not holders:
                    del self.holders[block]
                self.counts[self.state(block)] += 1


class Hit(NamedTuple):
    row: int  # which of the steps
    request: str
    length: int
    tokens: dict[str, int]  # by pool


class Totals:
    """`walk` fills it in. Rows count steps from 0, whatever their labels."""

    def __init__(self, log: EventLog, steps: Steps) -> None:
        self.log, self.steps = log, steps
        self.pools: dict[str, Blocks] = {}
        self.lengths: dict[str, int] = {}
        self.occupancy: dict[str, list[tuple[int, ...]]] = {}  # a row a step, a column a state
        self.hits: list[Hit] = []
        self.slots: dict[str, Counter[int]] = {}  # by route, then row
        self.bytes: dict[str, dict[int, float]] = {}  # NaN where no pool gives its layout

    @classmethod
    def of(cls, log: EventLog, steps: Steps | None = None) -> "Totals":
        totals = cls(log, steps or find_steps(log))
        for _ in totals.walk():
            pass
        return totals

    def walk(self) -> Iterator[tuple[int, Event | None]]:
        """Take in each event and yield it with its row. None marks the end of a step."""
        start = 0
        for row, end in enumerate(self.steps.ends):
            for event in self.log.between(start, end + 1):
                self._apply(row, event)
                yield row, event
            for name, blocks in self.pools.items():
                self.occupancy[name].append(tuple(blocks.counts))
            yield row, None
            start = end + 1

    def _apply(self, row: int, event: Event) -> None:
        if isinstance(event, Ownership):
            self.pools[event.pool].apply(event)
        elif isinstance(event, Append):
            self.lengths[event.request] += len(event.tokens)
        elif isinstance(event, Copy):
            self._copy(row, event)
        elif isinstance(event, Lookup):
            self.hits.append(Hit(row, event.request, self.lengths[event.request], event.hits))
        elif isinstance(event, Request):
            self.lengths[event.request] = len(event.tokens)
        elif isinstance(event, Rollback):
            self.lengths[event.request] = min(self.lengths[event.request], event.length)
        elif isinstance(event, Pool):
            self.pools[event.pool] = Blocks(event)
            self.occupancy[event.pool] = [tuple(self.pools[event.pool].counts)] * row

    def _copy(self, row: int, copy: Copy) -> None:
        route = f"{copy.src} -> {copy.dst}"
        slots = sum(-1 not in pair for pair in zip(copy.src_slots, copy.dst_slots, strict=False))
        self.slots.setdefault(route, Counter())[row] += slots
        source, target = self.pools[copy.src].pool, self.pools[copy.dst].pool
        layers = target.layers if copy.layers is None else copy.layers
        heads = target.heads if copy.dst_heads is None else copy.dst_heads
        cell = _cell_bytes(target) or _cell_bytes(source) or nan
        moved = self.bytes.setdefault(route, {})
        moved[row] = moved.get(row, 0) + slots * len(layers) * len(heads) * cell


def _cell_bytes(pool: Pool) -> float | None:
    """The bytes of one slot, layer and head."""
    if not isinstance(pool.layout, Layout):
        return None
    inner = (axis.size for axis in pool.layout.axes if axis.name not in ("layer", "block", "token", "head"))
    return pool.layout.itemsize * prod(map(float, inner))
