"""A network with its tokenizer, loaded by name."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import torch

from kvscope.engine.models import builtin
from kvscope.engine.models.architecture import Architecture
from kvscope.engine.models.llama import Llama
from kvscope.engine.models.tokenizer import Tokenizer
from kvscope.engine.models.weights import read_weights

BUILTINS = {
    "builtin": builtin.ARCHITECTURE,
    "builtin-window": replace(builtin.ARCHITECTURE, windows=(16, None, 16, None)),  # the same weights
}


@dataclass(frozen=True)
class Model:
    name: str  # load_model accepts it again, from any working directory
    network: Llama
    tokenizer: Tokenizer
    stop_tokens: frozenset[int]


def whole_network(files: list[Path], arch: Architecture, device: torch.device, dtype: torch.dtype) -> Llama:
    return Llama(arch, read_weights(files, arch, device, dtype))


def load_model(
    name: str | os.PathLike[str] | None,
    device: torch.device,
    dtype: torch.dtype,
    build: Callable[[list[Path], Architecture, torch.device, torch.dtype], Llama] = whole_network,
) -> Model:
    """Loads a built-in model (by default "builtin"), or a checkpoint from a folder or the hub.

    Raises ValueError, naming the cause, for a model that is missing or that would not be computed
    as transformers computes it.
    """
    name = "builtin" if name is None else name
    if isinstance(name, str) and name in BUILTINS:
        network = build([builtin.WEIGHTS], BUILTINS[name], device, dtype)
        return Model(name, network, builtin.WordTokenizer(), frozenset({builtin.END}))
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"a model is given as a hub id or a folder, not as {type(name).__name__}")

    # An engine that kvscope was installed beside may have pinned older ones.
    for package, least in (("transformers", 5), ("huggingface_hub", 1)):
        if int(version(package).partition(".")[0]) < least:
            raise ValueError(f"loading a checkpoint needs {package} {least} or later, not {version(package)}")

    # Importing transformers takes seconds, which users of the built-in model need not pay.
    from kvscope.engine.models.checkpoint import Checkpoint

    try:
        checkpoint = Checkpoint(name)
        arch = checkpoint.architecture()
        tokenizer, stop_tokens = checkpoint.tokenizer(), checkpoint.stop_tokens()
        network = build(checkpoint.weight_files(), arch, device, dtype)
    except ValueError as error:
        raise ValueError(f"cannot load the model {os.fspath(name)!r}: {error}") from error
    return Model(checkpoint.name, network, tokenizer, stop_tokens)
