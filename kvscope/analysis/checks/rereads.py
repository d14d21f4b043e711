"""A decode step reads its whole context again. Blocks that passed, and have not changed, are skipped."""

from kvscope.analysis.checks.races import stamp
from kvscope.analysis.checks.shadows import Block, Fact, Facts, Part


class Run:
    """Whole blocks, of positions `low` up to `high`, that one request has read on one lane with no finding.

    Reading them again only moves `index`. They get its stamp as they leave the run, which they do
    before anything changes them. The lists begin at position `base`, and are never changed but at the end,
    so a read that awaits digests can keep them.
    """

    __slots__ = ("base", "blocks", "facts", "high", "index", "keys", "lane", "low", "part", "size", "unit")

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

    def resume(self, index: int, keys: list[int], start: int, stop: int) -> None:
        """Keep what a new read covers through the same slots. Its `keys[0]` holds position `start`."""
        size, unit = self.size, self.unit
        low = start + -start % size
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
        self.index = index

    def extend(self, block: Block, facts: Facts) -> None:
        if self not in block.runs:
            block.runs[self] = None
            first = block.number * self.size
            self.keys += range(first, first + self.size) if self.unit == 1 else (block.number,)
            self.blocks.append(block)
            self.facts += facts
            self.high += self.size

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
                stamp(shadow.reads, self.lane, self.index, 0, size, size)


def disturb(block: Block) -> None:
    """Call before a block's content changes, or it becomes free."""
    for run in list(block.runs):
        run.close()
