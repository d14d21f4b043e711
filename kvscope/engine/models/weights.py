"""Reads safetensors files, as transformers names their tensors, into fused weights."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvscope.engine.models.architecture import Architecture
from kvscope.engine.models.linear import Linear, make_linear

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_NORM = "model.norm.weight"
_FLOATS = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # (heads + kv_heads, head_dim), so that one op scales queries and keys
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    """A run of a model's layers. The embedding goes with the first layer, the norm and head with the last."""

    layer_ids: range
    embedding: Tensor | None
    layers: list[Layer]
    norm: Tensor | None
    head: Linear | None


def read_weights(
    files: Iterable[Path],
    arch: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    layers: range | None = None,
) -> Weights:
    """Reads all layers, or only `layers`. Raises ValueError if the files' tensors do not fit `arch`."""
    every = range(len(arch.windows))
    layers = every if layers is None else layers
    first, last = every[0] in layers, every[-1] in layers
    with ExitStack() as stack:
        reader = _Reader(device, dtype)
        for file in files:
            try:
                reader.add(stack.enter_context(safe_open(file, framework="pt")))
            except (OSError, SafetensorError) as error:
                raise ValueError(f"{file.name} is not a readable safetensors file ({error})") from error

        # A tied table may be saved under either name. Saved under both, it is two tables to transformers.
        names = [_EMBEDDING, _HEAD]
        if arch.tied:
            names = [name for name in names if name in reader.unread] or names
        needed = dict.fromkeys(names[:1] * first + names[-1:] * last)
        tables = [reader.take(name, arch.vocab_size, arch.width) for name in needed]
        weights = Weights(
            layer_ids=layers,
            embedding=tables[0] if first else None,
            layers=[_read_layer(reader, arch, f"model.layers.{n}") for n in layers],
            norm=reader.take(_NORM, arch.width) if last else None,
            head=make_linear(tables[-1]) if last else None,
        )
        elsewhere = tuple(f"model.layers.{n}." for n in every if n not in layers)
        unread = [
            name for name in reader.unread if name not in (*names, _NORM) and not name.startswith(elsewhere)
        ]
        # Old checkpoints saved the rotary frequencies, which transformers also ignores.
        if extra := sorted(name for name in unread if not name.endswith("rotary_emb.inv_freq")):
            raise ValueError(f"it has {len(extra)} unexpected weights, such as {extra[0]}")
        return weights


class _Reader:
    """Hands out each tensor once, so that what is left over is what the model would ignore."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.unread: dict[str, Any] = {}
        self._device = device
        self._dtype = dtype

    def add(self, file: Any) -> None:
        self.unread.update(dict.fromkeys(file.keys(), file))

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.unread:
            raise ValueError(f"the weight {name} is missing")
        file = self.unread.pop(name)
        if (stored := file.get_slice(name).get_dtype()) not in _FLOATS:
            raise ValueError(f"the weight {name} is stored as {stored}; quantised weights are not supported")
        tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ValueError(f"the weight {name} has shape {tuple(tensor.shape)}; the config says {shape}")
        # A copy, as the tensor may map the file, which its owner is free to overwrite.
        return tensor.to(self._device, self._dtype, copy=True)

    def linear(self, prefix: str, parts: Sequence[tuple[str, int]], inputs: int, bias: bool) -> Linear:
        """One layer whose outputs are those of `parts`, (name, outputs) each, side by side."""
        weight = torch.cat([self.take(f"{prefix}.{name}.weight", size, inputs) for name, size in parts])
        if not bias:
            return make_linear(weight)
        return make_linear(
            weight, torch.cat([self.take(f"{prefix}.{name}.bias", size) for name, size in parts])
        )


def _read_layer(reader: _Reader, arch: Architecture, prefix: str) -> Layer:
    attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    qkv = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]
    gate_up = [("gate_proj", arch.mlp_width), ("up_proj", arch.mlp_width)]
    qk_norm = None
    if arch.qk_norm:
        query_norm = reader.take(f"{attention}.q_norm.weight", arch.head_dim)
        key_norm = reader.take(f"{attention}.k_norm.weight", arch.head_dim)
        qk_norm = torch.stack([query_norm] * arch.heads + [key_norm] * arch.kv_heads)
    return Layer(
        attention_norm=reader.take(f"{prefix}.input_layernorm.weight", arch.width),
        qkv=reader.linear(attention, qkv, arch.width, arch.qkv_bias),
        qk_norm=qk_norm,
        output=reader.linear(attention, [("o_proj", arch.width)], queries, arch.output_bias),
        mlp_norm=reader.take(f"{prefix}.post_attention_layernorm.weight", arch.width),
        gate_up=reader.linear(mlp, gate_up, arch.width, arch.mlp_bias),
        down=reader.linear(mlp, [("down_proj", arch.width)], arch.mlp_width, arch.mlp_bias),
    )
