"""The trace as users hold it: a log, and the questions that analysis can answer about it."""

from __future__ import annotations

from collections.abc import Iterator
from operator import index as as_index

from kvscope.analysis.answers import Named, name_of
from kvscope.analysis.holders import Holders, holders
from kvscope.analysis.lineage import Lineage, why
from kvscope.analysis.misses import Miss, why_miss
from kvscope.analysis.words import count
from kvscope.log.events import OPS, Event
from kvscope.log.store import EventLog, StrPath
from kvscope.log.validation import unknown


class Trace:
    """A run's events, in the order in which the host issued them. A live trace grows.

    The questions take `at`, the index of the last event to consider.
    """

    def __init__(self, log: EventLog) -> None:
        self.log = log

    def __len__(self) -> int:
        return len(self.log)

    def __iter__(self) -> Iterator[Event]:
        return iter(self.log)

    def __getitem__(self, index: int) -> Event:
        return self.log[index]

    def __repr__(self) -> str:
        step = self.log[-1].step if len(self) else None
        parts = [
            count(len(self), "event") + ("" if step is None else f", up to step {step}"),
            *self.log.notes,
        ]
        return f"<kvscope.Trace: {'; '.join(parts)}>"

    def events(self, *ops: str) -> Iterator[tuple[int, Event]]:
        """Events with their indexes: all of them, or those of the given ops."""
        for op in ops:
            if op not in OPS:
                raise ValueError(unknown("op", op, OPS))
        kinds = {OPS[op] for op in ops or OPS}
        return ((index, event) for index, event in enumerate(self.log) if type(event) in kinds)

    def why(
        self,
        request: str | Named,
        position: int,
        *,
        at: int | None = None,
        layer: int | None = None,
        head: int | None = None,
    ) -> Lineage:
        """Where the KV at a position came from: by default, as the request last used it."""
        return why(self.log, name_of(request), as_index(position), at, layer, head)

    def why_miss(self, request: str | Named, *, at: int | None = None) -> Miss:
        """Why the request's latest lookup found no more than it did."""
        return why_miss(self.log, name_of(request), at)

    def holders(self, pool: str, block: int, *, at: int | None = None) -> Holders:
        """Who holds a block, since when and from which line."""
        return holders(self.log, pool, as_index(block), at)

    def save(self, path: StrPath) -> None:
        """Write an event log if the name ends in .jsonl, else a trace file.

        An existing file is replaced only once the new one is whole.
        """
        self.log.save(path)


def load(path: StrPath) -> Trace:
    """Open a saved trace or an event log, whatever its name. Bad input raises `TraceError`."""
    return Trace(EventLog.open(path))
