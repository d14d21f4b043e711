"""Copies between blocks, on streams of their own so that they overlap compute."""

from kvscope.engine.blocks import DEVICE, HOST, Move
from kvscope.engine.cache import Cache
from kvscope.engine.fences import Fences
from kvscope.engine.request import Request
from kvscope.engine.streams import OFFLOAD, ONBOARD


class Transfers:
    def __init__(self, cache: Cache, fences: Fences) -> None:
        self.cache = cache
        self.fences = fences

    def offload(self, moves: list[Move], reason: str, request: Request) -> None:
        if moves:
            reads, writes = [(DEVICE, move.src) for move in moves], [(HOST, move.dst) for move in moves]
            self.fences.wait(OFFLOAD, reads, writes)
            self.cache.copy(OFFLOAD, DEVICE, HOST, moves, reason, request.name)
            self.fences.record(OFFLOAD, reads, writes)

    def onboard(self, moves: list[Move], request: Request) -> None:
        if moves:
            reads, writes = [(HOST, move.src) for move in moves], [(DEVICE, move.dst) for move in moves]
            self.fences.wait(ONBOARD, reads, writes)
            self.cache.copy(ONBOARD, HOST, DEVICE, moves, "onboard", request.name)
            self.fences.record(ONBOARD, reads, writes)

    def copy_on_write(self, pool: str, move: Move, request: Request) -> None:
        """Copy the matched part of a cached block into one that the request may write to."""
        reads, writes = [(pool, move.src)], [(DEVICE, move.dst)]
        self.fences.wait(ONBOARD, reads, writes)
        self.cache.copy(ONBOARD, pool, DEVICE, [move], "copy-on-write", request.name)
        self.fences.record(ONBOARD, reads, writes)
