"""Piecewise graphs: a prefill is padded to a graph size, and all but its attention is replayed.

Attention depends on how a batch's tokens divide among its sequences, so it is launched afresh between the
pieces, on the real rows only.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from kvscope.engine.blocks import WINDOW
from kvscope.engine.cache import Cache, Pass
from kvscope.engine.fences import Fences
from kvscope.engine.inputs import Inputs
from kvscope.engine.models import Llama, Workspace
from kvscope.engine.request import Chunk
from kvscope.engine.runner import Runner
from kvscope.engine.settings import Settings
from kvscope.engine.streams import COMPUTE
from kvscope.kernels.launch import Thunk, ceil_div


@dataclass
class Pieces:
    work: Workspace
    kernels: list[Sequence[Thunk]]  # before each layer's attention, and after the last
    captured: bool = False


def prefill_size(tokens: int) -> int:
    """The tokens that a prefill is padded to: 8, 16, 24, 32, 48, 64, 96, and so on."""
    step = max(8, 1 << tokens.bit_length() >> 2)
    return ceil_div(tokens, step) * step


class WindowRunner(Runner):
    def __init__(self, settings: Settings, network: Llama, cache: Cache, fences: Fences) -> None:
        super().__init__(settings, network, cache, fences)
        self.pieces: dict[int, Pieces] = {}

    def launch(self, batch: list[Chunk]) -> Callable[[], list[int]]:
        result = super().launch(batch)
        for pieces in self.pieces.values():
            if not pieces.captured:
                pieces.kernels = [self.streams.backend.capture(COMPUTE, piece) for piece in pieces.kernels]
                pieces.captured = True
        return result

    def forward(self, plan: Pass, logits: torch.Tensor, max_query: int) -> None:
        if not self._piecewise(max_query):
            return super().forward(plan, logits, max_query)
        net, inputs = self.network, plan.inputs
        pieces = self._pieces(len(inputs.tokens))
        rows = self._rows(pieces.work, inputs, max_query)
        plan.thunks.append(partial(net.embed, pieces.work, inputs.tokens, inputs.positions))
        for layer in range(net.layers):
            plan.thunks += pieces.kernels[layer]
            self.attention(plan, layer, rows)
        plan.thunks += [*pieces.kernels[-1], partial(net.score, pieces.work, inputs.last, logits)]

    def translate(self, inputs: Inputs, batch: list[Chunk]) -> None:
        """Give each row its slot in the window pool."""
        size = self.settings.block_size
        slots = [slot for r, start, stop in batch for slot in r.window.slots(range(start, stop), size)]
        inputs.put(inputs.locations.of(WINDOW), slots, pad=-1)

    def _fill(self, inputs: Inputs, batch: list[Chunk]) -> None:
        super()._fill(inputs, batch)
        self.translate(inputs, batch)

    def _piecewise(self, max_query: int) -> bool:
        return self.settings.graphs and max_query > 1

    def _inputs(self, counts: list[int]) -> Inputs:
        tokens = prefill_size(sum(counts)) if self._piecewise(max(counts)) else sum(counts)
        return Inputs(tokens, len(counts), self.streams, pools=2)

    def _pieces(self, tokens: int) -> Pieces:
        if tokens not in self.pieces:
            net, work = self.network, self.network.workspace(tokens)
            work.attended.zero_()  # attention never fills the padding rows
            kernels: list[list[Thunk]] = [[]]
            for layer in range(net.layers):
                kernels[-1].append(partial(net.project, work, layer))
                kernels.append([partial(net.mix, work, layer)])
            self.pieces[tokens] = Pieces(work, [*kernels])
        return self.pieces[tokens]
