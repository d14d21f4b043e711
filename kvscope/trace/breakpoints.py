"""Breakpoints and watchpoints: finding the next or previous event of interest, and stopping a live run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any, Protocol
from weakref import WeakSet

from kvscope.analysis.checks import KINDS
from kvscope.analysis.history import History
from kvscope.analysis.narration import COPY_KINDS, copy_kind, narrate
from kvscope.analysis.parts import Change
from kvscope.analysis.state import State
from kvscope.log.events import OPS, Copy, Event, Evict, Store
from kvscope.trace.trace import Trace

_REVERSE_SPAN = 8192
_OPS = tuple(dict.fromkeys((*OPS, *COPY_KINDS)))


@dataclass(frozen=True)
class Breakpoint:
    """An event hits it if it meets every condition that is given."""

    block: int | None = None
    pool: str | None = None
    request: str | None = None
    op: str | None = None
    finding: str | bool = False
    when: Callable[[Event], Any] | None = None
    number: int = field(default_factory=count().__next__, init=False, compare=False, repr=False)
    """How a view names it. Its place in a list would change when another view removes one."""

    def matches(self, event: Event, change: Change, state: State, findings: set[str]) -> bool:
        if self.op not in (None, event.op) and not (
            isinstance(event, Copy) and copy_kind(event, state) == self.op
        ):
            return False
        named = (getattr(event, name, None) for name in ("request", "holder", "by"))
        if self.request is not None and self.request not in named:
            return False
        if self.pool is not None and not self._touches(event, change):
            return False
        if self.finding and not (findings if self.finding is True else self.finding in findings):
            return False
        return self.when is None or bool(self.when(event))

    def _touches(self, event: Event, change: Change) -> bool:
        if self.block is None and isinstance(event, Store | Evict):  # these need not name a block
            return event.pool == self.pool
        return any(
            pool == self.pool and (self.block is None or self.block in blocks)
            for pool, blocks in change.touched
        )

    def __str__(self) -> str:
        given = {one.name: getattr(self, one.name) for one in fields(self) if one.compare}
        given["when"] = getattr(self.when, "__name__", self.when)
        return ", ".join(
            f"{name}={value}" for name, value in given.items() if value is not None and value is not False
        )


@dataclass(frozen=True)
class Hit:
    index: int
    breakpoint: Breakpoint
    sentence: str

    def __str__(self) -> str:
        return f"Breakpoint ({self.breakpoint}) at event {self.index}: {self.sentence}"


class Paused(Exception):
    """A live engine stopped at the end of a step that hit a breakpoint. `engine.run()` goes on from there."""

    def __init__(self, hit: Hit) -> None:
        super().__init__(f"{hit}\nThe engine is paused after that step. engine.run() continues.")
        self.hit = hit

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()  # IPython shows this in place of a traceback: nothing went wrong


class Listener(Protocol):
    def on_breakpoints(self) -> None:
        """A breakpoint was added or removed."""


class Breakpoints:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._history = History(trace.log)
        self._points: list[Breakpoint] = []
        self.listeners: WeakSet[Listener] = WeakSet()
        self._live: State | None = None  # at the first event that a running engine has not been checked for

    def add(
        self,
        *,
        block: int | None = None,
        pool: str | None = None,
        request: Any = None,
        op: str | None = None,
        finding: str | bool = False,
        when: Callable[[Event], Any] | None = None,
    ) -> Breakpoint:
        """Stop at events that meet all the conditions given.

        `block` is in `pool`, by default the first. `op` is an operation, or a kind of copy. `finding`
        is a kind, or True for any. `when` is called with the event.
        """
        state = self._live or self._history.seek(len(self._trace))
        if block is not None and pool is None:
            pool = next(iter(state.pools), "")
        if pool is not None and pool not in state.pools:
            raise ValueError(f"there is no pool {pool!r}; this trace has {', '.join(state.pools) or 'none'}")
        if block is not None and pool is not None and block not in range(state.pools[pool].blocks):
            raise ValueError(f"the {pool} pool has blocks 0-{state.pools[pool].blocks - 1}, not {block!r}")
        if op is not None and op not in _OPS:
            raise ValueError(f"there is no operation {op!r}; choose from {', '.join(_OPS)}")
        if isinstance(finding, str) and finding not in KINDS:
            raise ValueError(f"there is no finding {finding!r}; choose from {', '.join(KINDS)}")
        if when is not None and not callable(when):
            raise TypeError("when= takes a function of an event")
        point = Breakpoint(block, pool, getattr(request, "name", request), op, finding, when)
        if point == Breakpoint():
            raise TypeError("give at least one of block, pool, request, op, finding and when")
        if point not in self._points:
            self._points.append(point)
        self._live = state
        self._changed()
        return point

    def remove(self, point: Breakpoint) -> None:
        self._points.remove(point)
        if not self._points:
            self._live = None
        self._changed()

    def clear(self) -> None:
        self._points, self._live = [], None
        self._changed()

    def _changed(self) -> None:
        for listener in list(self.listeners):
            listener.on_breakpoints()

    def __iter__(self) -> Iterator[Breakpoint]:
        return iter(self._points)

    def __len__(self) -> int:
        return len(self._points)

    def __repr__(self) -> str:
        return f"<Breakpoints: {'; '.join(map(str, self._points)) or 'none'}>"

    def after(self, index: int) -> Hit | None:
        """The first hit after event `index`."""
        return next(self._hits(self._history.seek(index + 1), len(self._trace)), None)

    def before(self, index: int) -> Hit | None:
        """The last hit before event `index`."""
        for stop in range(index, 0, -_REVERSE_SPAN):
            if hits := list(self._hits(self._history.seek(max(0, stop - _REVERSE_SPAN)), stop)):
                return hits[-1]
        return None

    def pause_if_hit(self) -> None:
        """Raise `Paused` if an event since the last call hits a breakpoint."""
        if self._live is not None and (hits := list(self._hits(self._live, len(self._trace)))):
            raise Paused(hits[0])

    def _hits(self, state: State, stop: int) -> Iterator[Hit]:
        found: dict[int, set[str]] = {}
        if any(point.finding for point in self._points):
            for cause in self._trace.findings:
                for finding in (cause, *cause.consequences):
                    found.setdefault(finding.index, set()).add(finding.kind)
        for event, change in self._history.advance(state, stop):
            for point in self._points:
                if point.matches(event, change, state, found.get(state.count - 1, set())):
                    yield Hit(state.count - 1, point, narrate(event, change, state))
                    break
