"""What a stage adds to the engine's parts: messages, and a `decide` line for each scheduling decision.

A decision is recorded after its effects on the cache, so that a divergence can be traced to those.
"""

from collections.abc import Callable
from typing import Any

from kvscope.engine.blocks import BlockPool
from kvscope.engine.manager import CacheManager
from kvscope.engine.pipeline.agreement import AgreedStorage, AgreedTiers
from kvscope.engine.pipeline.peers import Peers
from kvscope.engine.pipeline.section import Section
from kvscope.engine.request import Chunk, Request
from kvscope.engine.runner import Runner
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.storage.tier import Storage
from kvscope.engine.streams import COMPUTE
from kvscope.engine.tiers import Tiers
from kvscope.engine.tree import Node
from kvscope.log.events import Decide

GROUP = "stages"


class StageRunner(Runner):
    network: Section
    peers: Peers

    def launch(self, batch: list[Chunk]) -> Callable[[], list[int]]:
        network, peers = self.network, self.peers
        rows = sum(stop - start for _, start, stop in batch)
        if not network.first:
            with self.streams.backend.on(COMPUTE):
                inbox = network.inbox[:rows]
                inbox.copy_(peers.receive_hidden(inbox).view(inbox.shape))
        own = super().launch(batch)

        def result() -> list[int]:
            tokens = own()
            if not network.last:
                with self.streams.backend.on(COMPUTE):
                    peers.send_hidden(network.outbox[:rows])
            tokens = peers.broadcast(peers.size - 1, "tokens", tokens)
            peers.finish_sends()
            return tokens

        return result


def decision(what: str, value: object) -> Decide:
    """A stage decides on counts, names and node numbers, and never on tokens."""
    return Decide(GROUP, what, value, public=True)


class StageTiers(Tiers):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.evicted: dict[str, list[int]] = {}
        """The victims since the last batch, by pool. Trees that are alike number their nodes alike."""

    def evict(self, nodes: list[Node], pool: BlockPool, request: Request) -> None:
        if nodes:
            self.evicted.setdefault(pool.name, []).extend(node.id for node in nodes)
        super().evict(nodes, pool, request)


class StageManager(CacheManager):
    def admit(self, request: Request) -> bool:
        admitted = super().admit(request)
        if admitted:
            self.recorder.emit(decision("hit", {"request": request.name, "tokens": request.computed}))
        return admitted


class StageScheduler(Scheduler):
    def schedule(self) -> list[Chunk]:
        batch, tiers = super().schedule(), self.manager.tiers
        assert isinstance(tiers, StageTiers)
        evicted, tiers.evicted = tiers.evicted, {}
        chunks = [[request.name, start, stop] for request, start, stop in batch]
        self.recorder.emit(decision("evictions", evicted), decision("batch", chunks))
        return batch


class StageStorage(Storage):
    _writes = 0
    _length: int | None = None

    def finished_writes(self, ready: int) -> int:
        self._writes = super().finished_writes(ready)
        return self._writes

    def prefetched_length(self, request: Request, ready: int | None) -> int | None:
        self._length = super().prefetched_length(request, ready)
        return self._length

    def poll(self) -> None:
        super().poll()
        self.recorder.emit(decision("writes consumed", self._writes))

    def settle(self, request: Request, *, block: bool) -> bool:
        pending = request in self.prefetcher.pending
        settled = super().settle(request, block=block)
        if pending:
            self.recorder.emit(decision("prefetched", {"request": request.name, "tokens": self._length}))
        return settled


MIXINS = (StageRunner, StageTiers, StageManager, StageScheduler, StageStorage, AgreedTiers, AgreedStorage)
"""Earlier ones wrap later ones, and all wrap a user's part unless it derives from them."""
