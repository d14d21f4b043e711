"""Corruption or rounding. Rounding is never the default: each other cause must have been ruled out."""

from collections.abc import Iterable, Iterator
from pathlib import PureWindowsPath
from typing import NamedTuple

from kvscope.analysis.checks import Finding
from kvscope.analysis.words import listing, quoted
from kvscope.log import digests as bits
from kvscope.triage.comparing.differences import Error
from kvscope.triage.comparing.evidence import Evidence
from kvscope.triage.comparing.matching import limited_alike, sampled_alike
from kvscope.triage.comparing.numbers import owners
from kvscope.triage.comparing.runs import Run

SAME, ROUNDING, CORRUPTION, UNKNOWN, NOT_COMPARABLE = (
    "same",
    "rounding",
    "corruption",
    "unknown",
    "not comparable",
)

# Findings that say that wrong bytes were read or written, and those that say only that they could be.
_PROOF = (
    "foreign-read",
    "unwritten-read",
    "corrupt-bytes",
    "stray-write",
    "out-of-bounds",
    "layout-mismatch",
)
_HAZARDS = ("race", "use-after-free", "length-mismatch", "rank-divergence")


class Limits(NamedTuple):
    """Relative errors up to `rounding` can be rounding, and those above `wrong` cannot."""

    rounding: float
    wrong: float


# For logits, and for KV values. docs/compare.md sets them beside what real rounding comes to.
LIMITS = {
    "float32": (Limits(1e-4, 1e-3), Limits(2e-4, 2e-3)),
    "float16": (Limits(0.015, 0.05), Limits(0.04, 0.15)),
    "tf32": (Limits(0.015, 0.05), Limits(0.04, 0.15)),  # it has as many bits as float16
    "bfloat16": (Limits(0.08, 0.2), Limits(0.2, 0.5)),
}


class Verdict(NamedTuple):
    word: str
    reason: str
    advice: str | None = None
    """What would settle it."""


def coarser_dtype(evidence: Evidence) -> str | None:
    dtypes = evidence.runs[0].precisions | evidence.runs[1].precisions
    return max(sorted(dtypes), key=LIMITS.__getitem__) if dtypes <= LIMITS.keys() else None


def judge(evidence: Evidence) -> Verdict:
    """The first rule that applies."""
    for rule in (_proved, _incomparable, _too_large, _spoiled, _unexplained, _troubled, _same, _unsettled):
        if verdict := next(rule(evidence), None):
            return verdict
    causes = ["batches"] * evidence.batches_differ + evidence.arithmetic
    assert evidence.logits
    reason = (
        f"the runs differ in {listing(causes)}. Every checked read found the bytes that were written, "
        f"and the logits differ by at most {evidence.logits.size:.2g} of their size"
    )
    return Verdict(ROUNDING, reason + (", which is enough to change a token" if evidence.fork else ""))


