"""A forward pass's integer inputs: one host buffer, copied whole to one device buffer."""

from itertools import accumulate

import torch

from kvscope.engine.request import Chunk
from kvscope.engine.streams import Streams


class Inputs:
    """Room for `tokens` tokens of `sequences` sequences. What a batch leaves over is padding."""

    def __init__(self, tokens: int, sequences: int, streams: Streams) -> None:
        sizes = [tokens, tokens, tokens, sequences, sequences, sequences, sequences + 1]
        self._host = streams.staging(sum(sizes))
        self._device = torch.empty_like(self._host, device=streams.device, pin_memory=False)
        self._values: list[int] = []
        parts = self._device.split(sizes)
        self.tokens, self.positions, self.slots, self.rows, self.lengths, self.last, self.query_starts = parts

    def fill(self, batch: list[Chunk], block_size: int) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for request, start, stop in batch:
            tokens += request.sequence[start:stop]
            positions += range(start, stop)
            slots += [
                request.blocks[p // block_size] * block_size + p % block_size for p in range(start, stop)
            ]
        # Each padding sequence has one token, which goes to slot -1 and attends to nothing.
        padding = len(self.rows) - len(batch)
        zeros = [0] * padding
        ends = list(accumulate([chunk.stop - chunk.start for chunk in batch] + [1] * padding))
        self._values = [
            *(*tokens, *zeros),
            *(*positions, *zeros),
            *(*slots, *[-1] * padding),
            *(*[chunk.request.row for chunk in batch], *zeros),
            *(*[chunk.stop for chunk in batch], *zeros),
            *[end - 1 for end in ends],
            *(0, *ends),
        ]
        self._host.numpy()[:] = self._values

    def upload(self) -> None:
        self._device.copy_(self._host, non_blocking=True)

    def staged(self, view: torch.Tensor) -> list[int]:
        """What a kernel will find in `view`, a slice of the device buffer, without asking the device."""
        if view.untyped_storage().data_ptr() != self._device.untyped_storage().data_ptr():
            raise ValueError(
                "kernels take their indices from `Inputs`, or the trace could not say what they got"
            )
        start = int(view.storage_offset())
        return self._values[start : start + len(view)]
