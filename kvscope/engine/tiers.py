"""Which pools hold each node of the reuse tree: storing, offloading and evicting.

A node's copy is a block held by "cache". A request holds every node from the root to its last, so a node
that is idle has only idle nodes below it.
"""

from itertools import islice
from typing import TYPE_CHECKING

from kvscope.engine.blocks import DEVICE, HOST, WINDOW_POOLS, BlockPool, Move
from kvscope.engine.request import Request
from kvscope.engine.settings import Settings
from kvscope.engine.tree import Node, ReuseTree
from kvscope.log import events
from kvscope.log.events import CACHE
from kvscope.trace import Recorder

if TYPE_CHECKING:  # it needs torch, which a replay does without
    from kvscope.engine.transfers import Transfers


class Tiers:
    def __init__(self, settings: Settings, transfers: "Transfers", recorder: Recorder) -> None:
        self.tree = ReuseTree(settings.block_size)
        self.device = BlockPool(DEVICE, settings.device_blocks, recorder)
        self.host = BlockPool(HOST, settings.host_blocks, recorder)
        self.pools = {DEVICE: self.device, HOST: self.host}
        self.nodes: dict[tuple[str, int], Node] = {}
        self.transfers = transfers
        self.recorder = recorder

    def victims(self, pool: BlockPool, count: int) -> list[Node]:
        """The eviction policy: up to `count` idle nodes, least recently used first."""
        return [self.nodes[pool.name, block] for block in islice(pool.idle, count)]

    def available(self) -> int:
        """How many blocks `take` could give."""
        return len(self.device.free) + len(self.device.idle)

    def take(self, count: int, request: Request) -> list[int]:
        """Allocate device blocks. If too few are free, idle ones move to the host, or are lost."""
        victims = self.victims(self.device, max(0, count - len(self.device.free)))
        self.offload(victims, "write-back", request)
        self.evict(victims, self.device, request)
        return self.device.alloc(count, request.name)

    def publish(self, nodes: list[Node], blocks: list[int], request: Request) -> None:
        """Make device blocks of `request` the copies of `nodes`, so that lookups find them."""
        self.device.hold(blocks, CACHE)
        self.attach(nodes, self.device.name, blocks, request)

    def offload(self, nodes: list[Node], reason: str, request: Request) -> None:
        """Give nodes a host copy, as far as there is room."""
        device, host = self.device.name, self.host.name
        self.host.touch(node.blocks[host] for node in nodes if host in node.blocks)
        nodes = sorted((node for node in nodes if host not in node.blocks), key=lambda node: node.depth)
        self.evict(self.victims(self.host, max(0, len(nodes) - len(self.host.free))), self.host, request)
        # That may have taken some of them out of the tree. Of the rest, those nearest the root hit most.
        nodes = [node for node in nodes if node.blocks][: len(self.host.free)]
        blocks = self.host.alloc(len(nodes), CACHE)
        self.host.touch(reversed(blocks))
        moves = [Move(n.blocks[device], block, len(n.tokens)) for n, block in zip(nodes, blocks, strict=True)]
        self.transfers.offload(moves, reason, request)
        self.attach(nodes, host, blocks, request)

    def evict(self, nodes: list[Node], pool: BlockPool, request: Request) -> None:
        """Drop the nodes' copies in `pool`. A node with none left goes, and so does all below it."""
        freed: dict[str, list[int]] = {name: [] for name in self.pools}
        # A copy of the window layers alone cannot keep a node in the tree.
        doomed = {pool.name, *WINDOW_POOLS}
        for victim in nodes:
            if pool.name not in victim.blocks:
                continue
            if doomed.issuperset(victim.blocks):
                copies = [(node, name) for node in victim.subtree() for name in node.blocks]
            else:
                copies = [(victim, pool.name)]
            for node, name in copies:
                reason = "lru" if node is victim else "orphan"
                self.recorder.emit(events.Evict(node.id, name, reason, request.name))
                block = node.blocks.pop(name)
                del self.nodes[name, block]
                freed[name].append(block)
                if not node.blocks:
                    self.tree.remove(node)
        for name, blocks in freed.items():
            self.pools[name].release(blocks, CACHE)

    def attach(self, nodes: list[Node], pool: str, blocks: list[int], request: Request) -> None:
        """Note that these blocks of `pool`, which the cache holds already, are the copies of `nodes`."""
        for node, block in zip(nodes, blocks, strict=True):
            event = events.Store(node.id, pool, block)
            if not node.blocks:
                event.parent = node.parent.id if node.parent and node.depth > 1 else None
                event.tokens, event.request = list(node.tokens), request.name
            self.recorder.emit(event)
            node.blocks[pool] = block
            self.nodes[pool, block] = node
