"""The trace as users hold it: a log, and the questions that analysis can answer about it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import index as as_index
from typing import TYPE_CHECKING

from kvscope.analysis.answers import Named, name_of
from kvscope.analysis.checks import Checker, Finding, Report
from kvscope.analysis.words import count
from kvscope.log.events import OPS, Event
from kvscope.log.files import StrPath
from kvscope.log.store import EventLog
from kvscope.log.validation import unknown

if TYPE_CHECKING:
    from xarray import Dataset

    from kvscope.analysis.holders import Holders
    from kvscope.analysis.lineage import Lineage
    from kvscope.analysis.misses import Miss
    from kvscope.widgets.charts import Charts


class Trace:
    """A run's events, in the order in which the host issued them. A live trace grows.

    The questions take `at`, the index of the last event to consider.
    """

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._checker = Checker(log)
        self._ignored: list[str] = []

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

    @property
    def findings(self) -> list[Finding]:
        """One for each cause, earliest first, without those that are ignored."""
        return self.check().findings

    def check(self, ignore: str | Iterable[str] = (), *, require: str | Iterable[str] = ()) -> Report:
        """The verdict so far, its findings, and what could not be checked. Only new events cost time.

        It is incomplete unless all that `require` names was covered, such as "bytes,order".
        """
        rules = [*self._ignored, *([ignore] if isinstance(ignore, str) else ignore)]
        return self._checker.report().ignoring(rules).requiring(require)

    @property
    def ignored(self) -> tuple[str, ...]:
        """The rules that `ignore` has been given."""
        return tuple(self._ignored)

    def ignore(self, *rules: str) -> None:
        """From now on, set aside findings that match "kind", "kind@file" or "kind@file:line"."""
        Report([], [], {}).ignoring(rules)  # a bad rule fails here, and not in every later check
        self._ignored += rules

    def why(
        self,
        request: str | Named | None = None,
        position: int | None = None,
        *,
        pool: str | None = None,
        block: int | None = None,
        offset: int = 0,
        at: int | None = None,
        layer: int | None = None,
        head: int | None = None,
    ) -> Lineage:
        """Where the KV at a position came from: by default, as the request last used it.

        Give `pool`, `block` and `offset` instead to ask about a slot, whoever holds it.
        """
        from kvscope.analysis.lineage import why, why_slot

        if request is not None and position is not None and pool is None and block is None:
            return why(self.log, name_of(request), as_index(position), at, layer, head)
        if pool is not None and block is not None and request is None and position is None:
            return why_slot(self.log, pool, as_index(block), as_index(offset), at, layer, head)
        raise TypeError("why takes a request and a position, or else pool=, block= and offset=")

    def why_miss(self, request: str | Named, *, at: int | None = None) -> Miss:
        """Why the request's latest lookup found no more than it did."""
        from kvscope.analysis.misses import why_miss

        return why_miss(self.log, name_of(request), at)

    def holders(self, pool: str, block: int, *, at: int | None = None) -> Holders:
        """Who holds a block, since when and from which line."""
        from kvscope.analysis.holders import holders

        return holders(self.log, pool, as_index(block), at)

    def to_xarray(self, steps: slice | None = None) -> Dataset:
        """Blocks, tables, hits and transfers as labelled arrays. `steps` includes both its ends."""
        from kvscope.analysis.dataset import to_xarray

        return to_xarray(self.log, steps)

    @property
    def plot(self) -> Charts:
        """Plotly charts: `.occupancy()`, `.hits()` and `.transfers()`."""
        from kvscope.widgets.charts import Charts

        return Charts(self.log)

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write an event log if the name ends in .jsonl, else a trace file.

        It replaces a file that this trace did not save only with `force`, and only once the new one is whole.
        """
        self.log.save(path, force)
