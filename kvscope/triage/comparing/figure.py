"""What the side-by-side view of a comparison shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from kvscope.analysis.words import listing, quoted
from kvscope.triage.comparing.differences import Difference
from kvscope.triage.comparing.evidence import Evidence
from kvscope.widgets.comparison import side_by_side

if TYPE_CHECKING:
    from kvscope.triage.comparison import Comparison


def figure(
    comparison: Comparison,
    evidence: Evidence,
    firsts: dict[str, tuple[Difference | None, str]],
    facts: dict[str, list[str]],
    at: str | None,
    panes: Iterable[str],
) -> str:
    if at is not None and at not in firsts:
        raise ValueError(f"at={at!r} is not valid: choose from {listing(map(quoted, firsts))}")
    if at is not None and firsts[at][0] is None:
        raise ValueError(f"there is no difference in {at} to show: {firsts[at][1]}")
    rows = [
        {"what": what, "words": words, "places": first and _places(first, comparison.matched)}
        for what, (first, words) in firsts.items()
    ]
    # Where the batches differ, so do the steps, and the first bytes to differ are mostly just rounded.
    order = ("tokens", "bytes") if evidence.batches_differ else ("bytes", "tokens")
    summary = {
        "verdict": comparison.verdict,
        "reason": comparison.reason,
        "advice": comparison.advice,
        "names": comparison.names,
        "rows": rows,
        "way": "request" if evidence.batches_differ else "step",
        "open": at or next((what for what in (*order, "decisions") if firsts[what][0]), None),
        "facts": list(facts.items()),
    }
    links = {"step": _by_step(evidence), "request": _by_request(evidence)}
    return side_by_side((comparison.a, comparison.b), summary, links, list(panes), repr(comparison))


def _places(first: Difference, matched: dict[str, str]) -> list[dict[str, Any]]:
    name = first.request if first.request in matched else None
    return [
        {
            "index": place.index,
            "text": f"{place.when}: {place.text}",
            "selection": {"request": request}
            | ({} if first.kind != "digest" else {"position": first.position})
            if request
            else {},
        }
        for place, request in ((first.a, name), (first.b, name and matched[name]))
    ]


def _by_step(evidence: Evidence) -> Iterator[tuple[int, int]]:
    """Events that correspond: the first and the last of each step."""
    a, b = ([0, *run.steps, run.events] for run in evidence.runs)
    for ours, theirs in zip(pairwise(a), pairwise(b), strict=False):
        if ours[0] < ours[1] and theirs[0] < theirs[1]:
            yield from ((ours[0], theirs[0]), (ours[1] - 1, theirs[1] - 1))


def _by_request(evidence: Evidence) -> Iterator[tuple[int, int]]:
    """A request's arrival, each batch that takes it to the same position, each token, and its end."""
    for ours, theirs in evidence.pairs:
        yield ours.index, theirs.index
        passes = {one.stop: one.index for one in theirs.passes}
        yield from ((one.index, passes[one.stop]) for one in ours.passes if one.stop in passes)
        yield from ((index, theirs.appends[p]) for p, index in ours.appends.items() if p in theirs.appends)
        if ours.finish and theirs.finish:
            yield ours.end, theirs.end
