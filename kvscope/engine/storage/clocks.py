"""The time by which prefetches expire: seconds or, for runs that must repeat, steps."""

from random import Random
from threading import Event
from time import monotonic

from kvscope.engine.settings import Settings


class Clock:
    """Real time. An operation counts as finished as soon as it is."""

    def __init__(self, settings: Settings, first_layer: int) -> None:
        pass

    def now(self) -> float:
        return monotonic()

    def tick(self) -> None:
        """An engine step begins."""

    def sleep(self, finished: Event) -> None:
        """Let a little time pass: the engine has nothing to do until `finished` is set."""
        finished.wait(0.002)

    def due(self, after: float | None) -> float | None:
        """When an operation that follows one due at `after` will count as finished, if that is simulated."""
        return None


class StepClock(Clock):
    """Time is counted in steps, and each operation takes a seeded number of them, however fast the store."""

    def __init__(self, settings: Settings, first_layer: int) -> None:
        self._steps = 0
        self._latency = settings.storage_latency or 0
        self._random = Random(f"{settings.seed}:{first_layer}")  # each pipeline stage has its own luck

    def now(self) -> float:
        return self._steps

    def tick(self) -> None:
        self._steps += 1

    def sleep(self, finished: Event) -> None:
        self._steps += 1

    def due(self, after: float | None) -> float:
        return max(self._steps, after or 0) + self._random.uniform(0, 2 * self._latency)
