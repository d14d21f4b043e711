"""What a run must achieve besides having no finding.

A goal is given the student's run and the correct engine's, and says in a sentence how the first falls short.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from kvscope.analysis.words import count
from kvscope.engine.models.builtin import WordTokenizer
from kvscope.engine.replies import reply_tokens
from kvscope.engine.streams import COMPUTE
from kvscope.log import events
from kvscope.trace import Trace

Goal = Callable[[Trace, Trace], str | None]
E = TypeVar("E", bound=events.Event)


def every(trace: Trace, kind: type[E]) -> Iterator[E]:
    return (event for event in trace if isinstance(event, kind))


def reused(trace: Trace) -> Counter[str]:
    """The tokens that each request found in a cache when it arrived there, and not after a preemption."""
    first = {(one.rank, one.request): one for one in reversed(list(every(trace, events.Lookup)))}
    tokens: Counter[str] = Counter()
    for lookup in reversed(first.values()):
        tokens[lookup.request] += sum(lookup.hits.values())
    return tokens


def right_replies(run: Trace, reference: Trace) -> str | None:
    decode, said = WordTokenizer().decode, reply_tokens(run)
    for name, wanted in reply_tokens(reference).items():
        if said.get(name) != wanted:
            got, right = decode(said.get(name, [])).strip(), decode(wanted).strip()
            return f"{name} was told “{got}”, and should have been told “{right}”"
    return None


def full_reuse(run: Trace, reference: Trace) -> str | None:
    got = reused(run)
    for name, wanted in reused(reference).items():
        if got[name] < wanted:
            return (
                f"The replies are right, but {name} reused {count(got[name], 'token')} where {wanted} "
                "could be reused. The rest was computed again, which is what a cache is there to avoid."
            )
    return None


def storage_in_use(run: Trace, reference: Trace) -> str | None:
    """Stages that do nothing agree too. Right answers differ widely, so a fifth as much will do."""

    def use(trace: Trace) -> dict[str, int]:
        writes = (one.value for one in every(trace, events.Decide) if one.what == "writes consumed")
        hits = (n for one in every(trace, events.Lookup) for pool, n in one.hits.items() if "storage" in pool)
        return {"writes were counted as done": sum(writes), "tokens came from storage": sum(hits)}

    got = use(run)
    for what, wanted in use(reference).items():
        if 5 * got[what] < wanted:
            return (
                f"The stages agree, but only {got[what]} {what}, against {wanted} in the correct engine. "
                "Switching a cache off hides its bugs, and throws away what it saves."
            )
    return None


def no_stalls(run: Trace, reference: Trace) -> str | None:
    def stalls(trace: Trace) -> int:
        return sum(not sync.poll for sync in every(trace, events.Sync))

    if (extra := stalls(run) - stalls(reference)) > 0:
        return (
            f"That is safe, but slow: Python stood still {count(extra, 'extra time')} until a stream had "
            "drained, and could queue no other work meanwhile. Make a stream wait for an event instead."
        )
    if any(copy.stream in (COMPUTE, None) for copy in every(run, events.Copy)):
        return (
            "That is safe, but slow: a copy on the compute stream holds up the model. "
            "Leave it on its own stream, and order the two with an event."
        )
    return None


def no_spare_blocks(run: Trace, reference: Trace) -> str | None:
    size = next(every(run, events.Pool)).block_size
    lengths: Counter[str] = Counter()
    for event in run:
        if isinstance(event, events.Request | events.Append):
            lengths[event.request] += len(event.tokens)
        elif isinstance(event, events.Table):
            held, length = event.start + len(event.blocks), lengths[event.request]
            if held > (needed := -(-length // size)):
                return (
                    f"The replies are right, but memory is wasted. At step {event.step}, {event.request} "
                    f"holds {held} blocks of {size} slots for {length} tokens, which fit in {needed}."
                )
    return None


def no_needless_preemption(run: Trace, reference: Trace) -> str | None:
    needed = {(event.step, event.request) for event in every(reference, events.Preempt)}
    for event in every(run, events.Preempt):
        if (event.step, event.request) not in needed:
            return (
                f"At step {event.step}, {event.request} was sent back to the queue although there was room. "
                "Return False only if more blocks are needed than are available."
            )
    return None


def regulars_stay(run: Trace, reference: Trace) -> str | None:
    """From its third visit on, a prompt's whole blocks are found on the device."""
    size = next(every(run, events.Pool)).block_size
    prompts = {request.request: tuple(request.tokens) for request in every(run, events.Request)}
    seen: Counter[tuple[int, ...]] = Counter()
    for lookup in every(run, events.Lookup):
        prompt = prompts[lookup.request]
        wanted, got = (len(prompt) - 1) // size * size, lookup.hits.get("device", 0)
        if seen[prompt] >= 2 and got < wanted:
            return (
                f"The replies are right, but at step {lookup.step} the regular {lookup.request} found "
                f"{got} of {wanted} tokens on the device. The rest had made room for passers-by."
            )
        seen[prompt] += 1
    return None
