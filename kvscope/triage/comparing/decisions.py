"""The first decision that two runs take differently. Block numbers and nodes' names are no decisions."""

from collections.abc import Collection
from itertools import zip_longest

from kvscope.analysis.identities import canonical
from kvscope.analysis.words import count, listing, positions, quoted
from kvscope.triage.comparing.differences import Difference, Place
from kvscope.triage.comparing.matching import Pair, same_key
from kvscope.triage.comparing.runs import Batch, Decision, Run

OPTIONAL = {"hit": "lookups", "batch": "writes", "decide": "`decide` lines"}
"""A log with none of these does not record them. One with no evictions may just have had room."""
_MESSAGES = {
    "hit": "a hit differs",
    "preemption": "a preemption differs",
    "eviction": "an eviction differs",
    "decide": "a `decide` line differs",
    "batch": "a batch differs",
}


def recorded(run: Run) -> set[str]:
    return {decision.kind for decisions in run.decisions.values() for decision in decisions}


def first_decision(
    a: Run, b: Run, pairs: list[Pair], kinds: Collection[str] = _MESSAGES
) -> Difference | None:
    """Batches are among the decisions, so the two series stay aligned by step up to that one."""
    kinds = {*kinds} - (OPTIONAL.keys() & (recorded(a) ^ recorded(b)))
    plain = same_key(a, b)
    # Both sides go by the first run's names. One that is taken there by a matched request is set apart.
    ours = {one.name: one.name for one, _ in pairs}
    theirs = {name: f"\0{name}" for name in ours} | {other.name: one.name for one, other in pairs}
    found = []
    for rank in sorted(a.decisions.keys() | b.decisions.keys()):
        series = ([d for d in run.decisions.get(rank, ()) if d.kind in kinds] for run in (a, b))
        for one, other in zip_longest(*series):
            if not one or not other or _key(one, ours, plain) != _key(other, theirs, plain):
                found.append(_difference(a, b, one, other))
                break
    return min(found, key=lambda difference: difference.a.index, default=None)


def _key(decision: Decision, names: dict[str, str], plain: bool) -> object:
    kind, value = decision.kind, decision.value
    match kind:
        case "batch":
            return kind, [(names.get(name, name), span) for name, span in value.chunks.items()]
        case "hit":
            return kind, names.get(value.request, value.request), {p: n for p, n in value.hits.items() if n}
        case "preemption":
            return kind, names.get(value.request, value.request)
        case "eviction":
            pool, node = value
            return kind, pool, node and (node.label if plain else node.stop)
    return kind, value.group, value.what, canonical(value.value) if plain or value.public else None


def _difference(a: Run, b: Run, one: Decision | None, other: Decision | None) -> Difference:
    taken = [decision for decision in (one, other) if decision]
    # Where one run goes straight on to its batch, the news is what the other does first.
    first = min(taken, key=lambda decision: list(_MESSAGES).index(decision.kind))
    ours, theirs = (
        Place.of(run, decision.index, _words(decision))
        if decision
        else Place.of(run, run.events - 1, "takes no further decision")
        for run, decision in ((a, one), (b, other))
    )
    if first.kind == "hit" and [decision.kind for decision in taken] != ["hit", "hit"]:
        return Difference("batch", "one run admits a request, and the other does not yet", ours, theirs)
    request = getattr(one.value, "request", None) if one else None
    return Difference(first.kind, _MESSAGES[first.kind], ours, theirs, request)


def _words(decision: Decision) -> str:
    value = decision.value
    match decision.kind:
        case "batch":
            chunks = (f"{quoted(name)} at {positions(i, j - i)}" for name, (i, j) in value.chunks.items())
            return f"runs {listing(chunks)}"
        case "hit":
            hits = listing(f"{count(n, 'token')} in {pool}" for pool, n in value.hits.items() if n)
            return f"admits {quoted(value.request)}, and finds {hits or 'nothing cached'}"
        case "preemption":
            return f"preempts {quoted(value.request)}"
        case "eviction":
            pool, node = value
            what = positions(node.start, node.stop - node.start) if node else "a node"
            return f"evicts {what}{f' of {quoted(node.owner)}' if node and node.owner else ''} from {pool}"
    return f"decides {value.what}: {quoted(value.value)}"


def size(batch: Batch) -> str:
    tokens = sum(stop - start for start, stop in batch.chunks.values())
    return f"{count(len(batch.chunks), 'request')} and {count(tokens, 'token')}"
