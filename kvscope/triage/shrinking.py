"""Making a failing workload smaller: fewest requests first, then shortest prompts, then fewest options."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

from kvscope.engine.streams import STREAMS
from kvscope.triage.factories import STORAGE_KNOBS, Factory
from kvscope.triage.workloads import Action, Run, Step, Submit, Workload

Candidates = Iterator[Workload]
SIZES = ("block_size", "device_blocks", "host_blocks", "window_blocks", "max_batch", "max_batch_tokens")


def weight(workload: Workload) -> tuple[int, ...]:
    requests = workload.requests
    return (
        len(requests),
        sum(request.handed for request in requests),
        sum(len(request.prompt) for request in requests),
        sum(request.max_tokens for request in requests),
        len(workload.actions),
        len(workload.options) + sum(request.ignore_eos + bool(request.salt) for request in requests),
        sum(action.times for action in workload.actions if isinstance(action, Step)),
        sum(workload.options.get(name, 0) for name in SIZES),
    )


class Shrinker:
    """`fails` runs a workload. It returns it as it ran if it still fails, and else None."""

    def __init__(self, factory: Factory, fails: Callable[[Workload], Workload | None]) -> None:
        self._factory = factory
        self._fails = fails
        self._tried: set[object] = set()

    def shrink(self, workload: Workload) -> Workload:
        cheap = (_fewer_requests, _fewer_actions, _plainer_requests, self._smaller_blocks, self._cut_all)
        passes = [*cheap, _cut_one, _fewer_options, _smaller_options, self._fewer_under_pressure]
        while True:
            start = workload
            for candidates in passes:
                workload = self._sweep(workload, candidates)
            if workload is start:
                return workload

    def _sweep(self, workload: Workload, candidates: Callable[[Workload], Candidates]) -> Workload:
        """After a success it goes on from the same place: the bolder cuts before it would fail again."""
        pending, place = list(candidates(workload)), 0
        while place < len(pending):
            if smaller := self._try(pending[place], workload):
                workload, pending = smaller, list(candidates(smaller))
            else:
                place += 1
        return workload

    def _try(self, candidate: Workload, best: Workload) -> Workload | None:
        key = (frozenset(candidate.options.items()), candidate.actions)
        if weight(candidate) >= weight(best) or key in self._tried:
            return None
        self._tried.add(key)
        return self._fails(candidate) if all(request.prompt for request in candidate.requests) else None

    def _size(self, workload: Workload) -> int:
        return workload.options.get("block_size", self._factory.settings.block_size)

    def _smaller_blocks(self, workload: Workload) -> Candidates:
        """The same blocks with fewer tokens in each."""
        old = self._size(workload)
        for new in range(1, min(old, 5)) if "block_size" in self._factory.free else ():
            yield _scaled(workload, old, new).setting(block_size=new)

    def _cut_all(self, workload: Workload) -> Candidates:
        """Take the same positions from every prompt, so that they share what they shared."""
        size, blocks = self._size(workload), workload.options.get("device_blocks", 0)
        longest = max((len(request.prompt) for request in workload.requests), default=0)
        for length in _strides(longest, size):
            for start in range(0, min(longest, 4 * length), length):
                cut = workload.doing(_cut(action, start, length) for action in workload.actions)
                if length >= size and blocks > length // size:
                    yield cut.setting(device_blocks=blocks - length // size)
                yield cut

    def _fewer_under_pressure(self, workload: Workload) -> Candidates:
        """A request may be there only to fill a pool or to pass time, which an option can do instead."""
        free, size = self._factory.free, self._size(workload)
        for request in workload.requests:
            rest = workload.without(request)
            need = max((-(-(len(r.prompt) + r.max_tokens - 1) // size) for r in rest.requests), default=1)
            changes: list[dict[str, object]] = [{"delay": stream} for stream in STREAMS]
            changes += [{"device_blocks": need + more} for more in range(3)]
            changes += [{"host_blocks": blocks} for blocks in (1, need)]
            changes += [{"write_policy": "write-through"}]
            yield from (rest.setting(**change) for change in changes if change.keys() <= free)
            # Or another request can fill the pool alone, or go on for longer.
            for other in rest.requests:
                yield rest.changing(other, max_tokens=other.max_tokens + request.max_tokens)
                longer = other.prompt + request.prompt
                yield rest.changing(other, prompt=longer[: need * size + 1 - other.max_tokens])


def _fewer_requests(workload: Workload) -> Candidates:
    requests = workload.requests
    for keep in range(1, len(requests)):
        yield workload.without(*requests[keep:])
    for number in (2, 1):
        groups = combinations(requests, number) if len(requests) <= 5 else _runs(requests, number)
        yield from (workload.without(*group) for group in groups)


def _runs(requests: list[Submit], number: int) -> Iterator[tuple[Submit, ...]]:
    return (tuple(requests[start : start + number]) for start in range(len(requests)))


def _fewer_actions(workload: Workload) -> Candidates:
    actions = workload.actions
    yield workload.doing([*workload.requests, Run()])
    for index, action in enumerate(actions):
        # The last `Run` stays: on a mended engine, the test should see its requests through.
        if not isinstance(action, Submit) and index < len(actions) - 1:
            others: list[list[Action]] = [[]]
            if isinstance(action, Step):
                others += [[Run()]]
                others += [[Step(times)] for times in _below(action.times)]
            yield from (workload.doing([*actions[:index], *one, *actions[index + 1 :]]) for one in others)


def _plainer_requests(workload: Workload) -> Candidates:
    for plain in ({"handed": False}, {"max_tokens": 1}, {"salt": None}, {"ignore_eos": False}):
        yield workload.doing(replace(a, **plain) if isinstance(a, Submit) else a for a in workload.actions)
        yield from (workload.changing(request, **plain) for request in workload.requests)
    for request in workload.requests:
        yield from (workload.changing(request, max_tokens=fewer) for fewer in _below(request.max_tokens))


def _cut_one(workload: Workload) -> Candidates:
    for request in workload.requests:
        for length in _below(len(request.prompt)):
            yield workload.changing(request, prompt=request.prompt[:length])
        yield workload.changing(request, prompt=request.prompt[1:])


def _fewer_options(workload: Workload) -> Candidates:
    yield workload.unsetting(*workload.options.keys() - {*SIZES[:2], *STORAGE_KNOBS})
    if "storage" in workload.options:
        yield workload.unsetting(*STORAGE_KNOBS)
    for name in workload.options:
        # Without its latency, a store goes by real time, and the run would not repeat.
        if name not in ("storage", "storage_latency"):
            yield workload.unsetting(name)


def _smaller_options(workload: Workload) -> Candidates:
    for name in SIZES:
        yield from (workload.setting(**{name: value}) for value in _below(workload.options.get(name, 0)))


def _below(number: int) -> list[int]:
    """Smaller positive numbers, from the boldest guess to the most careful."""
    halvings = {number - (number >> shift) for shift in range(1, number.bit_length())}
    return sorted(value for value in {1, 2, *halvings} if value < number)


def _strides(longest: int, size: int) -> list[int]:
    """Powers of two, of blocks and then of tokens."""
    blocks = [size << shift for shift in range((longest // size).bit_length())]
    return sorted({*blocks, *(1 << shift for shift in range((size - 1).bit_length()))}, reverse=True)


def _cut(action: Action, start: int, length: int) -> Action:
    if not isinstance(action, Submit):
        return action
    return replace(
        action, prompt=action.prompt[:start] + action.prompt[start + length :] or action.prompt[:1]
    )


def _scaled(workload: Workload, old: int, new: int) -> Workload:
    for request in workload.requests:
        whole, rest = divmod(len(request.prompt), old)
        kept = tuple(token for position, token in enumerate(request.prompt) if position % old < new)
        length = whole * new + min(rest, max(1, new - 1))  # a partial block stays partial
        workload = workload.changing(request, prompt=kept[:length])
    return workload
