"""The debugger: one cursor and one selection over a trace, shared by four panes."""

from __future__ import annotations

import os
import threading
import weakref
from time import perf_counter
from typing import Any
from uuid import uuid4

import anywidget
import msgspec
import traitlets
from IPython import get_ipython

from kvscope import live
from kvscope.analysis.checks import Finding
from kvscope.analysis.garbage import uncollected
from kvscope.trace import Trace, load
from kvscope.trace.breakpoints import Breakpoints, Hit, Paused
from kvscope.widgets import actions
from kvscope.widgets.feed import Feed
from kvscope.widgets.layouts import mismatch_row
from kvscope.widgets.notebook import Outputs
from kvscope.widgets.page import widget_module
from kvscope.widgets.panes import Pane
from kvscope.widgets.selection import Selections

SHOWN_FINDINGS = 200
SHARE, BURST, LEAST_COST = 0.2, 0.5, 0.02
"""While an engine runs, a view takes this share of the time, after a burst of this many seconds."""


class Debugger(anywidget.AnyWidget):
    """Made by `kvscope.debug`. `blocks`, `strides`, `timeline` and `tree` are its panes, each a widget."""

    _esm = widget_module()
    cursor = traitlets.CInt(-1, help="The index of the event shown. Negative counts from the end.").tag(
        sync=True
    )
    selection = traitlets.Dict(help="Any of request, position, pool, block, offset, events.").tag(sync=True)

    key = traitlets.Unicode().tag(sync=True)
    _window = traitlets.Unicode().tag(sync=True)
    _tail = traitlets.Unicode().tag(sync=True)
    _status = traitlets.Dict().tag(sync=True)

    def __init__(self, trace: Trace, engine: Any = None) -> None:
        self.trace = trace
        self._engine: Any = weakref.ref(engine) if engine else lambda: None
        self._kept = engine
        self._cell: str | None = None
        self.breakpoints = engine.breakpoints if engine else Breakpoints(trace)
        self._feed = Feed(trace.log)
        self._selections = Selections(trace.log)
        self._panes: dict[str, Pane] = {}
        self._lock = threading.RLock()  # a kernel with subshells may deliver clicks on another thread
        self._total = 0
        self._followed: int | None = None
        self._credit, self._credited = BURST, perf_counter()
        super().__init__(key=uuid4().hex)
        self._outputs = Outputs(self.key)
        self.refresh()
        self.on_msg(self._on_message)
        self._follow(True)

    blocks = property(lambda self: self._pane("blocks"))
    strides = property(lambda self: self._pane("strides"))
    timeline = property(lambda self: self._pane("timeline"))
    tree = property(lambda self: self._pane("tree"))

    @property
    def engine(self) -> Any:
        """The live engine, if there is one."""
        return self._engine()

    @property
    def sentence(self) -> str:
        """What the event at the cursor did, as the view says it."""
        with self._lock:
            return self._feed.sentence(self.cursor)

    @property
    def steppable(self) -> bool:
        return self.engine is not None and not self.engine.closed and self.engine.busy

    def show(self, finding: Finding) -> None:
        """Move every pane to a finding."""
        with self._lock, self.hold_sync():
            self.cursor = finding.index
            self.selection = self._place(finding, self.trace.findings)

    def forward(self) -> Hit | None:
        """Continue to the next breakpoint, or else to the end, stepping a live engine as needed."""
        hit = self.breakpoints.after(self.cursor)
        while hit is None and self.steppable:
            hit = self.step_engine()
        self.cursor = hit.index if hit else len(self.trace) - 1
        return hit

    def reverse(self) -> Hit | None:
        """Continue backwards to the previous breakpoint. With none hit, stop at the start."""
        hit = self.breakpoints.before(self.cursor)
        self.cursor = hit.index if hit else min(0, len(self.trace) - 1)
        return hit

    def step_engine(self) -> Hit | None:
        """Step the live engine once. A breakpoint that it hits is returned, not raised."""
        try:
            self.engine.step()
        except Paused as pause:
            return pause.hit
        return None

    def save(self) -> None:
        """Bring the notebook's copy of this view up to date, as every cell and click does."""
        with self._lock:
            self._outputs.save(self._saved())

    def refresh(self) -> None:
        """Catch up with the trace. A cursor at the end stays at the end."""
        with self._lock, self.hold_sync():
            total = len(self.trace)
            if self.cursor == self._total - 1 and total > self._total:
                self._followed = total - 1
                self.cursor = total - 1
            self._publish(total)

    def on_activity(self, source: Any) -> None:
        if source.trace is not self.trace:
            return
        now = perf_counter()
        self._credit, self._credited = min(BURST, self._credit + SHARE * (now - self._credited)), now
        if self._credit > 0 or (self.engine is not None and not self.engine.busy):
            self.refresh()
            self._credit = max(self._credit - max(LEAST_COST, perf_counter() - now), -60 * SHARE)

    def close(self) -> None:
        """Let go of the engine and the kernel. The output still steps through what it holds."""
        if self.comm is not None:
            self.save()
            self._follow(False)
            for pane in self._panes.values():
                pane.close()
            self._engine, self._kept = lambda: None, None
        super().close()

    def __repr__(self) -> str:
        return f"<kvscope view at event {self.cursor} of {self._total}: {self.sentence}>"

    def _ipython_display_(self) -> None:
        self._follow(True)
        self.refresh()
        self._outputs.show(self._saved(), repr(self), self._pane(""))

    @traitlets.validate("cursor")
    def _check_cursor(self, proposal: Any) -> int:
        cursor, total = int(proposal["value"]), len(self.trace)
        if not -max(total, 1) <= cursor < total:
            raise IndexError(f"event {cursor} is outside this trace of {total} events")
        return cursor % total if total else -1

    @traitlets.validate("selection")
    def _check_selection(self, proposal: Any) -> dict[str, Any]:
        with self._lock:
            return self._selections.check(proposal["value"])

    @traitlets.observe("cursor")
    def _on_cursor(self, change: Any) -> None:
        with self._lock:
            if change["new"] != self._followed:
                self._followed = None
            self._publish(max(self._total, change["new"] + 1))

    def _publish(self, total: int) -> None:
        self._total = total
        with uncollected():
            self._feed.cover(self.cursor, total)
        report = self.trace.check()
        findings = report.findings[:SHOWN_FINDINGS]
        status = {
            "total": total,
            "followed": self._followed,
            "engine": self.engine is not None and not self.engine.closed,
            "busy": self.steppable,
            "clock": self._feed.clock,
            "breakpoints": [str(point) for point in self.breakpoints],
            "findings": [_finding_row(self.trace, one, self._place(one, findings)) for one in findings],
            "found": len(report.findings),
            "ignored": len(report.ignored),
            "notObserved": report.not_observed,
        }
        with self.hold_sync():
            self._window, self._tail, self._status = self._feed.window, self._feed.tail, status

    def _place(self, finding: Finding, among: list[Finding]) -> dict[str, Any]:
        selection = self._selections.of_finding(finding)
        for number, other in enumerate(among):
            if (other.kind, other.sites) == (finding.kind, finding.sites):
                selection["finding"] = number
        return selection

    def _pane(self, name: str) -> Pane:
        if name not in self._panes:
            self._panes[name] = Pane(key=self.key, pane=name, debugger=self)
        return self._panes[name]

    def _saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_window", "_tail", "_status", "cursor", "selection")}

    def _follow(self, on: bool) -> None:
        if on != (self in live.watchers):
            (live.watchers.add if on else live.watchers.discard)(self)
            if shell := get_ipython():
                (shell.events.register if on else shell.events.unregister)("post_run_cell", self._after_cell)

    def _after_cell(self, result: Any) -> None:
        # Jupyter keeps every widget for ever. Running our cell again must not pile up live views.
        cell = getattr(getattr(result, "info", None), "cell_id", None)
        if self._cell is None:
            self._cell = cell or ""
        elif cell == self._cell:
            self._kept = None
            return self._follow(False)
        self.refresh()
        pause = getattr(result, "error_in_exec", None)
        if isinstance(pause, Paused) and any(point is pause.hit.breakpoint for point in self.breakpoints):
            self.cursor = pause.hit.index
        self.save()

    def _on_message(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        try:
            reply = actions.perform(self, message) or {}
        except Exception as error:  # a click has no cell to show a traceback in
            reply = {"notice": str(error) or type(error).__name__}
        self.refresh()
        self.send({"id": message.get("id"), **reply})


def _finding_row(trace: Trace, finding: Finding, selection: dict[str, Any]) -> dict[str, Any]:
    headline, *rest = str(finding).splitlines()
    return {
        "kind": finding.kind,
        "headline": headline,
        "sites": msgspec.to_builtins(finding.sites),
        "details": [line.removeprefix("  ") for line in rest[len(finding.sites) :]],
        "index": finding.index,
        "selection": selection,
        "layouts": mismatch_row(trace, finding),
    }


def debug(source: Any) -> Debugger:
    """A view of an engine, a recorder, a trace, or a trace file or event log. It follows a live source."""
    if isinstance(source, str | os.PathLike):
        source = load(source)
    trace = getattr(source, "trace", source)
    if not isinstance(trace, Trace):
        raise TypeError(f"debug takes an engine, a recorder, a trace or a path, not {type(source).__name__}")
    return Debugger(trace, source if hasattr(source, "breakpoints") else None)
