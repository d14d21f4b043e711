"""What the forward pass must know of a model, apart from its weights."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    windows: tuple[int | None, ...]  # one a layer: how many positions a query sees, its own included
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # radians a position, for each pair of a head's channels
    rope_gain: float = 1.0  # YaRN scales cos and sin
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def plain_rope(theta: float, head_dim: int) -> tuple[float, ...]:
    """Unscaled rotary frequencies, worked out in float32 so that they round as transformers' do."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
    return tuple((1.0 / theta**exponents).tolist())
