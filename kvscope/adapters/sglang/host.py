"""HiCache's host tier: its pages, the copies to and from it, and how many of them each rank takes as done."""

from typing import Any

from kvscope.adapters.sglang.cache import Cache
from kvscope.adapters.sglang.pages import Pages
from kvscope.adapters.sglang.tree import HOST
from kvscope.log import events as ev

__kvscope_plumbing__ = True


class Host:
    def __init__(self, cache: Cache) -> None:
        self.cache, self.backlog = cache, cache.backlog
        self.controller = controller = cache.cache.cache_controller
        pool, size = controller.mem_pool_host.anchor_entry.host_pool, cache.device.size
        line = ev.Pool(HOST, pool.logical_size // size, size, tier="host")
        self.pages = pages = Pages(self.backlog, line, cache.tree.evict)
        cache.pools.append(pages)
        add, hook = self.backlog.add, cache.recording.hook
        add(pages.adopt, pool.slot_used[::size].nonzero().flatten(), ev.CACHE)

        hook(pool, "alloc", after=lambda _, slots, *a, **k: slots is None or add(pages.allocated, slots))
        hook(pool, "free", before=lambda indices: add(self._free, indices))
        hook(pool, "clear", before=lambda: add(pages.cleared))
        hook(controller, "write", after=self._wrote)
        hook(controller, "load", after=self._loaded)
        self._note_storage()
        hook(cache.cache, "attach_storage_backend", after=self._note_storage)
        self._count("writing_check", "ack_write_queue", "writes consumed")
        self._count("loading_check", "ack_load_queue", "loads consumed")

    def _note_storage(self, *args: Any, **kwargs: Any) -> None:
        if self.cache.cache.enable_storage:
            self.cache.recording.incomplete(
                "The storage backend of HiCache was not followed. The pages that it loads are adopted."
            )

    def _count(self, method: str, queue: str, what: str) -> None:
        def waiting(*args: Any, **kwargs: Any) -> int:
            return len(getattr(self.controller, queue))

        def checked(before: int, *args: Any, **kwargs: Any) -> None:
            if (consumed := before - waiting()) > 0:  # an idle scheduler checks all the time
                self.backlog.add(self.cache.decide, what, consumed)

        self.cache.recording.hook(self.cache.cache, method, before=waiting, after=checked)

    def _wrote(self, _: None, host_indices: Any, device_indices: Any, *args: Any, **kwargs: Any) -> None:
        if host_indices is not None:
            reason = "write-back" if self.controller.write_policy == "write_back" else "write-through"
            self.backlog.add(self._copy, self.cache.device, device_indices, self.pages, host_indices, reason)

    def _loaded(self, _: None, loaded: Any, host_indices: Any, *args: Any, **kwargs: Any) -> None:
        if loaded is not None:
            self.backlog.add(self._copy, self.pages, host_indices, self.cache.device, loaded, "onboard")

    # Jobs

    def _copy(self, src: Pages, src_slots: list[int], dst: Pages, dst_slots: list[int], reason: str) -> None:
        if not src_slots:
            return
        sources, targets = src.of(src_slots), dst.of(dst_slots)
        dst.claim(targets, ev.CACHE)
        dst.give(targets, ev.CACHE)
        self._adopt_prefetched()
        self.backlog.emit(ev.Copy(src.name, src_slots, dst.name, dst_slots, reason=reason, inferred=True))
        self.cache.tree.copied(src.name, sources, dst.name, targets)
        dst.outdated.update(new for old, new in zip(sources, targets, strict=False) if old in src.outdated)
        if src is self.pages:
            self.cache.loaded.update(targets)

    def _free(self, slots: list[int]) -> None:
        self.pages.freed(list(dict.fromkeys(slot // self.pages.size for slot in slots)))

    def _adopt_prefetched(self) -> None:
        """Host pages that no copy from the device took are filled from storage, out of our sight."""
        self.pages.settle(ev.CACHE, ev.Adopt)
