"""All the checks' state, and which check takes which event."""

import re
from collections.abc import Callable, Iterator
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
from kvscope.log.findings import KINDS, Finding
from kvscope.log.store import EventLog

_UNMARKED_GAP = re.compile(
    "[Rr]ecording stopped early|is cut off|events that followed these were cut|could not attach"
    "|cache group .* not recorded|stores and loads was not seen|draft model's own|Declare its slots"
    "|Only full-attention KV was followed|gave no reads|no accesses were inferred|was left out: "
)
"""0.2.0 wrote its gaps as `not observed` notes, and only these words tell them from its caveats."""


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
        self.checks: list[ev.Checked] = []  # the latest of each rank
        self._unpaired = 0  # digests, at the latest of those
        self.ranks: set[int] = set()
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

    def recorded(self, rank: int) -> bool:
        return rank in self.ranks or bool(self.accesses.races.ordering.host(rank))

    def gaps_from_cuts(self) -> Iterator[str]:
        """Where the events since the last cut would have been checked against those that it dropped."""
        accesses = self.accesses
        if accesses.races.blind:
            yield "Accesses were dropped while in flight, so a race with them could not show."
        if accesses.contents.unchecked and any(check.lossy for check in self.checks):
            yield "A request read KV whose origin was dropped with earlier steps."
        if self.was_cut and self.checks and accesses.checksums.unpaired > self._unpaired:
            yield "Some digests could not be compared, since earlier steps were dropped."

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
            ev.Group: self._group,
            ev.Decide: self._decide,
            ev.Note: self._note,
            ev.Cut: self._cut,
            ev.Checked: self._checked,
            ev.Error: self._error,
            ev.End: self._end,
            **dict.fromkeys((ev.Alloc, ev.Adopt, ev.Hold, ev.Release), self.owners.apply),
            **dict.fromkeys((ev.Record, ev.Wait, ev.Sync), self.accesses.races.order),
        }

    def _config(self, index: int, event: ev.Config) -> None:
        self.sources.add(event.source)
        self.ranks.add(event.rank)

    def _table(self, index: int, event: ev.Table) -> None:
        self.accesses.tables.apply(event)

    def _pool(self, index: int, event: ev.Pool) -> None:
        self.ranks.add(event.rank)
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
        in_opening = self.was_cut and event.step is None
        self.chains[event.request].finish("a step before the cut" if in_opening else when(index, event))
        self.accesses.forget(event.request)

    def _group(self, index: int, event: ev.Group) -> None:
        self.ranks.add(event.rank)
        self.decisions.group(index, event)

    def _decide(self, index: int, event: ev.Decide) -> None:
        self.ranks.add(event.rank)
        self.decisions.decide(index, event)

    def _note(self, index: int, event: ev.Note) -> None:
        if event.what in (ev.UNOBSERVED, ev.INCOMPLETE):
            sentence = str(event.value)
            gap = event.what == ev.INCOMPLETE or _UNMARKED_GAP.search(sentence)
            (self.gaps if gap else self.unobserved)[sentence] = None

    def _cut(self, index: int, event: ev.Cut) -> None:
        self.was_cut = True
        self.ranks.add(event.rank)
        self.decisions.resume(index, event)
        message = "it was found in steps that were cut, and only its kind was kept"
        if found := [
            Finding(kind=kind, message=message, index=index) for kind in KINDS if kind in event.findings
        ]:
            self.ledger.supersede({event.rank}, found)

    def _checked(self, index: int, event: ev.Checked) -> None:
        ranks = set(event.ranks)
        self.gaps |= dict.fromkeys(self.gaps_from_cuts())
        self.ledger.supersede(ranks, event.findings)
        self.accesses.races.resume(event)
        unchecked = self.accesses.contents.unchecked
        for key in [key for key in unchecked if key[0] in ranks]:
            del unchecked[key]
        self.checks = [check for check in self.checks if not ranks.issuperset(check.ranks)] + [event]
        self._unpaired = self.accesses.checksums.unpaired
        for votes in self.decisions.groups.values():
            votes.checked = votes.checked or (len(ranks) > 1 and ranks.issuperset(votes.taken))

    def _error(self, index: int, event: ev.Error) -> None:
        self.errors.append(event.message)
        self.ledger.error(index, event)

    def _end(self, index: int, event: ev.End) -> None:
        def drained(earlier: int) -> bool:
            return event.ranks is None or self.log[earlier].rank in event.ranks

        self.ended = self.ended or event.ranks is None
        self.accesses.contents.end(drained)
        self.owners.end(index, drained)
        self.evictions.end(index, drained)
        self.decisions.end(index, event, self.recorded)
