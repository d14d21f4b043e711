"""Where the core parts call on the storage tier. An engine without storage has none of these."""

from kvscope.engine.blocks import HOST
from kvscope.engine.manager import CacheManager
from kvscope.engine.request import Chunk, Request
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.storage.tier import Storage
from kvscope.engine.tiers import Tiers
from kvscope.engine.tree import Match, Node


class StorageTiers(Tiers):
    storage: Storage

    def offload(self, nodes: list[Node], reason: str, request: Request) -> None:
        new = sorted((node for node in nodes if HOST not in node.blocks), key=lambda node: node.depth)
        super().offload(nodes, reason, request)
        self.storage.write_through([node for node in new if HOST in node.blocks], request)


class StorageManager(CacheManager):
    storage: Storage

    def release(self, request: Request) -> None:
        if request in self.storage.outgoing and request.tokens:
            self.store(request, final=True)
            self.storage.hand_off(request)
        super().release(request)

    def _hit_pool(self, request: Request, node: Node) -> str:
        """What the request's own prefetch put on the host counts as a hit in storage."""
        return self.storage.prefetcher.landed.get(request, {}).get(node) or super()._hit_pool(request, node)

    def _record_lookup(self, request: Request, match: Match) -> None:
        super()._record_lookup(request, match)
        self.storage.prefetcher.landed.pop(request, None)


class StorageScheduler(Scheduler):
    storage: Storage

    def schedule(self) -> list[Chunk]:
        self.storage.poll()
        return super().schedule()

    def finish(self, request: Request, reason: str) -> None:
        super().finish(request, reason)
        self.storage.forget(request)

    def _admit(self) -> bool:
        # With nothing else to run, the engine waits for the store, and so no step is empty.
        if (
            self.waiting
            and self._free_rows
            and not self.storage.settle(self.waiting[0], block=not self.running)
        ):
            return False
        return super()._admit()
