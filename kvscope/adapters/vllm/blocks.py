"""The device's BlockPool: references and lookups.

Only calls that change something are hooked, so a decode step that fills no block costs nothing here.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any

from kvscope.adapters.hooks import replace
from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.groups import Group
from kvscope.adapters.vllm.prefixes import PrefixCache
from kvscope.adapters.vllm.requests import Requests, Tracked
from kvscope.adapters.vllm.tier import IN_FLIGHT, Tier, node_at
from kvscope.adapters.vllm.weights import Weights
from kvscope.log import events as ev

__kvscope_plumbing__ = True

EXTERNAL = "external"
"""The pool of hits from a connector whose store is not modelled."""


def ids(blocks: Iterable[Any]) -> list[int]:
    return [block.block_id for block in blocks if not block.is_null]


class Blocks:
    def __init__(
        self,
        scheduler: Any,
        recording: Recording,
        groups: list[Group],
        requests: Requests,
        weights: Weights,
        offloads: bool,
    ) -> None:
        cache = scheduler.kv_cache_manager
        self.tier, self.weights = Tier("gpu", recording, lingers=offloads), weights
        self.pool, self.requests, self.emit = cache.block_pool, requests, self.tier.emit
        self.groups = {group.number: group for group in groups}
        self.main = min(groups, key=lambda group: group.kind != "full", default=None)
        self.managers = {
            id(m): self.groups.get(n) for n, m in enumerate(cache.coordinator.single_type_managers)
        }
        self.host: Tier | None = None  # where external hits come from, if that is modelled
        self.cache = PrefixCache(self.pool, recording, self.groups, requests, self.tier)
        self._external = False
        self._adopt(cache.coordinator.single_type_managers)

        hook, pool = recording.hook, self.pool
        hook(pool, "get_new_blocks", after=self._allocated)
        hook(pool, "touch", after=self._touched)
        hook(pool, "free_blocks", after=self._freed)
        hook(cache, "pop_blocks_for_free", after=self._popped)
        hook(cache.coordinator, "allocate_new_computed_blocks", before=self._hit, after=self._hit_taken)
        if hasattr(cache, "take_kv_cache_block_copies"):  # 0.25.1 has no copy-on-write
            hook(cache, "take_kv_cache_block_copies", after=self._copied)
            for group in groups:
                hook(group.manager, "_apply_cow", after=partial(self._unshared, group))

        # vLLM passes iterators here, and both it and the hook must get to read them.
        free = pool.free_blocks

        def free_listed(ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
            return free(list(ordered_blocks), *args, **kwargs)

        recording.on_close(replace(pool, "free_blocks", free_listed))

    def _adopt(self, managers: Sequence[Any]) -> None:
        """Take over what was there before the recording."""
        counted = Counter(
            n for manager in managers for own in manager.req_to_blocks.values() for n in ids(own)
        )
        for group in self.groups.values():
            for request_id, blocks in group.manager.req_to_blocks.items():
                if blocks:
                    self.requests[request_id].admitted = True
                    self.tier.change(ev.Adopt, group, ids(blocks), self.requests[request_id].name)
        self.cache.adopt(self.pool.blocks)
        extra = [
            block.block_id
            for block in self.pool.blocks
            if block.ref_cnt
            for _ in range(block.ref_cnt - counted[block.block_id])
        ]
        homeless = [block for block in extra if block not in self.tier.homes]
        self.tier.change_at_home(ev.Hold, extra, IN_FLIGHT)
        if self.main:  # nothing says which group these were of
            self.tier.change(ev.Adopt, self.main, homeless, IN_FLIGHT)
        for group in self.groups.values():
            for request_id, blocks in group.manager.req_to_blocks.items():
                if blocks:
                    self.cache.name(group, self.requests[request_id], blocks)

    def _caller(self) -> tuple[Group | None, Tracked | None]:
        """The group and request for which the pool was called, which vLLM does not pass on.

        Hooks that kept track of them would run for every request at every step.
        """
        frame: FrameType | None = sys._getframe(2)
        while frame:
            code = frame.f_code
            if "request_id" in code.co_varnames[: code.co_argcount]:
                names = frame.f_locals
                if id(names.get("self")) in self.managers:
                    return self.managers[id(names["self"])], self.requests[names["request_id"]]
            frame = frame.f_back
        return None, None

    # Lookups

    def admit(self, tracked: Tracked) -> None:
        """A request that takes blocks without having had a hit has missed."""
        if not tracked.admitted:
            tracked.admitted = True
            self.weights.admitted(tracked.request)
            self.emit(ev.Lookup(tracked.name))

    def _hit(
        self,
        request_id: str,
        new_computed_blocks: Sequence[Sequence[Any]],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
        **_: Any,
    ) -> None:
        tracked, local, external = (
            self.requests[request_id],
            num_local_computed_tokens,
            num_external_computed_tokens,
        )
        self._external = external > 0
        if not tracked.admitted:
            self.weights.admitted(tracked.request)
        for number, group in self.groups.items():
            blocks = new_computed_blocks[number]
            self.cache.adopt(block for block in blocks if block.block_id not in self.tier.homes)
            self.cache.name(group, tracked, blocks)
            self.weights.takes(tracked.request, self.tier.name, ids(blocks))
        if tracked.admitted or (main := self.main) is None:
            return
        tracked.admitted = True
        lookup, matched = ev.Lookup(tracked.name, [], {}), new_computed_blocks[main.number]
        names = [self.cache.keys.get(block.block_id, {}).get(block.block_hash) for block in matched]
        if local % main.size and names:
            lookup.partial, lookup.partial_tokens = names.pop(), local % main.size
        if local:
            lookup.hits[main.name("gpu")] = local
        if external:
            lookup.hits[main.name(self.host.name) if self.host else EXTERNAL] = external
        if self.host:
            stops = range(local + main.size, local + external + 1, main.size)
            loaded = (node_at(tracked.request, main, stop) for stop in stops)
            names += [name for name in loaded if (main, name) in self.host.nodes]
        lookup.nodes = [name for name in names if name]
        self.emit(lookup)

    def _hit_taken(self, *_: Any, **__: Any) -> None:
        self._external = False

    # References

    def _allocated(self, _: None, blocks: list[Any], *__: Any, **___: Any) -> None:
        (group, tracked), numbers = self._caller(), ids(blocks)
        if tracked:
            self.admit(tracked)
            self.weights.fills(tracked.request, self.tier.name, numbers)
        self.cache.sweep(numbers, "lru", tracked.name if tracked else None)
        self.tier.alloc(
            group, numbers, tracked.name if tracked else IN_FLIGHT, self._external and not self.host
        )

    def _touched(self, _: None, __: None, blocks: Sequence[Any]) -> None:
        self._count(ev.Hold, blocks)

    def _freed(self, _: None, __: None, blocks: list[Any], *___: Any, **____: Any) -> None:
        self._count(ev.Release, blocks)

    def _count(self, kind: type[ev.Ownership], blocks: Sequence[Any]) -> None:
        if numbers := ids(blocks):
            group, tracked = self._caller()
            if tracked is None:
                own = self.pool.blocks  # a connector may free another pool's blocks through this one
                numbers = ids(b for b in blocks if b.block_id < len(own) and own[b.block_id] is b)
                self.tier.change_at_home(kind, numbers, IN_FLIGHT)
            elif group:
                self.tier.change(kind, group, numbers, tracked.name)
                if kind is ev.Release and tracked.request.request_id not in group.manager.req_to_blocks:
                    tracked.admitted = False  # as after a failed load, it will look up again

    def _popped(self, _: None, blocks: list[Any], request: Any) -> None:
        """The request lets go, but a step that uses its blocks is still running."""
        self.tier.change_at_home(ev.Hold, ids(blocks), IN_FLIGHT)
        self.tier.change_at_home(ev.Release, ids(blocks), self.requests[request.request_id].name)

    def _unshared(
        self, group: Group, _: None, __: None, request_id: str, ___: int, old: Any, new: Any
    ) -> None:
        self.tier.change(ev.Hold, group, ids((old, new)), IN_FLIGHT)
        self.tier.change(ev.Release, group, ids((old,)), self.requests[request_id].name)

    def _copied(self, _: None, result: tuple[list[Any], list[Any]]) -> None:
        for copy in result[0]:
            if group := self.tier.homes.get(copy.dst_block_id):
                pool, source, target = group.name("gpu"), [copy.src_block_id], [copy.dst_block_id]
                slots = group.slots
                self.emit(
                    ev.Copy(pool, slots(source), pool, slots(target), reason="copy-on-write", inferred=True)
                )
