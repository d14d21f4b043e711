"""What a log may cost: an allowance, and more for each byte that it takes as a trace file.

A line can stand for far more than it spells out, and limits on single fields multiply. So whatever keeps
memory that no line lists pays for it here, and whatever loops over a log looks at the clock here.
"""

import os
from collections.abc import Callable
from math import isfinite
from time import monotonic, thread_time

MEMORY, MEMORY_PER_BYTE = 1 << 29, 1 << 10
SECONDS, SECONDS_PER_BYTE = 10.0, 1e-4
VARIABLE = "KVSCOPE_BUDGET"
ADVICE = f"if it is a real run and this machine can take more, set {VARIABLE}=10 to allow ten times as much"

_GLANCE_SECONDS = 0.1


class OverBudgetError(Exception):
    """Whoever catches it knows the place, and raises a `TraceError`."""


def scale() -> float:
    text = os.environ.get(VARIABLE) or "1"
    try:
        if isfinite(factor := float(text)) and factor > 0:
            return factor
    except ValueError:
        pass
    raise ValueError(f"{VARIABLE} must be a number above 0, not {text!r}")


class Budget:
    """For one reading of one log. `size` gives the log's bytes, and is asked only past the allowance."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._scale = scale()
        self._kept = 0
        self._memory, self._seconds = MEMORY * self._scale, SECONDS * self._scale
        self.start()

    def start(self) -> None:
        """Count time from now, and in this thread."""
        self._began, self._due = thread_time(), monotonic() + _GLANCE_SECONDS

    def keep(self, size: int, what: str) -> None:
        """Call before taking about `size` bytes."""
        self._kept += size
        if self._kept > self._memory:
            self._memory = (MEMORY + MEMORY_PER_BYTE * self._size()) * self._scale
            if self._kept > self._memory:
                raise _over(f"{what} would take more than the {self._memory / 2**20:,.0f} MiB")

    def tick(self) -> None:
        """Call often. It goes by CPU time, so a busy machine refuses no more than an idle one."""
        if monotonic() > self._due:
            self._due, spent = monotonic() + _GLANCE_SECONDS, thread_time() - self._began
            if spent > self._seconds:
                self._seconds = (SECONDS + SECONDS_PER_BYTE * self._size()) * self._scale
                if spent > self._seconds:
                    raise _over(f"it takes more than the {self._seconds:,.1f} s of CPU time")


def _over(excess: str) -> OverBudgetError:
    return OverBudgetError(f"{excess} that a log of this size is allowed; {ADVICE}")
