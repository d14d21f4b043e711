"""A radix cache and its allocator: pages, inserts, locks, evictions and resets."""

from collections import Counter
from typing import Any

from kvscope.adapters.engines import is_a
from kvscope.adapters.provenance import credit
from kvscope.adapters.recording import Recording
from kvscope.adapters.sglang.backlog import Backlog
from kvscope.adapters.sglang.pages import UNCLAIMED, Pages
from kvscope.adapters.sglang.requests import Request
from kvscope.adapters.sglang.tree import DEVICE, HOST, Tree
from kvscope.log import events as ev

__kvscope_plumbing__ = True

LOCK = "lock"


def allocator_of(cache: Any) -> Any:
    """The allocator behind the slot numbers in the tree."""
    outer = cache.token_to_kv_pool_allocator
    return getattr(outer, "full_attn_allocator", outer)


def refusal(cache: Any) -> str | None:
    """Why this cache cannot be followed, if it cannot."""
    if not is_a(cache, "RadixCache", "UnifiedRadixCache"):
        return f"kvscope follows RadixCache and UnifiedRadixCache, not {type(cache).__name__}"
    if getattr(cache, "linker", None) or is_a(cache, "LMCacheUnifiedRadixCache", "FlexKVRadixCache"):
        return "an external cache fills this one's pages, where kvscope cannot see it"
    outer, allocator = cache.token_to_kv_pool_allocator, allocator_of(cache)
    if (
        not is_a(allocator, "TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
        or is_a(outer, "PureSWATokenToKVPoolAllocator", "PageInterleavePoolAllocator", "ChainAllocator")
        or cache.page_size % allocator.page_size
        or cache.logical_page_size != allocator.page_size
    ):
        return (
            f"this cache's allocator is a {type(outer).__name__}. kvscope follows SGLang's token and paged "
            "allocators, without unified memory or KV sharding, on models that have a full-attention layer"
        )
    return None


class Cache:
    def __init__(self, cache: Any, recording: Recording, group: str, batched: bool) -> None:
        """`batched` is for a scheduler: new pages and locks are then logged at each `settle`."""
        self.cache, self.recording, self.group, self.batched = cache, recording, group, batched
        self.core = getattr(cache, "tree_core", None)
        self.backlog = backlog = Backlog(recording)
        self.tree = Tree(backlog, (self.core or cache).is_eagle)
        self.inserter: Request | None = None
        self.loaded: set[int] = set()
        """Device pages that came from the host, and that no request has hit since."""
        self._new_locks: Counter[Any] = Counter()
        self._locks: dict[Any, list[list[int]]] = {}  # by node, the pages of each lock
        self._older_locks = cache.protected_size() > 0

        self.allocator = allocator = allocator_of(cache)
        pages = allocator.size // allocator.page_size
        pool = ev.Pool(DEVICE, pages + 1, allocator.page_size, sink=[0])
        self.device = device = Pages(backlog, pool, self.tree.evict)
        self.pools = [device]  # the host's joins it
        backlog.add(self._adopt, pages, allocator.get_all_free_pages(), self._cached_slots())

        hook = recording.hook
        for method in "alloc", "alloc_extend", "alloc_decode":
            hook(allocator, method, after=self._allocated)
        # Both hooks see a page when it can be given out again, which for a group of frees is at its end.
        if is_a(allocator, "PagedTokenToKVPoolAllocator"):
            hook(allocator, "_release_page_ids", before=self._freeing)
        else:
            hook(allocator, "free", before=self._freeing_tokens)
        hook(allocator, "clear", before=lambda: backlog.add(device.cleared))
        hook(cache, "insert", after=self._inserted)
        hook(cache, "inc_lock_ref", after=self._locked)
        hook(cache, "dec_lock_ref", before=self._unlocking)
        hook(cache, "reset", before=self._resetting)

    def slots(self, node: Any) -> Any:
        """A tensor of the slots from the root to `node`, or an empty list if it is not on the device."""
        if node is None or (self.core and self.core.is_full_device_evicted(node)):
            return []
        return self.cache.path_device_indices(node)

    def namespace(self, node: Any) -> dict[str, Any]:
        """The identity fields under which the tree has a node. Only adopted pages need them."""
        if not self.device.unknown or node is None:
            return {}
        if self.core:
            extra_key, salt = self.core.prefetch_anchor_info(node)
        else:
            extra_key, salt = node.key.extra_key, node.key.cache_salt
        if salt and salt.startswith("sglang-mm-"):  # SGLang has mixed media into it
            return {"extra_key": extra_key}
        return {"extra_key": extra_key, "cache_salt": salt}

    def settle(self) -> None:
        """Log the locks that still stand, and the pages that nobody was seen to take."""
        self.backlog.add(self.device.settle)
        for node in self._new_locks.elements():
            pages: list[int] = []
            self._locks.setdefault(node, []).append(pages)
            self.backlog.add(self._hold, pages, self.slots(node))
        self._new_locks.clear()

    def end(self) -> None:
        self.backlog.add(self._end, self._cached_slots())

    @property
    def locked(self) -> bool:
        return any(pages for locks in self._locks.values() for pages in locks)

    # Jobs

    def decide(self, what: str, value: Any) -> None:
        evicted, self.device.evicted = self.device.evicted, 0
        if evicted:
            self.backlog.emit(ev.Decide(self.group, "evictions", evicted, public=True))
        self.backlog.emit(ev.Decide(self.group, what, value, public=True))

    def credit(self, request: Request, slots: list[int]) -> None:
        """The adopted pages among a request's leading slots are taken to hold those positions."""
        unknown, found = self.device.unknown, {}
        for entry, page in enumerate(self.device.of(slots) if unknown else ()):
            if page in unknown:
                unknown.remove(page)
                found[entry] = page
        self.backlog.emit(*credit(DEVICE, self.device.size, request.name, found, len(slots)))

    def lookup(self, request: Request, slots: list[int], namespace: dict[str, Any]) -> None:
        pages = self.device.of(slots)
        cached_as = {
            name: value for name, value in (request.identity | namespace).items() if value is not None
        }
        if cached_as != request.identity and self.device.unknown.intersection(pages):
            writer = Request(
                self.recording.name(ev.BEFORE_RECORDING), request.tokens, cached_as, request.spans
            )
            self.backlog.emit(writer.line())
            self.credit(writer, slots)
            self.backlog.emit(ev.Finish(writer.name))
        from_host = len(self.loaded.intersection(pages)) * self.device.size
        self.loaded.difference_update(pages)
        hits = {pool: n for pool, n in ((DEVICE, len(slots) - from_host), (HOST, from_host)) if n}
        self.backlog.emit(ev.Lookup(request.name, self.tree.path(request, self.device, pages), hits))

    def _adopt(self, pages: int, free: list[int], cached_slots: list[int]) -> None:
        used = set(range(1, pages + 1)).difference(free)
        cached = used.intersection(self.device.of(cached_slots))
        self.device.adopt(cached, ev.CACHE)
        self.device.unknown.update(cached)
        self.device.adopt(used - cached, UNCLAIMED)

    def _free(self, pages: list[int]) -> None:
        self.loaded.difference_update(pages)
        self.device.freed(pages)

    def _hold(self, pages: list[int], slots: list[int]) -> None:
        pages += self.device.of(slots)
        self.device.emit(ev.Hold, pages, LOCK)

    def _store(self, request: Request | None, slots: list[int]) -> None:
        pages = self.device.of(slots)
        self.device.claim(pages, ev.CACHE)
        kept = self.device.give(pages, ev.CACHE, request.name if request and request.table else None)
        if request:
            request.shared.update(kept)
            self.tree.path(request, self.device, pages)

    def _reset(self) -> None:
        # The allocator still counts these pages, until it is cleared too.
        cached = [page for page, owner in self.device.owners.items() if owner == ev.CACHE]
        self.backlog.emit(ev.Note("reset", None, public=True))
        self.tree.evict(DEVICE, cached)
        self.device.give(cached, UNCLAIMED)

    def _end(self, cached_slots: list[int]) -> None:
        # An eviction is seen by its free, so one that freed nothing shows only now.
        self.tree.evict(DEVICE, list(self.tree.nodes[DEVICE].keys() - set(self.device.of(cached_slots))))
        self.backlog.emit(ev.End())

    # Hooks

    def _cached_slots(self) -> Any:
        cache = self.cache
        return cache.all_values_flatten() if cache.evictable_size() + cache.protected_size() else []

    def _allocated(self, _: None, slots: Any, *args: Any, **kwargs: Any) -> None:
        if slots is not None:
            self.backlog.add(self.device.allocated, slots)
            if not self.batched:
                self.settle()

    def _freeing(self, *tensors: Any) -> None:
        for pages in tensors:
            self.backlog.add(self._free, pages)

    def _freeing_tokens(self, free_index: Any) -> None:
        if self.allocator.free_group is None:
            self._freeing(free_index)

    def _inserted(self, _: None, result: Any, params: Any) -> None:
        self.backlog.add(self._store, self.inserter, self.slots(result.last_device_node))

    def _locked(self, _: None, _result: Any, *args: Any, **kwargs: Any) -> None:
        # Admission locks and unlocks every candidate at every step. Only locks that last are worth a line.
        self._new_locks[_node(*args, **kwargs)] += 1
        if not self.batched:
            self.settle()

    def _unlocking(self, *args: Any, **kwargs: Any) -> None:
        node = _node(*args, **kwargs)
        if self._new_locks[node]:
            self._new_locks -= Counter([node])
        elif locks := self._locks.get(node):
            self.backlog.add(self.device.emit, ev.Release, locks.pop(), LOCK)
            if not locks:
                del self._locks[node]
        elif not self._older_locks:
            self.backlog.add(
                lambda slots: self.device.emit(ev.Release, self.device.of(slots), LOCK), self.slots(node)
            )

    def _resetting(self) -> None:
        for locks in self._locks.values():
            for pages in locks:
                self.backlog.add(self.device.emit, ev.Release, pages, LOCK)
        self._locks.clear()
        self._new_locks.clear()
        self.backlog.add(self._reset)


def _node(node: Any = None, *_: Any, node_id: Any = None, **__: Any) -> Any:
    """The two caches name this argument differently."""
    return node_id if node is None else node
