"""How much was checked, what this log gave no means to check, and the gaps that forbid calling it clean."""

from collections.abc import Iterator

from kvscope.analysis.checks.report import ASPECTS, Report
from kvscope.analysis.checks.state import State
from kvscope.analysis.words import count, listing, numbered, quoted


def report(state: State) -> Report:
    findings, missed = state.ledger.findings(), list(dict.fromkeys(_gaps(state)))
    summary = _summary(state, len(findings))
    return Report(findings, [*missed, *_caveats(state)], summary, gaps=missed, covered=covered(state))


def lasting_gaps(state: State) -> Iterator[str]:
    """Those that neither later events nor other ranks' logs can close. A cut must keep them."""
    yield from state.log.sentences
    if state.errors:
        yield f"The engine raised {quoted(state.errors[0], 200)}."
    yield from state.gaps
    if state.skipped:
        yield f"Skipped: {count(state.skipped, 'event')} naming something that was never declared."
    yield from state.gaps_from_cuts()


def _gaps(state: State) -> Iterator[str]:
    yield from lasting_gaps(state)
    for name, votes in state.decisions.groups.items():
        if absent := sorted(rank for rank in votes.ranks or () if not state.recorded(rank)):
            yield f"No log of {numbered('rank', absent)} of group {quoted(name)}. Check all ranks together."
        if votes.uncompared:
            yield f"Decisions of group {quoted(name)} were cut before its ranks were compared."
    if "bounds" not in covered(state):
        yield "No read, write or copy was seen."


def unchecked_hit_tokens(state: State) -> int:
    before_cuts = sum(check.unchecked_hit_tokens for check in state.checks)
    return before_cuts + sum(state.accesses.contents.unchecked.values())


def covered(state: State) -> list[str]:
    """By these events, or by a check of the run before it was cut."""
    accesses, earlier = state.accesses, [set(check.covered) for check in state.checks]
    aspects = {
        "bounds": accesses.reads or accesses.writes or state.copies.copies,
        "contents": state.chains and accesses.reads,
        "order": accesses.races.streams,
        "bytes": accesses.checksums.compared,
        "layouts": accesses.layouts.declared and not accesses.layouts.unanswered,
        "ranks": any(len(votes.taken) > 1 for votes in state.decisions.groups.values()),
    }
    seen = {aspect for aspect, checked in aspects.items() if checked}.union(*earlier) - {"leaks", "workers"}
    if state.ended or any(
        "leaks" in check.covered and state.ranks <= {*check.ranks} for check in state.checks
    ):
        seen.add("leaks")
    if unchecked_hit_tokens(state):
        seen.discard("contents")
    if accesses.inferred or any("bounds" in old and "workers" not in old for old in earlier):
        seen.discard("order")
    elif "bounds" in seen:
        seen.add("workers")
    return [aspect for aspect in ASPECTS if aspect in seen]


def _summary(state: State, findings: int) -> dict[str, int]:
    accesses = state.accesses
    return {
        "events": state.events,
        "requests": len(state.chains),
        "reads": accesses.reads,
        "writes": accesses.writes,
        "copies": state.copies.copies,
        "slots_checked": accesses.slots,
        "digests_compared": accesses.checksums.compared,
        "unchecked_hit_tokens": unchecked_hit_tokens(state),
        "decisions": state.decisions.decisions,
        "adopted_blocks": state.owners.adopted,
        "blocks_stored": state.evictions.stored,
        "blocks_removed": state.evictions.removed,
        "errors": len(state.errors),
        "findings": findings,
        "ignored": 0,
    }


def _caveats(state: State) -> list[str]:
    if state.unobserved and state.pools and not any(pool.event.numbered for pool in state.pools.values()):
        return list(_log(state))  # a stream of KV events, whose own notes say what it lacks
    return [*_log(state), *_leaks(state), *_accesses(state), *_digests(state), *_decisions(state)]


