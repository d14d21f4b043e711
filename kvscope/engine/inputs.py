"""A forward pass's integer inputs: one host buffer, copied whole to one device buffer."""

from itertools import accumulate
from typing import NamedTuple, Self

import torch

from kvscope.engine.blocks import WINDOW
from kvscope.engine.request import Chunk
from kvscope.engine.streams import Streams


class Locations(NamedTuple):
    """The slot of each row's KV in the device pool, and in the window pool if there is one."""

    main: torch.Tensor
    window: torch.Tensor | None = None

    def of(self, pool: str) -> torch.Tensor:
        return self.window if pool == WINDOW and self.window is not None else self.main

    def cut(self, rows: int) -> Self:
        """The first `rows` of both arrays. Cutting them here, together, keeps their lengths equal."""
        return type(self)(self.main[:rows], None if self.window is None else self.window[:rows])


class Inputs:
    """Room for `tokens` tokens of `sequences` sequences. What a batch leaves over is padding."""

    def __init__(self, tokens: int, sequences: int, streams: Streams, pools: int = 1) -> None:
        sizes = [tokens, tokens, sequences, sequences, sequences, sequences + 1, *[tokens] * pools]
        self._host = streams.staging(sum(sizes)).fill_(-1)
        self._device = torch.empty_like(self._host, device=streams.device, pin_memory=False)
        self._values = [-1] * sum(sizes)
        parts = self._device.split(sizes)
        self.tokens, self.positions, self.rows, self.lengths, self.last, self.query_starts = parts[:6]
        self.locations = Locations(*parts[6:])
        self.slots = self.locations.main
        self.attended = 0
        """The rows that belong to a sequence, and so reach attention. Any others only fill a graph's size."""

    def fill(self, batch: list[Chunk], block_size: int) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for request, start, stop in batch:
            tokens += request.sequence[start:stop]
            positions += range(start, stop)
            slots += request.slots(range(start, stop), block_size)
        # Each padding sequence has one token, which goes to slot -1 and attends to nothing.
        counts = [chunk.stop - chunk.start for chunk in batch] + [1] * (len(self.rows) - len(batch))
        ends = list(accumulate(counts))
        self.attended = ends[-1]
        self.put(self.tokens, tokens, pad=0)
        self.put(self.positions, positions, pad=0)
        self.put(self.slots, slots, pad=-1)
        self.put(self.rows, [chunk.request.row for chunk in batch], pad=0)
        self.put(self.lengths, [chunk.stop for chunk in batch], pad=0)
        self.put(self.last, [end - 1 for end in ends])
        self.put(self.query_starts, [0, *ends])

    def put(self, view: torch.Tensor, values: list[int], pad: int | None = None) -> None:
        """Stage the start of `view`, and set the rest of it to `pad` if that is given."""
        if pad is not None:
            values = values + [pad] * (view.shape[0] - len(values))
        start = int(view.storage_offset())
        span = slice(start, start + len(values))
        self._values[span] = self._host.numpy()[span] = values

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
