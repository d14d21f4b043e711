"""The status of every block of a pool at any event, as arrays."""

from array import array
from bisect import bisect_left

import numpy as np

from kvscope.analysis.parts import Block

LEAST_GAP = 1 << 16


class Statuses:
    """Each change is a block's number times four, plus its place in `STATUSES`."""

    def __init__(self) -> None:
        self.changes = array("I")
        self.events = array("I")  # those that made changes
        self.ends = array("I")  # how many changes each of them leaves
        self._saved: list[tuple[int, np.ndarray]] = [(0, np.zeros(0, np.uint8))]

    def note(self, index: int, numbers: list[int], blocks: dict[int, Block]) -> None:
        self.changes.extend([n << 2 | block.code if (block := blocks.get(n)) else n << 2 for n in numbers])
        self.events.append(index)
        self.ends.append(len(self.changes))

    def at(self, count: int) -> np.ndarray:
        """After the first `count` events. Blocks past its end are free."""
        events = bisect_left(self.events, count)
        stop = self.ends[events - 1] if events else 0
        # Arrays are kept far enough apart to take less room than the changes between them.
        while (due := self._saved[-1][0] + max(LEAST_GAP, len(self._saved[-1][1]) // 2)) <= stop:
            self._saved.append((due, self._replay(*self._saved[-1], due)))
        return self._replay(
            *self._saved[bisect_left(self._saved, stop + 1, key=lambda one: one[0]) - 1], stop
        )

    def _replay(self, start: int, before: np.ndarray, stop: int) -> np.ndarray:
        changes = np.frombuffer(self.changes[start:stop], np.uint32)
        numbers = changes >> 2
        codes = np.zeros(max(len(before), int(numbers.max()) + 1 if len(numbers) else 0), np.uint8)
        codes[: len(before)] = before
        codes[numbers] = changes & 3  # of several changes to one block, the last stays
        return codes
