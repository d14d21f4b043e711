"""A decode step reads its whole context again. Blocks that were judged, and have not changed, are skipped."""

from collections.abc import Hashable

from kvscope.analysis.checks.causes import Cause
from kvscope.analysis.checks.races import stamp
from kvscope.analysis.checks.shadows import Block, Fact, Facts, Part

Misread = tuple[Cause, Hashable, Hashable]
"""Its cause, its sources and, for a false hit, what names that."""


class Run:
    """Whole blocks, of positions `low` up to `high`, that one request has read on one lane.

    Reading them again only moves `index`. They get its stamp as they leave the run, which they do
    before anything changes them. The lists begin at position `base`, and are never changed but at the end,
    so a read that awaits digests can keep them. Wrong content stays wrong, so a run also keeps the
    `misreads` that each further read from line `at` repeats.
    """

    __slots__ = (
        *("at", "base", "blocks", "facts", "high", "index", "keys", "lane", "low", "misreads"),
        *("paid", "part", "size", "unit", "wrong"),
    )

    def __init__(self, lane: str, part: Part, size: int, unit: int) -> None:
        self.lane = lane
        self.part = part
        self.size = size
        self.unit = unit  # positions to a key: 1 if the reads list slots, `size` if blocks
        self.index = -1
        self.base = self.low = self.high = 0
        self.keys: list[int] = []
        self.blocks: list[Block] = []
        self.facts: list[Fact | None] = []
        self.paid = 0  # the most positions that it has kept
        self.at: str | None = None
        self.misreads: dict[Misread, int] = {}  # each with the number of blocks that show it
        self.wrong: dict[Block, list[Misread]] = {}

    def resume(self, index: int, at: str | None, keys: list[int], start: int, stop: int) -> None:
        """Keep what a new read covers through the same slots. Its `keys[0]` holds position `start`."""
        size, unit = self.size, self.unit
        low = start + -start % size
        if self.misreads and at != self.at:
            self.close(low)
        if low != self.low:
            if self.low < low <= self.high:
                self._leave(self.low, low)
                self.low = low
            else:
                self.close(low)
        if stop < self.high:
            self.cut(stop)
        if self.high > low:
            mine = self.keys if low == self.base else self.keys[(low - self.base) // unit :]
            if keys[low // unit - start // unit : self.high // unit - start // unit] != mine:
                self.close(low)
        self.index, self.at = index, at

    def extend(self, block: Block, facts: Facts, misreads: list[Misread]) -> None:
        if self not in block.runs:
            block.runs[self] = None
            first = block.number * self.size
            self.keys += range(first, first + self.size) if self.unit == 1 else (block.number,)
            self.blocks.append(block)
            self.facts += facts
            self.high += self.size
            if misreads:
                self.wrong[block] = misreads[:]
                for misread in misreads:
                    self.misreads[misread] = self.misreads.get(misread, 0) + 1

    def cut(self, stop: int) -> None:
        """Drop the blocks that reach past position `stop`."""
        high = max(self.low, stop - stop % self.size)
        if high < self.high:
            self._leave(high, self.high)
            self.high, length = high, high - self.base
            del self.keys[length // self.unit :], self.blocks[length // self.size :]
            self.facts = self.facts[:length]

    def close(self, low: int = 0) -> None:
        self._leave(self.low, self.high)
        self.base = self.low = self.high = low
        self.keys, self.blocks, self.facts = [], [], []

    def _leave(self, low: int, high: int) -> None:
        size = self.size
        for block in self.blocks[(low - self.base) // size : (high - self.base) // size]:
            del block.runs[self]
            for shadow in block.select(self.part):
                stamp(shadow.reads, self.lane, self.index, 0, size, block.pool)
            if self.wrong:
                for misread in self.wrong.pop(block, ()):
                    self.misreads[misread] -= 1
                    if not self.misreads[misread]:
                        del self.misreads[misread]


def disturb(block: Block) -> None:
    """Call before a block's content changes, or it becomes free."""
    for run in list(block.runs):
        run.close()
