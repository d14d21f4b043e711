"""The run of layers that one stage holds."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvscope.engine.models import Llama, Workspace
from kvscope.engine.models.architecture import Architecture
from kvscope.engine.models.weights import Weights, read_weights
from kvscope.engine.settings import Settings


class Section(Llama):
    """Hidden states enter and leave by two buffers that never move, so a graph can be captured on them."""

    def __init__(self, arch: Architecture, weights: Weights, rows: int) -> None:
        super().__init__(arch, weights)
        self.first, self.last = weights.embedding is not None, weights.head is not None
        self.inbox, self.outbox = (
            torch.zeros(0 if unused else rows, arch.width, device=self.device, dtype=self.dtype)
            for unused in (self.first, self.last)
        )

    def score(self, work: Workspace, rows: Tensor, out: Tensor) -> None:
        if self.last:
            super().score(work, rows, out)
        else:
            self.outbox[: len(work.hidden)].copy_(work.hidden)
            out.zero_()  # the runner samples from it all the same

    def _fill_hidden(self, work: Workspace, tokens: Tensor) -> None:
        if self.first:
            super()._fill_hidden(work, tokens)
        else:
            work.hidden.copy_(self.inbox[: len(tokens)])


def read_section(
    files: list[Path],
    arch: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    *,
    rank: int,
    stages: int,
    split: Sequence[int] | None,
    settings: Settings,
) -> Section:
    if any(arch.windows):
        raise ValueError("a pipeline does not support sliding-window layers")
    layers = _layers(len(arch.windows), rank, stages, split)
    tokens = min(settings.max_batch_tokens, settings.device_blocks * settings.block_size)
    # Padding adds fewer rows than a batch has.
    return Section(
        arch, read_weights(files, arch, device, dtype, layers), 2 * max(tokens, settings.max_batch)
    )


def _layers(total: int, rank: int, stages: int, split: Sequence[int] | None) -> range:
    if stages > total:
        raise ValueError(f"{stages} stages need a layer each, and the model has {total}")
    if split is None:
        split = [total // stages + (stage < total % stages) for stage in range(stages)]
    counts = isinstance(split, Sequence) and all(isinstance(count, int) and count > 0 for count in split)
    if not counts or len(split) != stages or sum(split) != total:
        raise ValueError(
            f"split={split!r} must be {stages} positive numbers of layers that add up to {total}"
        )
    return range(sum(split[:rank]), sum(split[: rank + 1]))
