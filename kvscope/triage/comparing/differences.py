"""A difference between two runs, as plain data."""

from typing import Self

from msgspec import Struct

from kvscope.triage.comparing.runs import Run


class Place(Struct, frozen=True):
    """The event at which one run shows a difference, and what that run does there."""

    index: int
    step: int | None
    text: str

    @classmethod
    def of(cls, run: Run, index: int, text: str) -> Self:
        return cls(index, run.trace[index].step, text)

    @property
    def when(self) -> str:
        return f"event {self.index}" if self.step is None else f"step {self.step}, event {self.index}"


class Difference(Struct, frozen=True):
    """`request` is its name in the first run."""

    kind: str
    message: str
    a: Place
    b: Place
    request: str | None = None
    position: int | None = None


class Error(Struct, frozen=True):
    """The largest relative error among `compared` positions, and where it is."""

    size: float
    compared: int
    request: str
    position: int
