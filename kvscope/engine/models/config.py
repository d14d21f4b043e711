"""Turns a checkpoint's config.json into an Architecture, or says why it cannot be run faithfully."""

from typing import Any

from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvscope.engine.models.architecture import Architecture, plain_rope

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# Under "dynamic" and "longrope" a key depends on the length of its request, so no prefix can be shared.
_STATIC_ROPES = ("default", "linear", "llama3", "yarn")


def read_architecture(raw: dict[str, Any]) -> Architecture:
    config = _parse(raw)
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"its activation is {config.hidden_act!r}; only silu is supported")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise ValueError(f"its {heads} heads do not divide among its {kv_heads} KV heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    frequencies, gain = _rope(config, head_dim)
    qwen2 = config.model_type == "qwen2"
    return Architecture(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=config.max_position_embeddings,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_gain=gain,
        tied=config.tie_word_embeddings,
        qkv_bias=qwen2 or config.attention_bias,
        output_bias=not qwen2 and config.attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        qk_norm=config.model_type == "qwen3",
    )


def _parse(raw: dict[str, Any]) -> Any:
    """The config as transformers reads it, with defaults filled in and old spellings updated."""
    family = raw.get("model_type")
    if family not in _CLASSES:
        raise ValueError(f"its architecture is {family!r}; supported are {', '.join(_CLASSES)}")
    if (classes := raw.get("architectures")) and _CLASSES[family] not in classes:
        raise ValueError(f"its architecture is {classes[0]}, not {_CLASSES[family]}")
    if raw.get("quantization_config"):
        raise ValueError("its weights are quantised; use the unquantised checkpoint")
    if raw.get("is_causal") is False:
        raise ValueError("its attention is not causal")
    try:
        return AutoConfig.for_model(**raw)
    except Exception as error:  # its validators raise classes of their own, and KeyError
        raise ValueError(f"its config.json is invalid ({error})") from error


def _rope(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    kind = config.rope_parameters["rope_type"]
    if kind not in _STATIC_ROPES:
        raise ValueError(
            f"its rope type is {kind!r}; supported are {', '.join(_STATIC_ROPES)}, "
            "which do not depend on a request's length"
        )
    if kind == "default":
        frequencies, gain = plain_rope(config.rope_parameters["rope_theta"], head_dim), 1.0
    else:
        scaled, gain = ROPE_INIT_FUNCTIONS[kind](config)
        frequencies = tuple(scaled.tolist())
    if 2 * len(frequencies) != head_dim:
        raise ValueError(f"its rope turns {2 * len(frequencies)} of a head's {head_dim} channels, not all")
    return frequencies, float(gain)


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type == "llama":
        return (None,) * config.num_hidden_layers
    windows = {"full_attention": None}
    if config.sliding_window:
        windows["sliding_attention"] = config.sliding_window
    if unknown := set(config.layer_types) - windows.keys():
        raise ValueError(
            f"it has layers of type {min(unknown)!r}; "
            "supported are full_attention, and sliding_attention with a window"
        )
    return tuple(windows[kind] for kind in config.layer_types)
