"""Choosing each sequence's next token."""

from collections.abc import Callable
from random import Random

import torch

from kvscope.engine.request import Chunk
from kvscope.engine.streams import Streams
from kvscope.kernels.launch import Thunk

PROBES = 6
"""Besides the two largest, the logits of this many evenly spaced tokens go into the trace."""


def sample(
    logits: torch.Tensor, batch: list[Chunk], streams: Streams, thunks: list[Thunk]
) -> tuple[Callable[[], list[int]], torch.Tensor]:
    """Add sampling to a pass. Once that has been waited for, these give the tokens and some logits."""
    chosen = streams.staging(len(batch))
    logits = logits[: len(batch)]
    probes = logits[:, :: -(-logits.shape[1] // PROBES)]
    kept = torch.empty(
        len(batch), 2 + probes.shape[1], dtype=logits.dtype, device="cpu", pin_memory=logits.is_cuda
    )
    drawn = [(row, chunk) for row, chunk in enumerate(batch) if chunk.request.sampling.temperature]
    cut = any(chunk.request.sampling.top_p < 1 for _, chunk in drawn)  # sorting a vocabulary is slow
    if drawn:
        rows = streams.upload([row for row, _ in drawn])
        values = streams.upload([_draw_inputs(chunk) for _, chunk in drawn], torch.float64)

    def choose() -> None:
        best, tokens = logits.max(-1, keepdim=True)
        second = logits.scatter(1, tokens, -torch.inf).amax(-1, keepdim=True)  # far quicker than topk
        # JSON has no NaN.
        kept.copy_(torch.cat([best, second, probes], 1).nan_to_num_(1e38), non_blocking=True)
        tokens = tokens[:, 0]
        if drawn:
            temperature, top_p, noise = values.split(1, dim=1)
            scores = logits[rows].double()
            weights = ((scores - scores.amax(-1, keepdim=True)) / temperature).softmax(-1)
            tokens[rows] = _draw(_nucleus(weights, top_p) if cut else weights, noise)
        chosen.copy_(tokens, non_blocking=True)

    thunks.append(choose)
    return chosen.tolist, kept


def _draw_inputs(chunk: Chunk) -> tuple[float, float, float]:
    # Noise that depends only on seed and position makes a reply independent of batching and preemption.
    options = chunk.request.sampling
    return options.temperature, options.top_p, Random(f"{options.seed}:{chunk.stop}").random()


def _nucleus(weights: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    ranked, order = weights.sort(-1, descending=True)
    return weights.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))


def _draw(weights: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    # Draw in vocabulary order: rounding can swap the ranks of two likely tokens, and would swap their luck.
    total = weights.cumsum(-1)
    return (total <= noise * total[:, -1:]).sum(-1).clamp(max=weights.shape[-1] - 1)
