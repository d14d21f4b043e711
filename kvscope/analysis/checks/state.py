"""All the checks' state, and which check takes which event."""

from collections.abc import Callable
from typing import Any

from kvscope.analysis.answers import when
from kvscope.analysis.checks.accesses import Accesses
from kvscope.analysis.checks.causes import Ledger
from kvscope.analysis.checks.copies import Copies
from kvscope.analysis.checks.decisions import Decisions
from kvscope.analysis.checks.evictions import Evictions
from kvscope.analysis.checks.labels import Chain
from kvscope.analysis.checks.ownership import Owners
from kvscope.analysis.checks.shadows import PoolShadow, UndeclaredError
from kvscope.analysis.checks.sites import Sites
from kvscope.analysis.words import listing
from kvscope.log import events as ev
from kvscope.log.budget import OverBudgetError
from kvscope.log.chunks import TraceError
from kvscope.log.store import EventLog


class Declared(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise UndeclaredError(name)


class State:
    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.events = self.skipped = 0
        self.ended = False
        self.sources: set[str] = set()
        self.errors: list[str] = []
        self.unobserved: dict[str, None] = {}  # what the source says that it cannot see
        self.gaps: dict[str, None] = {}  # and what it says that it missed
        self.was_cut = False
        self.cut_findings: set[str] = set()
        self.pools: dict[str, PoolShadow] = Declared()
        self.chains: dict[str, Chain] = Declared()
        self.unsupplied: set[Chain] = set()  # requests with positions accessed ahead of their tokens
        self.budget = log.budget()
        self.ledger = Ledger(Sites(log), self.budget)
        self.owners = Owners(self.ledger, self.pools, self.chains)
        self.evictions = Evictions(self.ledger, self.pools)
        self.accesses = Accesses(self.ledger, self.owners)
        self.copies = Copies(self.accesses)
        self.decisions = Decisions(self.ledger)

    def advance(self, stop: int) -> None:
        """Check the events up to `stop`."""
        handlers, ledger, tick = self._handlers(), self.ledger, self.budget.tick
        self.budget.start()
        for index, event in enumerate(self.log.between(self.events, stop), self.events):
            if handler := handlers.get(type(event)):
                ledger.now = index
                try:
                    handler(index, event)
                    if not index & 7:
                        tick()
                except UndeclaredError:
                    self.skipped += 1
                except OverBudgetError as error:
                    kinds = sorted({finding.kind for finding in ledger.findings()})
                    found = f". The check had found: {listing(kinds, len(kinds))}" * bool(kinds)
                    raise TraceError(f"{self.log.place(index)}: {error}{found}") from None
        self.events = stop

    def _handlers(self) -> dict[type[ev.Event], Callable[[int, Any], None]]:
        return {
            ev.Write: self.accesses.write,
            ev.Read: self.accesses.read,
            ev.Copy: self.copies.copy,
            ev.Digest: self.accesses.checksums.late,
            ev.Config: self._config,
            ev.Table: self._table,
            ev.Pool: self._pool,
            ev.Request: self._request,
            ev.Append: self._append,
            ev.Rollback: self._rollback,
            ev.Finish: self._finish,
            ev.Store: self.evictions.store,
            ev.Evict: self.evictions.evict,
            ev.Group: self.decisions.group,
            ev.Decide: self.decisions.decide,
            ev.Note: self._note,
            ev.Cut: self._cut,
            ev.Error: self._error,
            ev.End: self._end,
            **dict.fromkeys((ev.Alloc, ev.Adopt, ev.Hold, ev.Release), self.owners.apply),
            **dict.fromkeys((ev.Record, ev.Wait, ev.Sync), self.accesses.races.order),
        }

    def _config(self, index: int, event: ev.Config) -> None:
        self.sources.add(event.source)

    def _table(self, index: int, event: ev.Table) -> None:
        self.accesses.tables.apply(event)

    def _pool(self, index: int, event: ev.Pool) -> None:
        self.pools[event.pool] = PoolShadow(event, self.budget)
        self.ledger.sites.block_sizes[event.pool] = event.block_size

    def _request(self, index: int, event: ev.Request) -> None:
        self.accesses.forget(event.request)
        self.chains[event.request] = Chain(event, self.unsupplied)

    def _append(self, index: int, event: ev.Append) -> None:
        self.chains[event.request].append(event.tokens)

    def _rollback(self, index: int, event: ev.Rollback) -> None:
        self.chains[event.request].rollback(event.length)
        self.accesses.forget(event.request, event.length)

    def _finish(self, index: int, event: ev.Finish) -> None:
        self.chains[event.request].finish(when(index, event))
        self.accesses.forget(event.request)

    def _note(self, index: int, event: ev.Note) -> None:
        if event.what == ev.UNOBSERVED:
            self.unobserved[str(event.value)] = None
        elif event.what == ev.INCOMPLETE:
            self.gaps[str(event.value)] = None

    def _cut(self, index: int, event: ev.Cut) -> None:
        self.was_cut = True
        self.cut_findings.update(event.findings)
        self.decisions.resume(event)

    def _error(self, index: int, event: ev.Error) -> None:
        self.errors.append(event.message)
        self.ledger.error(index, event)

    def _end(self, index: int, event: ev.End) -> None:
        self.ended = True
        self.accesses.contents.end()
        self.owners.end(index)
        self.evictions.end(index)
        self.decisions.end(index)
