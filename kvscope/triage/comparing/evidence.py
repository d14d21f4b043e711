"""All that two runs can be seen to have in common, and to differ in."""

from collections.abc import Iterable
from math import inf

from kvscope.analysis.words import count, listing, quoted
from kvscope.triage.comparing import decisions, matching
from kvscope.triage.comparing.differences import Difference, Error
from kvscope.triage.comparing.numbers import Twins
from kvscope.triage.comparing.runs import Run


class Evidence:
    def __init__(self, a: Run, b: Run) -> None:
        self.runs = (a, b)
        self.pairs = matching.match(a, b)
        self.unmatched = [
            [name for name in run.requests if name not in matched]
            for side, run in enumerate(self.runs)
            for matched in [{pair[side].name for pair in self.pairs}]
        ]
        self.settings = matching.settings(a, b)
        self.arithmetic = matching.arithmetic(a, b)
        self.same_key = matching.same_key(a, b)
        self.twins = [Twins(a, b, pair) for pair in self.pairs] if self.same_key else []
        self.aligned = bool(a.events and b.events and (self.same_key or self.pairs))
        """Whether their decisions can be compared. Exports under two keys share no request's name."""
        self.decision = decisions.first_decision(a, b, self.pairs) if self.aligned else None
        self.batches_differ = bool(self.decision and decisions.first_decision(a, b, self.pairs, ["batch"]))
        # Describing a difference decodes its events, so only the first is described.
        changed = [(t.mismatch.a.seen.index + t.mismatch.b.seen.index, t) for t in self.twins if t.mismatch]
        self.bytes = min(changed, key=lambda item: item[0])[1].bytes() if changed else None
        forks = [twins for twins in self.twins if twins.forks]
        self.fork = min(forks, key=lambda t: sum(r.appends.get(t.shared, 0) for r in t.pair), default=None)
        self.tokens: Difference | None = self.fork.tokens() if self.fork else None
        self.replies = sum(all(request.appends for request in twins.pair) for twins in self.twins)
        self.digests = sum(twins.digests for twins in self.twins)
        self.logits = _largest(twins.logits for twins in self.twins)
        self.values = None
        if a.engine and b.engine and not a.errors and not b.errors:  # half a step leaves blocks unwritten
            from kvscope.triage.comparing.values import kv_error

            self.values = kv_error(a.engine, b.engine, self.twins)

    @property
    def differ(self) -> bool:
        return any(twins.differ for twins in self.twins) or bool(self.values and self.values.size)

    @property
    def adopters(self) -> list[Run]:
        """The runs that took in KV which their trace does not show being computed."""
        return [run for run in self.runs if run.report.summary["adopted_blocks"] or run.cut]

    def unexplained(self) -> str | None:
        """A difference that neither the batches nor the settings account for."""
        if self.arithmetic:
            return None
        until = (self.decision.a.index, self.decision.b.index) if self.decision else (inf, inf)
        reasons = (t.unexplained((0, 0) if self.adopters else until) for t in self.twins if t.differ)
        if reason := next(filter(None, reasons), None):
            return reason
        if self.values and self.values.size and not self.decision and not self.adopters and not self.fork:
            where = f"position {self.values.position} of {quoted(self.values.request)}"
            return f"the engines hold other KV at {where}, although they did the same all along"
        return None

    def not_compared(self) -> list[str]:
        a, b = self.runs
        notes = [f"{run.name}: {note}" for run in self.runs for note in run.report.gaps]
        for run, names in zip(self.runs, self.unmatched, strict=True):
            if names:
                some = listing(map(quoted, names), 6)
                notes.append(f"{count(len(names), 'request')} of {run.name} that the other lacks: {some}.")
        if reused := [quoted(name) for name in self.unmatched[0] if name in b.requests]:
            notes.append(f"Both runs have {listing(reused)}, with another prompt or identity.")
        for kind, what in decisions.OPTIONAL.items():
            has = [kind in decisions.recorded(run) for run in self.runs]
            if has[0] != has[1]:
                notes.append(f"Only {self.runs[has[1]].name} records {what}.")
        if not self.same_key:
            return [*notes, "Tokens and bytes: the traces do not share a key. Requests are matched by name."]
        if not self.digests and self.pairs:
            if lacking := [run.name for run in self.runs if not run.digested]:
                notes.append(f"Bytes: there are no digests in {listing(lacking)}.")
            else:
                notes.append("Bytes: the digests cover other positions, layers, heads or dtypes.")
        if not self.logits and self.pairs:
            notes.append("Logits: they are not in both traces. A private trace or a pipeline has none.")
        if a.engine and b.engine and not self.values:
            notes.append("KV values: there is no position that both engines still hold.")
        for run in self.runs:
            if short := [quoted(r.name) for t in self.twins for side, r in t.behind if side is run]:
                notes.append(f"The rest of the reply to {listing(short)}, which is shorter in {run.name}.")
        return notes


def _largest(errors: Iterable[Error | None]) -> Error | None:
    known = [error for error in errors if error]
    if not known:
        return None
    worst = max(known, key=lambda error: error.size)
    return Error(worst.size, sum(error.compared for error in known), worst.request, worst.position)
