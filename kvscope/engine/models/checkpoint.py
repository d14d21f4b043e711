"""The files of a checkpoint, in a folder or on the hub. Each is fetched only when it is needed."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoTokenizer

from kvscope.engine.models.architecture import Architecture
from kvscope.engine.models.config import read_architecture
from kvscope.engine.models.tokenizer import IdTokenizer, PretrainedTokenizer, Tokenizer

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        folder = Path(name).expanduser()
        self._local = bool(name) and folder.is_dir()
        if not self._local and not _is_hub_id(name):
            raise ValueError("there is no such folder, and it is not a hub id")
        self.name = str(folder.resolve()) if self._local else os.fspath(name)
        config = self._json("config.json")
        if config is None:
            raise ValueError("it has no config.json")
        self._config = config

    def architecture(self) -> Architecture:
        return read_architecture(self._config)

    def stop_tokens(self) -> frozenset[int]:
        # As in transformers, a generation config replaces the model's, even when it names no token.
        generation = self._json("generation_config.json")
        stops = (self._config if generation is None else generation).get("eos_token_id")
        return frozenset([stops] if isinstance(stops, int) else stops or ())

    def tokenizer(self) -> Tokenizer:
        if not any(map(self._find, _VOCABULARIES)):
            return IdTokenizer()
        try:
            return PretrainedTokenizer(AutoTokenizer.from_pretrained(self.name, trust_remote_code=False))
        except Exception as error:  # the tokenizers library raises bare Exception
            raise ValueError(f"its tokenizer does not load ({error})") from error

    def weight_files(self) -> list[Path]:
        if single := self._find(_WEIGHTS):
            return [single]
        index = self._json(_INDEX)
        if index is None:
            raise ValueError(f"it has no {_WEIGHTS} or {_INDEX}; pickled weights are never loaded")
        files = []
        for shard in sorted(set(index.get("weight_map", {}).values())):
            if not (file := self._find(shard)):
                raise ValueError(f"its shard {shard} is missing")
            files.append(file)
        return files

    def _json(self, filename: str) -> dict[str, Any] | None:
        if not (file := self._find(filename)):
            return None
        try:
            content = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(f"its {filename} is unreadable ({error})") from error
        if not isinstance(content, dict):
            raise ValueError(f"its {filename} is not a JSON object")
        return content

    def _find(self, filename: str) -> Path | None:
        if self._local:
            file = Path(self.name, filename)
            return file if file.is_file() else None
        # The cache also remembers which files a model lacks, so a second load asks the hub nothing.
        if (cached := try_to_load_from_cache(self.name, filename)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, filename))
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            raise ValueError(f"it is no folder, and the hub did not give its {filename} ({error})") from error


def _is_hub_id(name: str | os.PathLike[str]) -> bool:
    if not isinstance(name, str):
        return False
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
