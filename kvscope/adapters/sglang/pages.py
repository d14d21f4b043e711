"""Whose each allocated page is. SGLang counts no references, so a page has one owner until it is freed."""

from collections.abc import Callable, Iterable
from itertools import groupby

from kvscope.adapters.sglang.backlog import Backlog
from kvscope.log import events as ev

UNCLAIMED = "unclaimed"
"""Owns what the allocator gave out, until a request or the cache is seen to use it."""


class Pages:
    """One pool. Its methods are for the backlog's jobs."""

    def __init__(self, backlog: Backlog, pool: ev.Pool, evict: Callable[[str, list[int]], None]) -> None:
        self.backlog = backlog
        self.name, self.size = pool.pool, pool.block_size
        self.owners: dict[int, str] = {}
        self.unknown: set[int] = set()  # cached before the recording, and not yet credited to a request
        self.outdated: set[int] = set()  # with KV from before the weights last changed
        self.evicted = 0
        self._evict = evict
        self._fresh: dict[int, str | None] = {}  # allocated at this line, and awaiting a holder
        backlog.add(backlog.emit, pool)

    def of(self, slots: list[int]) -> list[int]:
        return [slot // self.size for slot in slots[:: self.size]]

    def emit(self, op: type[ev.Ownership], pages: list[int], holder: str) -> None:
        if pages:
            self.backlog.emit(op(self.name, pages, holder))

    def adopt(self, pages: Iterable[int], holder: str) -> None:
        pages = sorted(pages)
        self.owners.update(dict.fromkeys(pages, holder))
        self.emit(ev.Adopt, pages, holder)

    def allocated(self, slots: list[int]) -> None:
        """A request that grows inside its last page gets slots, but no new page."""
        size, at = self.size, self.backlog.at
        for page in [slot // size for slot in slots if not slot % size]:
            if page in self._fresh:
                self.claim([page], UNCLAIMED)  # given out twice, which the log must show
            self._fresh[page] = at

    def claim(self, pages: Iterable[int], holder: str, op: type[ev.Ownership] = ev.Alloc) -> None:
        """Those of the pages that were just allocated were allocated for `holder`."""
        fresh = [(page, self._fresh.pop(page)) for page in pages if page in self._fresh]
        for at, group in groupby(fresh, key=lambda pair: pair[1]):
            taken = [page for page, _ in group]
            self.owners.update(dict.fromkeys(taken, holder))
            self.backlog.emit(op(self.name, taken, holder, at=at))

    def settle(self, holder: str = UNCLAIMED, op: type[ev.Ownership] = ev.Alloc) -> None:
        self.claim(list(self._fresh), holder, op)

    def give(self, pages: Iterable[int], holder: str, keeper: str | None = None) -> list[int]:
        """Change the owner of allocated pages. Returns those of `keeper`, which still holds them."""
        moved = [page for page in dict.fromkeys(pages) if self.owners.get(page, holder) != holder]
        kept = [page for page in moved if self.owners[page] == keeper]
        self.emit(ev.Hold, moved, holder)
        self._release([page for page in moved if self.owners[page] != keeper])
        self.owners.update(dict.fromkeys(moved, holder))
        return kept

    def freed(self, pages: list[int]) -> None:
        self.claim(pages, UNCLAIMED)
        cached = [page for page in pages if self.owners.get(page) == ev.CACHE]
        self.unknown.difference_update(pages)
        self.outdated.difference_update(pages)
        self.evicted += len(cached)
        self._evict(self.name, cached)
        self._release(pages)

    def outdate(self) -> None:
        self.outdated = {*self.owners, *self._fresh}

    def cleared(self) -> None:
        self.settle()
        self.freed(list(self.owners))

    def _release(self, pages: list[int]) -> None:
        # A page with no owner is free already, and the check will say so.
        for owner, group in groupby(pages, key=lambda page: self.owners.pop(page, UNCLAIMED)):
            self.emit(ev.Release, list(group), owner)
