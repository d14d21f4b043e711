"""The window layers' copies of the reuse tree's nodes, on the device and on the host.

They come and go apart from a node's main copies. Losing them leaves the node in the tree, and a node that
leaves the tree takes them along.
"""

from kvscope.engine.blocks import WINDOW, WINDOW_HOST, BlockPool
from kvscope.engine.request import Request
from kvscope.engine.streams import OFFLOAD, ONBOARD
from kvscope.engine.tiers import Tiers
from kvscope.engine.transfers import Move, Transfers
from kvscope.engine.tree import Node


class WindowTransfers(Transfers):
    def offload(self, moves: list[Move], reason: str, request: Request) -> None:
        self._copy(OFFLOAD, WINDOW, WINDOW_HOST, moves, reason, request)

    def onboard(self, moves: list[Move], request: Request) -> None:
        self._copy(ONBOARD, WINDOW_HOST, WINDOW, moves, "onboard", request)

    def copy_on_write(self, pool: str, move: Move, request: Request) -> None:
        self._copy(ONBOARD, pool, WINDOW, [move], "copy-on-write", request)

    def _copy(
        self, stream: str, src: str, dst: str, moves: list[Move], reason: str, request: Request
    ) -> None:
        if moves:
            reads, writes = [(src, move.src) for move in moves], [(dst, move.dst) for move in moves]
            self.fences.wait(stream, reads, writes)
            self.cache.copy(stream, src, dst, moves, reason, request.name)
            self.fences.record(stream, reads, writes)


class WindowTiers(Tiers):
    """Two more pools for the tree of `main`, under its eviction policy."""

    def __init__(self, main: Tiers, device_blocks: int, host_blocks: int) -> None:
        self.main = main
        self.tree, self.nodes, self.pools, self.recorder = main.tree, main.nodes, main.pools, main.recorder
        self.device = self.pools[WINDOW] = BlockPool(WINDOW, device_blocks, self.recorder)
        self.host = self.pools[WINDOW_HOST] = BlockPool(WINDOW_HOST, host_blocks, self.recorder)
        self.transfers = WindowTransfers(main.transfers.cache, main.transfers.fences)

    def victims(self, pool: BlockPool, count: int) -> list[Node]:
        return self.main.victims(pool, count)

    def has(self, node: Node) -> bool:
        return WINDOW in node.blocks or WINDOW_HOST in node.blocks
