"""The device's BlockPool: references, lookups, and what the prefix cache holds.

Only calls that change something are hooked, so a decode step that fills no block costs nothing here.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.groups import Group
from kvscope.adapters.vllm.requests import Requests, Tracked
from kvscope.adapters.vllm.tier import IN_FLIGHT, Tier, node, node_at
from kvscope.log import events as ev
from kvscope.log.events import CACHE

__kvscope_plumbing__ = True

EXTERNAL = "external"
"""The pool of hits from a connector whose store is not modelled."""


def ids(blocks: Iterable[Any]) -> list[int]:
    return [block.block_id for block in blocks if not block.is_null]


class Blocks:
    def __init__(self, scheduler: Any, recording: Recording, groups: list[Group], requests: Requests) -> None:
        cache = scheduler.kv_cache_manager
        self.pool, self.requests, self.emit = cache.block_pool, requests, recording.emit
        self.tier = Tier("gpu", recording)
        self.groups = {group.number: group for group in groups}
        self.main = min(groups, key=lambda group: group.kind != "full", default=None)
        self.managers = {
            id(m): self.groups.get(n) for n, m in enumerate(cache.coordinator.single_type_managers)
        }
        self.host: Tier | None = None  # where external hits come from, if that is modelled
        self.cached: dict[
            int, dict[bytes, str | None]
        ] = {}  # vLLM's keys, and their nodes once tokens are known
        self.fresh: set[int] = set()  # allocated in this step
        self._external = False
        self._adopt()

        hook, pool = recording.hook, self.pool
        hook(pool, "get_new_blocks", after=self._allocated)
        hook(pool, "touch", after=self._touched)
        hook(pool, "free_blocks", after=self._freed)
        hook(pool, "cache_full_blocks", after=self._cached_full)
        hook(pool, "cache_partial_block", after=self._cached_partial)
        hook(pool, "evict_blocks", after=lambda _, __, block_ids: self._sweep(block_ids, "invalid"))
        hook(pool, "reset_prefix_cache", after=lambda *_: self._sweep(list(self.cached), "cleared"))
        hook(cache, "pop_blocks_for_free", after=self._popped)
        hook(cache, "take_kv_cache_block_copies", after=self._copied)
        hook(cache.coordinator, "allocate_new_computed_blocks", before=self._hit, after=self._hit_taken)
        for group in groups:
            hook(group.manager, "_apply_cow", after=partial(self._unshared, group))

        # vLLM passes iterators here, and both it and the hook must get to read them.
        free = pool.free_blocks

        def free_listed(ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
            return free(list(ordered_blocks), *args, **kwargs)

        def unwrap() -> None:
            if pool.free_blocks is free_listed:
                pool.free_blocks = free

        pool.free_blocks = free_listed
        recording.on_close(unwrap)

    def _adopt(self) -> None:
        """Take over what was there before the recording."""
        counted: Counter[int] = Counter()
        for group in self.groups.values():
            for request_id, blocks in group.manager.req_to_blocks.items():
                if blocks:
                    self.requests[request_id].admitted = True
                    self.tier.change(ev.Adopt, group, ids(blocks), self.requests[request_id].name)
                    counted.update(ids(blocks))
        self._adopt_cached(self.pool.blocks)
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
                    self._name(group, self.requests[request_id], blocks)

    def _adopt_cached(self, blocks: Iterable[Any]) -> None:
        found: dict[Group, list[int]] = {}
        for block in blocks:
            key = block.block_hash
            if key is not None and (group := self.groups.get(int.from_bytes(key[-4:]))):
                self.cached[block.block_id] = {key: None}
                found.setdefault(group, []).append(block.block_id)
        for group, own in found.items():
            self.tier.change(ev.Adopt, group, own, CACHE)

    def _name(self, group: Group, tracked: Tracked, blocks: Sequence[Any]) -> None:
        """Adopted blocks join the tree when a request shows what their tokens are."""
        events = []
        for block in blocks:
            keys = self.cached.get(block.block_id, {})
            if keys.get(block.block_hash, "") is None and self.tier.homes.get(block.block_id) is group:
                events += self._store(group, tracked, block, block.block_hash, block.block_hash_num_tokens)
        self.emit(*events)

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
        for number, group in self.groups.items():
            blocks = new_computed_blocks[number]
            self._adopt_cached(block for block in blocks if block.block_id not in self.tier.homes)
            self._name(group, tracked, blocks)
        if tracked.admitted or (main := self.main) is None:
            return
        tracked.admitted = True
        lookup, matched = ev.Lookup(tracked.name, [], {}), new_computed_blocks[main.number]
        names = [self.cached.get(block.block_id, {}).get(block.block_hash) for block in matched]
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
        self._sweep(numbers, "lru", tracked.name if tracked else None)
        self.fresh.update(numbers)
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

    # The prefix cache

    def _cached_full(
        self,
        _: None,
        __: None,
        request: Any,
        blocks: list[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        *___: Any,
        **____: Any,
    ) -> None:
        if group := self.groups.get(kv_cache_group_id):
            new = enumerate(blocks[num_cached_blocks:num_full_blocks], num_cached_blocks + 1)
            self._cache(group, request, [(block, block.block_hash, n * block_size) for n, block in new])

    def _cached_partial(
        self,
        _: None,
        key: bytes | None,
        request: Any,
        block: Any,
        num_tokens: int,
        kv_cache_group_id: int,
        **__: Any,
    ) -> None:
        if group := self.groups.get(kv_cache_group_id):
            self._cache(group, request, [(block, key, num_tokens)])

    def _cache(self, group: Group, request: Any, entries: list[tuple[Any, bytes | None, int]]) -> None:
        tracked, held, events = self.requests[request.request_id], [], []
        for block, key, stop in entries:
            keys = self.cached.get(block.block_id)
            if key is None or (keys and key in keys):
                continue
            if keys is None:
                held.append(block.block_id)
            else:  # it was cached while partly filled
                events += self._dropped(block.block_id, "replaced", None)
            events += self._store(group, tracked, block, key, stop)
        self.tier.change(ev.Hold, group, held, CACHE)
        if events:
            self.emit(*events)

    def _store(self, group: Group, tracked: Tracked, block: Any, key: bytes, stop: int) -> list[ev.Event]:
        name = self.cached.setdefault(block.block_id, {})[key] = node(key[:-4], group)
        return self.tier.store(group, block.block_id, name, tracked.request, tracked.name, stop)

    def _dropped(self, block: int, reason: str, by: str | None) -> list[ev.Event]:
        """Evict the nodes by which a lookup can no longer find a block."""
        keys, events = self.cached[block], []
        for key in list(keys):
            if not self.pool.cached_block_hash_to_block.contain(key, block) and (name := keys.pop(key)):
                events += self.tier.evict(self.groups[int.from_bytes(key[-4:])], block, name, reason, by)
        return events

    def _sweep(self, blocks: Iterable[int], reason: str, by: str | None = None) -> None:
        if cached := [block for block in blocks if block in self.cached]:
            self.emit(*(event for block in cached for event in self._dropped(block, reason, by)))
            gone = [block for block in cached if not self.cached[block]]
            for block in gone:
                del self.cached[block]
            self.tier.change_at_home(ev.Release, gone, CACHE)
