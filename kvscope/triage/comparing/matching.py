"""Which requests of two runs are the same request, and which settings differ."""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

from kvscope.analysis.identities import canonical, differing_fields
from kvscope.analysis.words import numbered
from kvscope.triage.comparing.runs import Request, Run

Pair = tuple[Request, Request]

# Settings of kvscope's engine that can change what is batched or cached, but not what a given batch computes.
_NEUTRAL = {
    *("seed", "delay", "digests", "parts", "reuse", "partial_reuse", "max_batch", "max_batch_tokens"),
    *("host_blocks", "host_layout", "write_policy"),
    *("storage", "prefetch", "prefetch_timeout", "storage_timeout", "storage_latency"),
}
_LIMITS = {"max_tokens", "ignore_eos"}


def same_key(a: Run, b: Run) -> bool:
    """Whether their tokens and digests mean the same: both are plain, or labels under one key."""
    return a.config.key == b.config.key


def match(a: Run, b: Run) -> list[Pair]:
    """In the first run's order. A name counts only with its prompt, since engines number their requests."""

    def content(request: Request) -> Hashable:
        event = request.event
        if not same_key(a, b):
            return event.request, len(event.tokens)
        return tuple(event.tokens), canonical([event.identity, event.spans])

    twins: dict[str, Request] = {}
    spare: dict[Hashable, deque[Request]] = defaultdict(deque)
    for name, request in b.requests.items():
        if name in a.requests and content(a.requests[name]) == content(request):
            twins[name] = request
        else:
            spare[content(request)].append(request)
    for name, request in a.requests.items():
        if name not in twins and (waiting := spare.get(content(request))):
            twins[name] = waiting.popleft()
    return [(request, twins[name]) for name, request in a.requests.items() if name in twins]


def settings(a: Run, b: Run) -> dict[str, tuple[Any, Any]]:
    def of(run: Run) -> dict[str, Any]:
        config = run.config
        given = config.settings | _switches(run) | {"source": config.source, "machine": config.machine}
        return {name: value for name, value in given.items() if same_key(a, b) or name not in keyed}

    # Under two keys, equal values would look different.
    both = [
        pair for run in (a, b) for pair in (*run.config.settings.items(), ("machine", run.config.machine))
    ]
    keyed = {name for name, value in both if '"#' in canonical(value)}

    ours, theirs = of(a), of(b)
    return {name: (ours.get(name), theirs.get(name)) for name in differing_fields(ours, theirs)}


def _switches(run: Run) -> dict[str, str]:
    """torch's switches as settings. One that was flipped during the run also says when."""
    every_step = {run.trace[index].step for index in run.steps} - {0} if run.switches else set()
    return {
        name: ", ".join(
            value if steps >= every_step else f"{value} in {numbered('step', sorted(steps))}"
            for value, steps in values.items()
        )
        for name, values in run.switches.items()
    }


def arithmetic(a: Run, b: Run) -> list[str]:
    """The settings that differ, and could change the rounding of one and the same batch."""
    neutral = set(_NEUTRAL if a.config.source == "kvscope" else ())
    if a.config.settings.get("device") == "cpu":  # on a GPU, a pool's size decides how attention is split
        neutral |= {"device_blocks", "window_blocks"}
    names = [name for name in settings(a, b) if name not in neutral]
    return names if a.dtypes == b.dtypes or "dtype" in names else [*names, "dtype"]


def sampled_alike(pair: Pair) -> bool:
    """Whether equal logits should give the two equal tokens, as far as their options say."""
    ours, theirs = (request.event.options for request in pair)
    if not ours.get("temperature") and not theirs.get("temperature"):
        return True
    return ours.get("seed") is not None and {*differing_fields(ours, theirs)} <= _LIMITS


def limited_alike(pair: Pair) -> bool:
    """Whether equal tokens should end the two replies together, as far as their options say."""
    return _LIMITS.isdisjoint(differing_fields(*(request.event.options for request in pair)))