def _log(state: State) -> Iterator[str]:
    yield from state.log.remarks
    yield from state.unobserved
    if state.was_cut:
        yield "Earlier steps were cut. They were checked first, and their findings are kept."
    if dropped := sum(check.dropped for check in state.checks):
        yield f"The last {count(dropped, 'event')} of the run were checked, and then cut."


def _leaks(state: State) -> Iterator[str]:
    if "leaks" not in covered(state):
        advice = " A live engine adds one when it is closed." * ("kvscope" in state.sources)
        yield f"The log has no `end`, so leaks were not checked.{advice}"


def _accesses(state: State) -> Iterator[str]:
    accesses = state.accesses
    if accesses.anonymous and not state.chains:
        owned = any(not block.unclaimed for pool in state.pools.values() for block in pool.blocks.values())
        checked = "order, bounds and ownership" if owned else "order and bounds"
        yield f"No request is declared, so only {checked} were checked, and not what slots hold."
    elif accesses.anonymous:
        yield (
            f"Accesses of no known request: {accesses.anonymous:,}. "
            "What they read was not checked, nor were later reads of what they wrote."
        )
    besides = " besides those of copies" * bool(state.copies.copies)
    if not accesses.reads:
        yield f"The log has no reads{besides}, so no slot's content was checked."
    if not accesses.writes:
        yield f"The log has no writes{besides}, so where new KV lands was not checked."
    if accesses.inferred:
        yield (
            f"Reads and writes ({accesses.inferred:,}) were inferred from what the engine scheduled. "
            "What its workers really did, and in what order on their streams, was not observed."
        )
    elif not accesses.races.streams:
        yield "No access names a stream, so races between streams could not show."
    if adopted := state.owners.adopted:
        yield f"The content of {count(adopted, 'adopted block')} predates the log, and was not checked."
    if state.unsupplied:
        undecided, requests = len(accesses.contents.undecided), count(len(state.unsupplied), "request")
        verdicts = f", which leaves {count(undecided, 'slot')} unjudged" if undecided else ""
        yield f"Some positions of {requests} were accessed ahead of tokens that have not come{verdicts}."
    if not accesses.layouts.declared:
        yield (
            "No access declares a layout or a tensor rank, "
            "so a kernel that assumes the wrong one could show only through digests."
        )
    if pools := accesses.layouts.unanswered:
        yield f"No layout or tensor rank is declared for {listing(sorted(pools))}, to compare accesses with."


def _digests(state: State) -> Iterator[str]:
    checksums = state.accesses.checksums
    if not checksums.compared:
        yield "No digests (checksums of slots) were compared, so a copy that scrambles bytes could not show."
    elif unchecked := state.accesses.reads - checksums.reads:
        yield (
            f"{unchecked:,} of {count(state.accesses.reads, 'read')} came with no digests. "
            "What their slots stand for was checked, but not the bytes."
        )
    if checksums.incomparable:
        yield (
            f"Not compared: {count(checksums.incomparable, 'digest')} of slots whose content is wrong "
            "or unknown, or was written with other layers, heads or dtype."
        )
    if checksums.unmatched:
        yield f"Not compared: {count(checksums.unmatched, 'digest')} of slots whose write has none."
    if checksums.orphans:
        yield f"Skipped: {count(checksums.orphans, 'digest line')} naming no recent access."


def _decisions(state: State) -> Iterator[str]:
    decisions = state.decisions
    if not decisions.decisions:
        yield "The log has no decisions, so if the engine has several ranks, their agreement was not checked."
        return
    if alone := [
        quoted(name) for name, votes in decisions.groups.items() if len(votes.ranks or votes.taken) < 2
    ]:
        yield f"Fewer than two ranks decide in {listing(alone)}, so nothing was compared there."
    if not state.ended:
        yield "The log has no `end`, so the ranks' numbers of decisions were not compared."
    if decisions.outsiders:
        yield f"Skipped: {count(decisions.outsiders, 'decision')} by ranks outside the group."
