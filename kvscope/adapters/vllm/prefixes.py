"""What the device's prefix cache holds."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.groups import Group
from kvscope.adapters.vllm.requests import Requests, Tracked
from kvscope.adapters.vllm.tier import Tier, node
from kvscope.log import events as ev
from kvscope.log.events import CACHE

__kvscope_plumbing__ = True


class PrefixCache:
    def __init__(
        self, pool: Any, recording: Recording, groups: dict[int, Group], requests: Requests, tier: Tier
    ) -> None:
        self.pool, self.groups, self.requests, self.tier = pool, groups, requests, tier
        self.emit, hook = tier.emit, recording.hook
        self.keys: dict[int, dict[bytes, str | None]] = {}
        """By block: vLLM's keys, which are a hash and four bytes of group, and their nodes once known."""
        hook(pool, "cache_full_blocks", after=self._cached_full)
        hook(pool, "cache_partial_block", after=self._cached_partial)
        hook(pool, "evict_blocks", after=lambda _, __, block_ids: self.sweep(block_ids, "invalid"))
        hook(pool, "reset_prefix_cache", after=lambda *_: self.sweep(list(self.keys), "cleared"))

    def adopt(self, blocks: Iterable[Any]) -> None:
        found: dict[Group, list[int]] = {}
        for block in blocks:
            key = block.block_hash
            if key is not None and (group := self.groups.get(int.from_bytes(key[-4:]))):
                self.keys[block.block_id] = {key: None}
                found.setdefault(group, []).append(block.block_id)
        for group, own in found.items():
            self.tier.change(ev.Adopt, group, own, CACHE)

    def name(self, group: Group, tracked: Tracked, blocks: Sequence[Any]) -> None:
        """Adopted blocks join the tree when a request shows what their tokens are."""
        events = []
        for block in blocks:
            keys = self.keys.get(block.block_id, {})
            if keys.get(block.block_hash, "") is None and self.tier.homes.get(block.block_id) is group:
                events += self._store(group, tracked, block, block.block_hash, block.block_hash_num_tokens)
        if events:
            self.emit(*events)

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
            keys = self.keys.get(block.block_id)
            if key is None or (keys and key in keys):
                continue
            if keys is None:
                held.append(block.block_id)
            else:  # it was cached while partly filled
                events += self._dropped(block.block_id, "replaced", None)
            events += self._store(group, tracked, block, key, stop)
        self.tier.change(ev.Hold, group, held, CACHE, *events)

    def _store(self, group: Group, tracked: Tracked, block: Any, key: bytes, stop: int) -> list[ev.Event]:
        name = self.keys.setdefault(block.block_id, {})[key] = node(key[:-4], group)
        return self.tier.store(group, block.block_id, name, tracked.request, tracked.name, stop)

    def _dropped(self, block: int, reason: str, by: str | None) -> list[ev.Event]:
        """Evict the nodes by which a lookup can no longer find a block."""
        keys, events = self.keys[block], []
        for key in list(keys):
            if not self.pool.cached_block_hash_to_block.contain(key, block) and (name := keys.pop(key)):
                events += self.tier.evict(self.groups[int.from_bytes(key[-4:])], block, name, reason, by)
        return events

    def sweep(self, blocks: Iterable[int], reason: str, by: str | None = None) -> None:
        if cached := [block for block in blocks if block in self.keys]:
            self.emit(*(event for block in cached for event in self._dropped(block, reason, by)))
            gone = [block for block in cached if not self.keys[block]]
            for block in gone:
                del self.keys[block]
            self.tier.change_at_home(ev.Release, gone, CACHE)
