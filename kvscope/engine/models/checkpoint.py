"""The files of a checkpoint, in a folder or on the hub. Each is fetched only when it is needed."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoTokenizer

from kvscope.engine.models.architecture import Architecture
from kvscope.engine.models.config import read_architecture
from kvscope.engine.models.tokenizer import IdTokenizer, PretrainedTokenizer, Tokenizer

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_EXTRAS = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        folder = Path(name).expanduser()
        self._local = bool(name) and folder.is_dir()
        if not self._local and not _is_hub_id(name):
            raise ValueError("there is no such folder, and it is not a hub id")
        self.name = str(folder.resolve()) if self._local else os.fspath(name)
        self._offline = False
        self._revision: str | None = None
        config = self._find("config.json")
        if config is None:
            raise self._lacks("config.json")
        self._config = _read_json(config)
        self._folder = config.parent
        # The hub cache names a folder after its commit. All other files must come from the same one.
        self._revision = self._folder.name
        # With weights and a vocabulary in the cache, the model has been loaded before. Asking again for
        # the files that it lacks would make an offline user sit through the hub client's retries.
        self._seen = all(
            any((self._folder / filename).is_file() for filename in choices)
            for choices in ((_WEIGHTS, _INDEX), _VOCABULARIES)
        )

    def architecture(self) -> Architecture:
        return read_architecture(self._config)

    def stop_tokens(self) -> frozenset[int]:
        # As in transformers, a generation config replaces the model's, even when it names no token.
        generation = self._optional("generation_config.json")
        stops = (_read_json(generation) if generation else self._config).get("eos_token_id")
        return frozenset([stops] if isinstance(stops, int) else stops or ())

    def tokenizer(self) -> Tokenizer:
        # Given a hub id, transformers would ask the hub about files that are already here.
        found = {filename for filename in _VOCABULARIES + _TOKENIZER_EXTRAS if self._optional(filename)}
        if found.isdisjoint(_VOCABULARIES):
            return IdTokenizer()
        try:
            return PretrainedTokenizer(AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False))
        except Exception as error:  # the tokenizers library raises bare Exception
            raise ValueError(f"its tokenizer does not load ({error})") from error

    def weight_files(self) -> list[Path]:
        if single := self._optional(_WEIGHTS):
            return [single]
        if not (index := self._find(_INDEX)):
            raise self._lacks(f"{_WEIGHTS} or {_INDEX} (pickled weights are never loaded)")
        files = []
        for shard in sorted(set(_read_json(index).get("weight_map", {}).values())):
            if not (file := self._find(shard)):
                raise self._lacks(shard)
            files.append(file)
        return files

    def _optional(self, filename: str) -> Path | None:
        return None if self._seen and not (self._folder / filename).is_file() else self._find(filename)

    def _find(self, filename: str) -> Path | None:
        if self._local:
            file = Path(self.name, filename)
            return file if file.is_file() else None
        # The cache gives a path, a marker for a file known not to exist, or None.
        cached = try_to_load_from_cache(self.name, filename, revision=self._revision)
        if cached is not None or self._offline:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self._revision))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # Mirrors answer a bare 403 or 404 for a file that they lack. After other failures, stop asking.
            response = getattr(error.__cause__, "response", None)
            self._offline = getattr(response, "status_code", None) not in (403, 404)
            return None
        except OSError as error:
            raise ValueError(f"there is no such folder; the hub refused {filename} ({error})") from error

    def _lacks(self, what: str) -> ValueError:
        if self._local:
            return ValueError(f"it has no {what}")
        hub = "the hub is out of reach, and its cache has" if self._offline else "the hub gives"
        return ValueError(f"there is no such folder; {hub} no {what}")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"its {file.name} is unreadable ({error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"its {file.name} is not a JSON object")
    return content


def _is_hub_id(name: str | os.PathLike[str]) -> bool:
    if not isinstance(name, str):
        return False
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