def _flat(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        yield finding
        yield from _flat(finding.consequences)


def _proved(evidence: Evidence) -> Iterator[Verdict]:
    for run in reversed(evidence.runs):
        for root in (*run.report.findings, *run.report.ignored):  # to ignore wrong bytes does not mend them
            for finding in _flat([root]):
                if finding.kind in _PROOF:
                    cause = "" if finding is root else f". That follows from a {root.kind}: {root.message}"
                    yield Verdict(CORRUPTION, f"in {run.name}, {finding.message} ({finding.kind}){cause}")
        if kinds := [kind for kind in (run.cut.findings if run.cut else ()) if kind in _PROOF]:
            yield Verdict(CORRUPTION, f"the steps that were cut from {run.name} gave {listing(kinds)}")


def _incomparable(evidence: Evidence) -> Iterator[Verdict]:
    if not evidence.same_key:
        reason = "a private trace's tokens and digests are labels, and these traces do not share a key"
        yield Verdict(NOT_COMPARABLE, reason, "Make both private with one key file, or compare full traces.")
    if not evidence.pairs:
        reason = "the runs have no request in common"
        yield Verdict(NOT_COMPARABLE, reason, "Give both the same prompts, with the same identities.")
    if "model" in evidence.settings and evidence.differ:
        names = evidence.settings["model"]
        moved = len({PureWindowsPath(str(name)).name for name in names}) == 1  # it takes either slash
        if not moved or not evidence.logits or any(_beyond(evidence, "rounding")):
            yield Verdict(
                NOT_COMPARABLE, f"the models are {listing(map(quoted, names))}", "Run one model in both."
            )


def _beyond(evidence: Evidence, limit: str) -> Iterator[str]:
    dtype = coarser_dtype(evidence)
    errors: dict[str, Error | None] = {"logits": evidence.logits, "KV values": evidence.values}
    for (what, error), limits in zip(errors.items(), LIMITS.get(dtype or "", ()), strict=False):
        if error and error.size > getattr(limits, limit):
            yield (
                f"the {what} for position {error.position} of {quoted(error.request)} differ by "
                f"{error.size:.2g} of their size, and rounding in {dtype} stays within {limits.rounding:g}"
            )


def _too_large(evidence: Evidence) -> Iterator[Verdict]:
    return (Verdict(CORRUPTION, reason) for reason in _beyond(evidence, "wrong"))


def _spoiled(evidence: Evidence) -> Iterator[Verdict]:
    """A digest that rounding could not have led to."""
    changed = [(twins, twins.mismatch) for twins in evidence.twins if twins.mismatch]
    for side, run in enumerate(evidence.runs):
        odd = {}
        for twins, (position, *sights) in changed:
            request, digest = twins.pair[side], sights[side].digest(position)
            where = f"in {run.name}, position {position} of {quoted(request.name)}"
            odd[digest] = (where, request.tokens[position])
            if sights[side].seen.part[-1] == bits.SCHEME and isinstance(digest, int):
                other = sights[1 - side].digest(position)
                if digest == bits.BLANK:
                    yield Verdict(CORRUPTION, f"{where} is all zeros")
                if isinstance(other, int) and digest & ~other & bits.NAN_BIT:
                    yield Verdict(CORRUPTION, f"{where} holds NaN")
                if isinstance(other, int) and digest >> bits.UNORDERED_SHIFT == other >> bits.UNORDERED_SHIFT:
                    yield Verdict(CORRUPTION, f"{where} has the other run's values, with the heads permuted")
        # A first layer's KV can be equal for equal tokens, and a label does not tell whether they are.
        if odd and run.config.key is None:
            other_run = evidence.runs[1 - side]
            for digest, owner, position in owners(other_run, set(odd)):
                if owner.tokens[position] != odd[digest][1]:
                    theirs = f"position {position} of {quoted(owner.name)} in {other_run.name}"
                    yield Verdict(CORRUPTION, f"{odd[digest][0]} has the bytes of {theirs}")


def _unexplained(evidence: Evidence) -> Iterator[Verdict]:
    if (reason := evidence.unexplained()) is None:
        return
    if evidence.runs[0].config.machine is None:
        advice = (
            "Run one engine twice on one machine. If those runs are the same, its kernels are not the cause."
        )
        yield Verdict(UNKNOWN, f"{reason}. Another machine, or kernels that vary, would do that too", advice)
    if "parts" in evidence.settings and not any(_beyond(evidence, "rounding")):
        advice = "If the replaced parts compute as the others do, this is corruption."
        yield Verdict(UNKNOWN, f"{reason}. The difference is small, and the engines' parts differ", advice)
    yield Verdict(CORRUPTION, reason)


def _troubled(evidence: Evidence) -> Iterator[Verdict]:
    """What keeps a run from being called sound, whether or not anything differs."""
    for run in evidence.runs:
        for finding in _flat(run.report.findings):
            if finding.kind in _HAZARDS:
                reason = f"no wrong bytes were seen, but {run.name} has a {finding.kind}: {finding.message}"
                force = ", or force its bad order with kvscope.prove" if finding.kind == "race" else ""
                yield Verdict(UNKNOWN, reason, f"Mend that and compare again{force}.")
        if run.errors:
            yield Verdict(UNKNOWN, f"{run.name} raised {quoted(run.errors[0], 200)}", "Mend that first.")
        if run.report.gaps:
            reason = f"{run.name} was not seen whole. {run.report.gaps[0].rstrip('.')}"
            yield Verdict(UNKNOWN, reason, "Record it again, to its end.")
    for twins in evidence.twins:
        name = quoted(twins.name)
        if twins.forks and not sampled_alike(twins.pair):
            advice = "Give it temperature=0, or the same seed and options in both."
            yield Verdict(NOT_COMPARABLE, f"the reply to {name} differs, and was not sampled alike", advice)
        for run, request in twins.behind:
            if request.finish is None:
                yield Verdict(UNKNOWN, f"{run.name} ends before its reply to {name} does", "Let it finish.")
            elif request.appends and request.finish.reason != "abort" and limited_alike(twins.pair):
                reason = f"the reply to {name} ends sooner in {run.name}, and no option of it says why"
                yield Verdict(UNKNOWN, reason, "Give it the same limits in both, or see why it was ended.")


def _same(evidence: Evidence) -> Iterator[Verdict]:
    if evidence.differ:
        return
    yield from _partly_seen(evidence)
    measures = {
        "decisions": not evidence.decision,
        "tokens": evidence.replies,
        "digests": evidence.digests,
        "logits": evidence.logits,
        "KV values": evidence.values,
    }
    equal = [what for what, compared in measures.items() if compared]
    blind = not evidence.digests and not evidence.values
    if blind and (evidence.decision or evidence.arithmetic):
        seen = f"the {listing(equal)} are equal, but wrong bytes can leave them so"
        reason = f"{seen if equal else 'the decisions differ'}, and no bytes could be compared"
        yield Verdict(UNKNOWN, reason, "Record both runs with digests.")
    reason = f"the {listing(equal, 5)} are equal" + ", although the decisions differ" * bool(
        evidence.decision
    )
    unseen = ["tokens"] * (not evidence.replies) + ["bytes"] * blind
    yield Verdict(SAME, f"{reason}; no {' or '.join(unseen)} were compared" if unseen else reason)


def _partly_seen(evidence: Evidence) -> Iterator[Verdict]:
    """The runs are equal as far as they were seen, and may have differed in the rest."""
    for side, run in enumerate(evidence.runs):
        if run.cut:
            yield Verdict(UNKNOWN, f"the first steps of {run.name} were cut", "Compare whole traces.")
        other = evidence.runs[1 - side]
        unfinished = any(pair[side].finish is None for pair in evidence.pairs)
        if other.ended and not run.ended and (unfinished or evidence.unmatched[1 - side]):
            reason = f"{run.name} stops short of what {other.name} does, and has no `end`"
            yield Verdict(UNKNOWN, reason, "Use its whole file, or close its engine.")


def _unsettled(evidence: Evidence) -> Iterator[Verdict]:
    """Something differs, and nothing proves corruption. These are the ways in which it could still be."""
    if lacking := [run.name for run in evidence.runs if not run.digested]:
        reason = f"with no digests in {listing(lacking)}, a wrong slot whose effect is small would not show"
        yield Verdict(UNKNOWN, reason, "Record both runs with digests.")
    for run in evidence.adopters:
        reason = f"{run.name} uses KV that its trace does not show being computed, so that was not checked"
        yield Verdict(UNKNOWN, reason, "Use the whole trace, joined to its writer's by kvscope.merge.")
    if not evidence.batches_differ and not evidence.arithmetic:
        reason = "results differ, and neither the batches nor the settings do"
        yield Verdict(UNKNOWN, reason, "Run one engine twice, to see whether it repeats itself.")
    changed = [twins for twins in evidence.twins if twins.differ]
    replies = [t for t in changed if all(r.appends for r in t.pair)]
    if not evidence.logits or not all(t.logits and (t.margin is not None or not t.forks) for t in replies):
        reason = (
            "the batches or settings differ, so rounding is possible, but nothing says by how much results do"
        )
        yield Verdict(UNKNOWN, reason, "Compare full traces whose `append` lines have logits.")
    dtype = coarser_dtype(evidence)
    if dtype is None:
        reason = f"the limits of rounding are known only for {listing(LIMITS)}"
        yield Verdict(UNKNOWN, reason, "Declare the dtype in each pool's layout.")
        return
    in_float32 = "Repeat both runs in float32 at full precision, where rounding is far smaller."
    advice = "Repeat both runs with the same batches." if dtype == "float32" else in_float32
    for reason in _beyond(evidence, "rounding"):
        yield Verdict(UNKNOWN, reason, advice)
    for twins in changed:
        name, greedy = quoted(twins.name), not twins.pair[0].event.options.get("temperature")
        if greedy and (twins.margin or 0) > 2 * LIMITS[dtype][0].rounding:
            yield Verdict(UNKNOWN, f"the reply to {name} changes at a token that was no near tie", advice)
        for run, request in zip(evidence.runs, twins.pair, strict=True):
            yield from _unchecked(run, request.name)


def _unchecked(run: Run, name: str) -> Iterator[Verdict]:
    request = run.requests[name]
    if request.finish is None:
        reason = f"{quoted(name)} has not finished in {run.name}, so its bytes have not had their last check"
        yield Verdict(UNKNOWN, reason, "Let it finish, or close the engine.")
    elif request.passes and request.finish.reason != "abort":
        last = request.passes[-1]
        if last.start and all(seen.written for seen in last.seen):
            reason = f"in {run.name}, the last read of {quoted(name)} has no digests, so it was not checked"
            yield Verdict(UNKNOWN, reason, "Record digests for each request's last read.")
