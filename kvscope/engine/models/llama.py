"""The Llama-family forward pass, cut into stages around attention.

    embed; for each layer: project, (the caller's cache write and attention), mix; score

Stages write into a workspace, read tensor values only on the device, and keep nothing between calls.
So they can be queued on a stream, run again on the same buffers, or captured in a CUDA graph.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvscope.engine.models.architecture import Architecture
from kvscope.engine.models.weights import Weights


class Workspace:
    """Uninitialised buffers for one batch. Views are made here, once, to keep them out of the stages."""

    def __init__(self, arch: Architecture, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        def empty(*shape: int) -> Tensor:
            return torch.empty(tokens, *shape, device=device, dtype=dtype)

        heads, kv_heads, dim = arch.heads, arch.kv_heads, arch.head_dim
        self.hidden = empty(arch.width)
        qkv = empty(heads + 2 * kv_heads, dim)
        self.query, self.key, self.value = qkv.split_with_sizes([heads, kv_heads, kv_heads], dim=1)
        self.attended = empty(heads, dim)

        self.qkv = qkv.flatten(1)
        self.query_key = qkv[:, : heads + kv_heads]
        self.attended_flat = self.attended.flatten(1)
        self.cos, self.sin = empty(1, dim), empty(1, dim)
        self.gate_up = empty(2 * arch.mlp_width)
        self.gate, self.up = self.gate_up.chunk(2, dim=1)


class Llama:
    def __init__(self, arch: Architecture, weights: Weights) -> None:
        self.layers = len(weights.layers)
        self.layer_ids = weights.layer_ids  # as the whole model numbers them
        self.heads = arch.heads
        self.kv_heads = arch.kv_heads
        self.head_dim = arch.head_dim
        self.vocab_size = arch.vocab_size
        self.max_positions = arch.max_positions
        self.scale: float = arch.head_dim**-0.5
        self.windows = [arch.windows[layer] for layer in self.layer_ids]
        self.device = weights.layers[0].mlp_norm.device
        self.dtype = weights.layers[0].mlp_norm.dtype
        self._arch = arch
        self._weights = weights
        # A rotation subtracts the sine term in a head's first half. Negative angles put that sign
        # into the sines and leave the cosines alone.
        signed = [-f for f in arch.rope_frequencies] + list(arch.rope_frequencies)
        self._frequencies = torch.tensor(signed, dtype=torch.float32, device=self.device)

    def workspace(self, tokens: int) -> Workspace:
        return Workspace(self._arch, tokens, self.device, self.dtype)

    def embed(self, work: Workspace, tokens: Tensor, positions: Tensor) -> None:
        """Starts a pass over int64 `tokens` at int64 `positions`."""
        self._fill_hidden(work, tokens)
        angles = positions[:, None, None] * self._frequencies
        torch.mul(angles.cos(), self._arch.rope_gain, out=work.cos)
        torch.mul(angles.sin(), self._arch.rope_gain, out=work.sin)

    def project(self, work: Workspace, layer: int) -> None:
        """Fills `work.query`, `work.key` and `work.value`."""
        weights, query_key = self._weights.layers[layer], work.query_key
        weights.qkv.write(self._norm(work.hidden, weights.attention_norm), work.qkv)
        if weights.qk_norm is not None:
            torch.mul(self._norm(query_key, None), weights.qk_norm, out=query_key)
        swapped = query_key.roll(self.head_dim // 2, -1)
        query_key.mul_(work.cos).addcmul_(swapped, work.sin)

    def mix(self, work: Workspace, layer: int) -> None:
        """Adds `work.attended`, then the MLP, to `work.hidden`."""
        weights = self._weights.layers[layer]
        weights.output.add(work.attended_flat, work.hidden)
        weights.gate_up.write(self._norm(work.hidden, weights.mlp_norm), work.gate_up)
        weights.down.add(F.silu(work.gate).mul_(work.up), work.hidden)

    def score(self, work: Workspace, rows: Tensor, out: Tensor) -> None:
        """Writes the logits of the int64 `rows` into `out`, float32 of shape (rows, vocab_size)."""
        assert self._weights.head is not None
        final = self._norm(work.hidden.index_select(0, rows), self._weights.norm)
        if out.dtype == self.dtype:
            self._weights.head.write(final, out)
        else:
            logits = final.new_empty(out.shape)
            self._weights.head.write(final, logits)
            out.copy_(logits)

    def _fill_hidden(self, work: Workspace, tokens: Tensor) -> None:
        assert self._weights.embedding is not None
        torch.index_select(self._weights.embedding, 0, tokens, out=work.hidden)

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], weight, self._arch.norm_eps)
