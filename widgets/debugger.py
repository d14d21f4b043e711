"""The debugger: one cursor and one selection over a trace, shared by four panes."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from time import time
from typing import Any
from uuid import uuid4

import traitlets

from kvscope import live
from kvscope.analysis.checks import Finding
from kvscope.analysis.garbage import uncollected
from kvscope.analysis.history import History
from kvscope.trace import Trace, load
from kvscope.trace.breakpoints import Breakpoints, Hit, Paused
from kvscope.widgets import actions
from kvscope.widgets.feed import Feed, opening
from kvscope.widgets.lifetime import Transient, cell_of, close_widget
from kvscope.widgets.notebook import Outputs, expression_for
from kvscope.widgets.pacing import Pacer
from kvscope.widgets.page import check_panes, widget_module
from kvscope.widgets.panes import Pane
from kvscope.widgets.selection import Selections, for_browser, from_browser
from kvscope.widgets.status import Verdict


class _Cursor(traitlets.CInt):
    def set(self, view: Any, value: Any) -> None:
        with view.lock:  # or a timer that is following the end could undo the move
            super().set(view, value)


class Debugger(Transient):
    """Made by `kvscope.debug`. `blocks`, `strides`, `timeline` and `tree` are its panes, each a widget."""

    _esm = widget_module()
    cursor = _Cursor(-1, help="The index of the event shown. Negative counts from the end.").tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)
    panes: Any = traitlets.List(None, allow_none=True).tag(sync=True)

    # Front ends copy synced traits into a notebook's metadata, which clearing its outputs does not touch.
    # These hold prompts, salts and names, so `_share` sends them as messages, which nothing stores.
    selection = traitlets.Dict(help="Any of request, position, pool, block, offset, node, events.")
    _window = traitlets.Unicode()
    _tail = traitlets.Unicode()
    _status = traitlets.Dict()
    _successor: Trace | None

    def __init__(self, source: Any, path: str | None = None, panes: list[str] | None = None) -> None:
        engine = source if hasattr(source, "breakpoints") else None
        self._path = path
        self._source = weakref.ref(source) if hasattr(type(source), "__weakref__") else lambda: None
        self._engine: Any = weakref.ref(engine) if engine else lambda: None
        self._kept = engine
        self._cell: str | None = None
        self._panes: dict[str, Pane] = {}
        self.lock = threading.RLock()  # a kernel with subshells may deliver clicks on another thread
        self._shared: dict[str, Any] = {}  # what the browser has
        self._followed: int | None = None
        self._growing = False
        self._grew: float | None = None
        self._pacer = Pacer(self._keep_up)
        self._open(getattr(source, "trace", source))
        self._origin = expression_for(self.trace, source, path)
        super().__init__(key=uuid4().hex, panes=panes)
        self._outputs = Outputs(self.key, panes)
        if source is self.trace:
            self.cursor = opening(self.trace.log)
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
        with self.lock:
            return self.feed.sentence(self.cursor)

    @property
    def steppable(self) -> bool:
        return self.engine is not None and not self.engine.closed and self.engine.busy

    def show(self, finding: Finding) -> None:
        """Move every pane to a finding."""
        with self.lock, self.hold_sync():
            self.cursor = finding.index
            self.selection = self._selections.of_finding(finding, self.trace.findings)

    def select_from_browser(self, selection: dict[str, Any]) -> None:
        with self.lock:
            self._shared["selection"] = selection  # sent back, it could undo the next click
            self.selection = from_browser(selection)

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
        with self.lock:
            if self._outputs.shown:
                self.widen()
                self._outputs.save(self._saved())

    def widen(self) -> None:
        """After a jump the browser gets only the nearest events, for speed. This gives it a full window."""
        with self.lock:
            self._publish(self.total, widely=True)

    def refresh(self) -> None:
        """Catch up with the trace. A cursor at the end stays at the end."""
        with self.lock, self.hold_sync():
            if self._successor is not None:
                self._open(self._successor)
                self.cursor = -1
                self.selection = {}
            total = len(self.trace)
            if self._growing and total > self.total:
                self._grew = time()
            if self.cursor == self.total - 1 and total > self.total:
                self._followed = total - 1
                self.cursor = total - 1
            self._publish(total, checking=True)

    def follows(self, source: Any) -> bool:
        return source is self._source() or source.trace is self.trace

    def on_activity(self, source: Any) -> None:
        if self.follows(source):
            if source.trace is not self.trace:  # a recording has dropped its oldest steps
                self._successor = source.trace
            self._growing = True
            self._pacer.poke(urgent=self.engine is not None and not self.engine.busy)

    def on_breakpoints(self) -> None:
        with self.lock:
            self._publish(self.total)

    def on_connect(self) -> None:
        with self.lock:
            self._shared = {}
            self._share(with_cursor=True)

    def send_state(self, key: Any = None) -> None:
        """ipywidgets calls this when a synced trait changes, and as each `hold_sync` ends."""
        self._share(with_cursor="cursor" in (key or ()))
        super().send_state(key)

    def close(self) -> None:
        """Let go of the engine and the kernel. The output still steps through what it holds."""
        self._follow(False)
        self.breakpoints.listeners.discard(self)
        self.save()
        self._engine, self._kept = lambda: None, None
        self.disconnect()

    def disconnect(self) -> None:
        while self._panes:
            close_widget(self._panes.popitem()[1])
        super().disconnect()

    def __del__(self) -> None:
        """A widget closes itself here, but a view that can be collected has nothing left open."""

    def __repr__(self) -> str:
        return f"<kvscope view at event {self.cursor} of {self.total}: {self.sentence}>"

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
        with self.lock:
            return self._selections.check(proposal["value"])

    @traitlets.observe("cursor")
    def _on_cursor(self, change: Any) -> None:
        with self.lock:
            if change["new"] != self._followed:
                self._followed = None
            self._publish(max(self.total, change["new"] + 1) if self.total else len(self.trace))

    @traitlets.observe("selection")
    def _on_selection(self, _change: Any) -> None:
        with self.lock:
            self._publish(self.total)

    def _keep_up(self) -> None:
        try:
            self.refresh()
        except Exception as error:  # it must not be raised in the source, or lost on a timer's thread
            self._follow(False)
            with self.lock, self.hold_sync():
                self._verdict.give_up(f"the view stopped following ({error})")
                self._status = self._status | self._verdict.latest

    def _open(self, trace: Trace) -> None:
        self.trace, self.total, self._era = trace, 0, uuid4().hex
        self._successor = None
        self.breakpoints = self.engine.breakpoints if self.engine else Breakpoints(trace)
        self.breakpoints.listeners.add(self)
        history = History(trace.log)
        self.feed, self._selections = Feed(history), Selections(trace.log, history)
        self._verdict = Verdict(trace, self._selections, self._pacer.poke)

    def _publish(self, total: int, *, widely: bool = False, checking: bool = False) -> None:
        self.total = total
        with uncollected():
            self.feed.cover(self.cursor, total, self.selection, widely=widely)
        if checking:
            self._verdict.update()
        status = {
            "total": total,
            "followed": self._followed,
            "engine": self.engine is not None and not self.engine.closed,
            "busy": self.steppable,
            **self.feed.preface,
            "breakpoints": [(point.number, str(point)) for point in self.breakpoints],
            "era": self._era,
            "grew": self._grew,
            "origin": self._origin,
            "unstarted": self._unstarted(),
            **self._verdict.latest,
        }
        with self.hold_sync():
            self._window, self._tail, self._status = self.feed.window, self.feed.tail, status

    def _unstarted(self) -> bool:
        """Whether the source is an engine before its first step. That no access was seen is then no alarm."""
        source = self._source()
        fresh = getattr(source, "steps", None) == 0 and not getattr(source, "closed", True)
        return fresh and len(self._verdict.latest["gaps"]) == 1

    def _share(self, *, with_cursor: bool) -> None:
        """Send what has changed. A cursor that has moved goes with it, so that the browser draws once."""
        if self.comm is None:
            return
        with self.lock:
            now = self._saved()
            cursor = now.pop("cursor")
            changed = {name: value for name, value in now.items() if value != self._shared.get(name)}
            self._shared = now
            if changed:
                self.send({"changed": changed | ({"cursor": cursor} if with_cursor else {})})

    def _pane(self, name: str) -> Pane:
        self._shown_now = True
        if name not in self._panes:
            self._panes[name] = Pane(key=self.key, pane=name, debugger=self)
        return self._panes[name]

    def _saved(self) -> dict[str, Any]:
        fed = {"_window": self._window, "_tail": self._tail, "_status": self._status}
        return fed | {"cursor": self.cursor, "selection": for_browser(self.selection)}

    def _follow(self, on: bool) -> None:
        self._pacer.cancel()
        (live.watchers.add if on else live.watchers.discard)(self)

    def after_cell(self, result: Any) -> None:
        # `Out` may hold a view for ever. Running its cell again must not pile up live engines.
        cell = cell_of(result)
        if self._cell is None:
            self._cell = cell
        elif cell and cell == self._cell:
            self._kept = None
            return self._follow(False)
        self._origin = expression_for(self.trace, self._source(), self._path)
        self.refresh()
        pause = getattr(result, "error_in_exec", None)
        if isinstance(pause, Paused) and any(point is pause.hit.breakpoint for point in self.breakpoints):
            self.cursor = pause.hit.index
        self.save()

    def _on_message(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        if message.get("do") == "hello":  # from a page that was loaded after the view was made
            return self.on_connect()
        try:
            reply = actions.perform(self, message) or {}
        except Exception as error:  # a click has no cell to show a traceback in
            reply = {"notice": str(error) or type(error).__name__, "failed": True}
        self.refresh()
        buffers = reply.pop("buffers", None)
        self.send({"id": message.get("id"), **reply}, buffers)


def debug(source: Any, *, panes: Iterable[str] | None = None) -> Debugger:
    """A view of an engine, a recorder, a trace, or a trace file or event log. It follows a live source.

    `panes` picks from "blocks", "tree", "timeline" and "strides".
    """
    names = check_panes(panes)
    if isinstance(source, str | os.PathLike):
        return Debugger(load(source), os.fspath(source), names)
    if not isinstance(getattr(source, "trace", source), Trace):
        raise TypeError(f"debug takes an engine, a recorder, a trace or a path, not {type(source).__name__}")
    return Debugger(source, panes=names)
