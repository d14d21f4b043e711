"""Where the core parts call on the storage tier. An engine without storage has none of these."""

from kvscope.engine.blocks import HOST
from kvscope.engine.manager import CacheManager, source
from kvscope.engine.request import Chunk, Request
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.storage.tier import Storage
from kvscope.engine.tiers import Tiers
from kvscope.engine.tree import Match, Node
from kvscope.log import events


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

    def _record_lookup(self, request: Request, match: Match) -> None:
        """What the request's own prefetch put on the host counts as a hit in storage."""
        landed = self.storage.prefetcher.landed.pop(request, {})
        if not landed:
            return super()._record_lookup(request, match)
        event = events.Lookup(request.name, [node.id for node in match.nodes])
        found = dict.fromkeys(match.nodes, self.block_size)
        if match.partial:
            event.partial, event.partial_tokens = match.partial.id, match.partial_tokens
            found[match.partial] = match.partial_tokens
        for node, tokens in found.items():
            pool = landed.get(node) or source(node)[0]
            event.hits[pool] = event.hits.get(pool, 0) + tokens
        self.recorder.emit(event)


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
