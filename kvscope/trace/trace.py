"""The trace as users hold it: a log, and the questions that analysis can answer about it."""

from __future__ import annotations

from collections.abc import Iterator

from kvscope.log.events import Event
from kvscope.log.store import EventLog, StrPath


class Trace:
    """A run's events, in the order in which the host issued them. A live trace grows."""

    def __init__(self, log: EventLog) -> None:
        self.log = log

    def __len__(self) -> int:
        return len(self.log)

    def __iter__(self) -> Iterator[Event]:
        return iter(self.log)

    def __getitem__(self, index: int) -> Event:
        return self.log[index]

    def save(self, path: StrPath) -> None:
        """Write the trace. An existing file is replaced only once the new one is whole."""
        self.log.save(path)


def load(path: StrPath) -> Trace:
    """Open a saved trace."""
    return Trace(EventLog.open(path))
