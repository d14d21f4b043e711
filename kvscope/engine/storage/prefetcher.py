"""Fetching a waiting request's blocks from the store, and landing them in the host pool."""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import NamedTuple

from kvscope.engine.blocks import DEVICE, HOST
from kvscope.engine.manager import CacheManager
from kvscope.engine.request import Request
from kvscope.engine.storage.access import Access
from kvscope.engine.storage.entries import Entry, read_entry
from kvscope.engine.storage.link import UNREACHABLE, Job
from kvscope.engine.tree import Node, Tokens
from kvscope.log.events import CACHE

HOST_FULL = "host pool full"


class Get(NamedTuple):
    tokens: Tokens
    stop: int  # the length of the prefix that it completes
    job: Job


@dataclass(frozen=True)
class Prefetch:
    start: int  # what comes before this position was cached when it began
    gets: list[Get]
    deadline: float
    end: str  # why no more follow, if every get succeeds


class Progress(NamedTuple):
    nodes: list[Node]  # the whole blocks that are cached
    cached: int
    fetched: list[tuple[Get, Entry]]  # those that follow them
    end: str | None  # why no more will come, or None if the policy says to wait

    @property
    def length(self) -> int:
        return self.fetched[-1][0].stop if self.fetched else self.cached


class Prefetcher:
    def __init__(self, access: Access, manager: CacheManager) -> None:
        self.access = access
        self.manager = manager
        self.settings = manager.settings
        self.pending: dict[Request, Prefetch | None] = {}  # None until there is room to start it
        self.landed: dict[Request, dict[Node, str]] = {}  # the storage pool that each node came from

    def start_waiting(self) -> None:
        """Start prefetches in order of arrival, while what they bring would fit the host pool."""
        room = self.settings.host_blocks
        for request, prefetch in self.pending.items():
            if room <= 0:
                break
            room -= len((prefetch or self.start(request)).gets)

    def start(self, request: Request) -> Prefetch:
        self._cancel(request)
        access, size, nodes = self.access, self.settings.block_size, self._cached(request)
        # A request that was handed off has its first token, and the store has all of its prompt.
        end = len(request.prompt) if request.tokens else (len(request.prompt) - 1) // size * size
        start = len(nodes) * size
        key = access.keys.of(nodes[-1], size) if nodes else access.keys.root(self.manager.key(request))
        gets: list[Get] = []
        firsts = range(start, end, size)
        for first in firsts[: self.settings.host_blocks]:
            tokens = tuple(request.prompt[first : first + size])
            key = access.keys.child(key, tokens)
            previous = gets[-1].job if gets else None
            call = partial(read_entry, key=key, size=access.connector.size(len(tokens)))
            gets.append(Get(tokens, first + len(tokens), access.link.submit(call, previous, needs=previous)))
        patience = {"wait": inf, "best-effort": -inf, "timeout": self.settings.prefetch_timeout}
        deadline = access.link.clock.now() + patience[self.settings.prefetch]
        prefetch = Prefetch(start, gets, deadline, "complete" if len(gets) == len(firsts) else HOST_FULL)
        self.pending[request] = prefetch
        return prefetch

    def progress(self, request: Request, *, block: bool, target: int | None = None) -> Progress:
        """What a request could take now. With a `target` length, wait for just that, whatever the policy."""
        link, nodes, prefetch = self.access.link, self._cached(request), self.pending[request]
        cached = len(nodes) * self.settings.block_size
        if prefetch is None or prefetch.start > cached:  # what it built on has been evicted
            prefetch = self.start(request)
        fetched: list[tuple[Get, Entry]] = []
        end: str | None = prefetch.end
        for get in prefetch.gets:
            if get.stop <= cached:
                continue
            if target is not None:
                if get.stop > target:
                    end = "as recorded"
                    break
                link.wait(get.job)
            elif not (link.wait(get.job, prefetch.deadline) if block else link.done(get.job)):
                end = self.settings.prefetch if link.clock.now() >= prefetch.deadline else None
                break
            if get.job.entry is None:
                end = get.job.failure or UNREACHABLE
                break
            fetched.append((get, get.job.entry))
        return Progress(nodes, cached, fetched, end)

    def land(self, request: Request, progress: Progress, length: int) -> None:
        """End a prefetch: its entries up to `length` become cached host blocks, as far as there is room."""
        self.forget(request)
        access, tiers, host = self.access, self.access.tiers, self.access.tiers.host
        wanted = [(get, entry) for get, entry in progress.fetched if get.stop <= length]
        # Making room must not evict what the new blocks hang from.
        stem = [node.blocks[HOST] for node in progress.nodes if DEVICE not in node.blocks] if wanted else []
        host.hold(stem, request.name)
        tiers.evict(tiers.victims(host, max(0, len(wanted) - len(host.free))), host, request)
        end = HOST_FULL if len(wanted) > len(host.free) else progress.end
        wanted = wanted[: len(host.free)]
        taken = wanted[-1][0].stop if wanted else progress.cached
        access.journal.note("prefetch", request=request.name, cached=progress.cached, length=taken, end=end)

        parent, landed = (progress.nodes[-1] if progress.nodes else None), {}
        for get, entry in wanted:
            parent = node = tiers.tree.insert(self.manager.key(request), parent, get.tokens)
            if not node.blocks:  # a cached block may begin with a partial one's tokens
                (block,) = host.alloc(1, CACHE)
                access.wait(access.hazards(block, writing=True))
                layout = access.connector.scatter_layout()
                landed[node] = access.journal.get(entry.put, block, len(get.tokens), request.name, layout)
                access.connector.unpack(block, entry.values)
                tiers.attach([node], HOST, [block], request)
        self.landed[request] = landed
        host.touch(node.blocks[HOST] for node in reversed(landed))
        host.release(reversed(stem), request.name)

    def forget(self, request: Request) -> None:
        self._cancel(request)
        self.pending.pop(request, None)
        self.landed.pop(request, None)

    def _cancel(self, request: Request) -> None:
        if prefetch := self.pending.get(request):
            for get in prefetch.gets:
                get.job.call = None

    def _cached(self, request: Request) -> list[Node]:
        return self.manager.lookup(request).nodes
