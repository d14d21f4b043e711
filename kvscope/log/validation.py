"""What makes an event valid beyond its types: the one rule set for logs, trace files and the Recorder.

An invalid event cannot be given a meaning. A slot outside its pool, or a release by a non-holder, has
one: those are findings, and they pass.
"""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from math import isfinite
from reprlib import Repr
from typing import Any

from kvscope.log import events
from kvscope.log.budget import Budget, OverBudgetError
from kvscope.log.chunks import TraceError, other_version
from kvscope.log.events import Event, Pool, Request
from kvscope.log.extents import SMALL, Extents
from kvscope.log.findings import KINDS

MAX_DEPTH = 32

_brief = Repr()
_brief.maxstring = 60


def unknown(noun: str, name: object, known: Iterable[str]) -> str:
    """The words for a name that is not among the `known`, with the likeliest fix."""
    close = get_close_matches(name[:200], list(known)[-1000:], 1) if isinstance(name, str) else []
    return f"unknown {noun} {_brief.repr(name)}" + (
        f" (did you mean {_brief.repr(close[0])}?)" if close else ""
    )


class Validator:
    """Takes events in log order. One that it refuses changes nothing. Files have a `budget`."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._extents = budget and Extents(budget)
        self._pools: dict[str, Pool] = {}
        self._requests: dict[str | None, None] = {None: None}  # None stands for padding, or for not said

    def admit(self, event: Event) -> None:
        if rule := _RULES.get(type(event)):
            try:
                rule(self, event)
            except OverBudgetError as error:
                raise TraceError(str(error)) from None

    def learn(self, event: Event) -> None:
        """Take in what an event declares, without judging it."""
        if isinstance(event, Pool):
            self._pools[event.pool] = event
        elif isinstance(event, Request):
            self._requests[event.request] = None

    def _config(self, event: events.Config) -> None:
        if event.log_version != events.LOG_VERSION:
            raise other_version(event.log_version, events.LOG_VERSION)
        _check_plain(event.settings, "settings")

    def _pool(self, event: Pool) -> None:
        if event.pool in self._pools:
            raise TraceError(
                f"pool {_brief.repr(event.pool)} is declared twice; give each rank's its own name"
            )
        if len(set(event.layers)) < len(event.layers):
            raise TraceError("`layers` lists a layer twice")
        self.learn(event)

    def _request(self, event: Request) -> None:
        if event.request in self._requests:
            raise TraceError(
                f"request {_brief.repr(event.request)} is declared twice; names are never reused"
            )
        for field in ("identity", "spans", "options"):
            if value := getattr(event, field):
                _check_plain(value, field)
        self.learn(event)

    def _names_request(self, event: Any) -> None:
        if event.request not in self._requests:
            raise _undeclared("request", event.request, filter(None, self._requests))

    def _names_pool(self, event: Any) -> None:
        if event.pool not in self._pools:
            raise _undeclared("pool", event.pool, self._pools)

    def _names_both(self, event: Any) -> None:
        self._names_pool(event)
        self._names_request(event)

    def _ownership(self, event: events.Ownership) -> None:
        pool = self.pool(event.pool)
        if pool.block_size > SMALL and self._extents:
            self._extents.blocks(event, pool)

    def _table(self, event: events.Table) -> None:
        self._names_both(event)
        if self._extents:
            self._extents.table(event, event.start)

    def _access(self, event: events.Access) -> None:
        if event.pool not in self._pools or event.request not in self._requests:
            self._names_both(event)
        if event.layers is not None:
            _check_stored(self._pools[event.pool], "layers", event.layers)
        if event.heads is not None:
            _check_stored(self._pools[event.pool], "heads", event.heads)
        if event.dims is not None:
            _check_dims(self._pools[event.pool], event.dims)
        if event.anonymous and event.request is not None:
            raise TraceError("an `anonymous` access cannot name a `request`")
        if (event.start > SMALL or (event.length and type(event) is events.Write)) and self._extents:
            self._extents.access(event, self._pools[event.pool])

    def _copy(self, event: events.Copy) -> None:
        source, target = self.pool(event.src), self.pool(event.dst)
        self._names_request(event)
        if event.layers is not None:
            _check_stored(target, "layers", event.layers)
            _check_stored(source, "layers", event.layers)
        elif source.layers != target.layers:
            _check_stored(
                source, "layers", target.layers, "; without `layers`, a copy fills all of its target's"
            )
        if event.src_heads is not None:
            _check_stored(source, "heads", event.src_heads)
        if event.dst_heads is not None:
            _check_stored(target, "heads", event.dst_heads)
        if source.width != target.width:
            raise TraceError(f"a copy's pools differ in `width`: {source.width} and {target.width}")
        if event.dims is not None:
            _check_dims(target, event.dims)
        if target.block_size > SMALL and self._extents:
            self._extents.blocks(event, target)

    def _lookup(self, event: events.Lookup) -> None:
        self._names_request(event)
        for pool in event.hits:
            self.pool(pool)

    def _store(self, event: events.Store) -> None:
        self._names_both(event)
        if event.identity:
            _check_plain(event.identity, "identity")

    def _decide(self, event: events.Decide | events.Note) -> None:
        _check_plain(event.value, "value")

    def _checked(self, event: events.Checked) -> None:
        level = event.findings
        for _ in range(MAX_DEPTH):
            if odd := [finding.kind for finding in level if finding.kind not in KINDS]:
                raise TraceError(unknown("kind of finding", odd[0], KINDS))
            level = [inner for finding in level for inner in (*finding.elsewhere, *finding.consequences)]
        if level:
            raise TraceError(f"`findings` is nested more than {MAX_DEPTH} deep")

    def pool(self, pool: str) -> Pool:
        if pool not in self._pools:
            raise _undeclared("pool", pool, self._pools)
        return self._pools[pool]


_RULES: dict[type[Event], Callable[[Validator, Any], None]] = {
    events.Config: Validator._config,
    events.Checked: Validator._checked,
    events.Pool: Validator._pool,
    events.Request: Validator._request,
    events.Write: Validator._access,
    events.Read: Validator._access,
    events.Copy: Validator._copy,
    events.Lookup: Validator._lookup,
    events.Decide: Validator._decide,
    events.Note: Validator._decide,
    **dict.fromkeys(
        (events.Append, events.Rollback, events.Preempt, events.Finish), Validator._names_request
    ),
    **dict.fromkeys(events.Ownership.__subclasses__(), Validator._ownership),
    events.Evict: Validator._names_pool,
    events.Table: Validator._table,
    events.Store: Validator._store,
}


def _undeclared(op: str, name: str, known: Iterable[str]) -> TraceError:
    return TraceError(f"{unknown(op, name, known)}: a `{op}` line must declare it first")


def _check_stored(pool: Pool, field: str, ids: list[int], advice: str = "") -> None:
    stored = getattr(pool, field)
    if ids != stored and (missing := set(ids).difference(stored)):
        raise TraceError(
            f"pool {_brief.repr(pool.pool)} has no {field[:-1]} {min(missing)}: "
            f"its `{field}` are {_brief.repr(stored)}{advice}"
        )


def _check_dims(pool: Pool, dims: list[tuple[int, int]]) -> None:
    if not all(start < stop <= pool.width for start, stop in dims):
        raise TraceError(f"`dims` must be [start, stop) ranges within the pool's `width` of {pool.width}")


def _check_plain(value: object, field: str, depth: int = 0) -> None:
    """Free-form values get compared, printed and written as JSON, so they must be JSON, and shallow."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and isfinite(value)):
        return
    if depth >= MAX_DEPTH:
        raise TraceError(f"`{field}` is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        raise TraceError(f"`{field}` holds {_brief.repr(value)}, which is not a JSON value")
    for item in value:
        _check_plain(item, field, depth + 1)
