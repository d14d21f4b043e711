"""What the cache manager is given in place of a recorder and a GPU."""

from kvscope.engine.blocks import DEVICE, HOST, Move
from kvscope.engine.request import Request
from kvscope.log import events
from kvscope.trace import Recorder

__kvscope_plumbing__ = True


class Counts:
    """Stands in for the manager's recorder. It counts evictions, and passes events on only for a trace."""

    def __init__(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        self.evictions = {DEVICE: 0, HOST: 0}

    def emit(self, event: events.Event) -> None:
        if type(event) is events.Evict:
            self.evictions[event.pool] += 1
        if self.recorder:
            self.recorder.emit(event)


class Copies:
    """Stands in for `Transfers`. There are no bytes, so a copy is over at once."""

    def __init__(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        self.arrived = {DEVICE: 0, HOST: 0}

    def offload(self, moves: list[Move], reason: str, request: Request) -> None:
        self._copy(DEVICE, HOST, moves, reason, request)

    def onboard(self, moves: list[Move], request: Request) -> None:
        self._copy(HOST, DEVICE, moves, "onboard", request)

    def _copy(self, src: str, dst: str, moves: list[Move], reason: str, request: Request) -> None:
        self.arrived[dst] += len(moves)
        if self.recorder and moves:
            sources, targets = [move.src for move in moves], [move.dst for move in moves]
            self.recorder.emit(events.Copy(src, sources, dst, targets, request=request.name, reason=reason))
