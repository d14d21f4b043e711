"""Choosing each sequence's next token."""

from collections.abc import Callable
from random import Random

import torch

from kvscope.engine.request import Chunk
from kvscope.engine.streams import Streams
from kvscope.kernels.launch import Thunk


def sample(
    logits: torch.Tensor, batch: list[Chunk], streams: Streams, thunks: list[Thunk]
) -> Callable[[], list[int]]:
    """Add sampling to a pass. The result gives the tokens once the pass has been waited for."""
    chosen = streams.staging(len(batch))
    logits = logits[: len(batch)]
    drawn = [(row, chunk) for row, chunk in enumerate(batch) if chunk.request.sampling.temperature]
    if drawn:
        rows = streams.upload([row for row, _ in drawn])
        values = streams.upload([_draw_inputs(chunk) for _, chunk in drawn], torch.float64)

    def choose() -> None:
        tokens = logits.argmax(-1)
        if drawn:
            tokens[rows] = _draw(logits[rows].double(), *values.split(1, dim=1))
        chosen.copy_(tokens, non_blocking=True)

    thunks.append(choose)
    return chosen.tolist


def _draw_inputs(chunk: Chunk) -> tuple[float, float, float]:
    # Noise that depends only on seed and position makes a reply independent of batching and preemption.
    options = chunk.request.sampling
    return options.temperature, options.top_p, Random(f"{options.seed}:{chunk.stop}").random()


def _draw(
    logits: torch.Tensor, temperature: torch.Tensor, top_p: torch.Tensor, noise: torch.Tensor
) -> torch.Tensor:
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    ranked, order = weights.sort(-1, descending=True)
    # Draw in vocabulary order: rounding can swap the ranks of two likely tokens, and would swap their luck.
    weights = weights.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))
    total = weights.cumsum(-1)
    return (total <= noise * total[:, -1:]).sum(-1).clamp(max=logits.shape[-1] - 1)
