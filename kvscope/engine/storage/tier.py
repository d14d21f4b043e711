"""The storage tier: host blocks are written through to it, and prefetched from it when a request arrives.

The store works in the background. The pools and the tree change only on the engine's thread, and only by
what `finished_writes` and `prefetched_length` say, so ranks that agree on those two stay alike.
"""

from collections.abc import Iterable

from kvscope.engine.blocks import HOST
from kvscope.engine.manager import CacheManager
from kvscope.engine.request import Request
from kvscope.engine.storage.access import Access
from kvscope.engine.storage.prefetcher import Prefetcher
from kvscope.engine.storage.writer import Writer
from kvscope.engine.tree import Node


class Storage:
    def __init__(self, access: Access, manager: CacheManager) -> None:
        self.access = access
        self.manager = manager
        self.recorder = manager.recorder
        self.writer = Writer(access)
        self.prefetcher = Prefetcher(access, manager)
        self.outgoing: dict[Request, set[Node]] = {}
        """Requests to hand off, each with the nodes that it has written already."""
        self.script: dict[tuple[int | None, str | None], int] | None = None
        """To repeat a run: the writes consumed by (step, None), and the length taken by (step, request)."""

    def finished_writes(self, ready: int) -> int:
        """How many writes this step consumes, oldest first, given that `ready` have finished here.

        It is asked once a step, before scheduling. The step waits for any that it names beyond `ready`.
        """
        return ready

    def prefetched_length(self, request: Request, ready: int | None) -> int | None:
        """How many leading tokens the next request takes, given that `ready` are cached or fetched here.

        `ready` is None while the policy says to wait, which is never if no other request is running.
        Returning None leaves the request in the queue, and this is asked again at a later step.
        """
        return ready

    def arrive(self, requests: Iterable[Request]) -> None:
        self.prefetcher.pending.update(dict.fromkeys(requests))
        self.prefetcher.start_waiting()

    def poll(self) -> None:
        self.access.link.clock.tick()
        ready = self.writer.poll()
        if self.script is not None:
            ready = self.script.get((self.recorder.current_step, None), 0)
        self.writer.consume(self.finished_writes(ready), "writes")
        self.prefetcher.start_waiting()

    def settle(self, request: Request, *, block: bool) -> bool:
        """End a request's prefetch, if the policy allows. With `block`, wait until it does."""
        if request not in self.prefetcher.pending:
            return True
        target = None if self.script is None else self.script.get((self.recorder.current_step, request.name))
        if self.script is not None and target is None and not block:
            return False
        progress = self.prefetcher.progress(request, block=block, target=target)
        length = self.prefetched_length(request, progress.length if progress.end else None)
        if length is not None:
            self.prefetcher.land(request, progress, length)
        return length is not None

    def write_through(self, nodes: list[Node], request: Request) -> None:
        """These nodes have just been given host copies. Only a hand-off could find a partial one."""
        for node in nodes:
            if len(node.tokens) == self.manager.block_size:
                self.writer.add(node, len(node.tokens), request)
                self.outgoing.get(request, set()).add(node)

    def hand_off(self, request: Request) -> None:
        """Write all of a request's prompt, down to its last, partial block."""
        tiers = self.access.tiers
        match = tiers.tree.match(self.manager.key(request), request.prompt)
        counts = dict.fromkeys(match.nodes, self.manager.block_size)
        if match.partial:
            counts[match.partial] = match.partial_tokens
        if len(counts) > len(tiers.host.free) + len(tiers.host.idle):
            self.writer.consume(len(self.writer), "make room")
        tiers.offload(list(counts), "write-through", request)
        written = self.outgoing[request]
        for node, tokens in counts.items():
            if HOST in node.blocks and (node not in written or tokens < len(node.tokens)):
                self.writer.add(node, tokens, request)

    def forget(self, request: Request) -> None:
        self.prefetcher.forget(request)
        self.outgoing.pop(request, None)

    def flush(self) -> None:
        """Wait for every write."""
        self.writer.consume(len(self.writer), "flush")

    def close(self, *, flush: bool) -> None:
        try:
            if flush:
                self.flush()
            self.writer.discard()
        finally:
            self.access.link.close()
