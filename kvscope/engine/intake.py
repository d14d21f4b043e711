"""Turning what a user submits into a request, or into an error that says why it cannot run."""

import json
import operator
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from random import Random
from typing import Any

import msgspec

from kvscope.engine.models import Chat, Model
from kvscope.engine.request import Request
from kvscope.engine.settings import Sampling, Settings, parse
from kvscope.engine.windows import split
from kvscope.log import events
from kvscope.trace import Recorder

Prompt = str | Chat | Sequence[int]
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_batch(prompts: Any) -> list[Any]:
    """A list of prompts, from one prompt or from many."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    first = batch[0] if batch else ""
    return [batch] if isinstance(first, Mapping | int) or getattr(first, "ndim", None) == 0 else batch


def check_text(what: str, value: Any) -> None:
    """Refuse a lone surrogate anywhere in `value`. Neither a tokenizer nor a trace can hold one."""
    if isinstance(value, str):
        if found := _SURROGATE.search(value):
            raise ValueError(
                f"{what} is not valid Unicode: it has the lone surrogate U+{ord(found[0]):04X} at character "
                f"{found.start()}. Text gets one if it is cut inside an emoji, or decoded from bad bytes"
            )
    elif isinstance(value, Mapping):
        check_text(what, list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            check_text(what, item)


class Intake:
    def __init__(self, model: Model, settings: Settings, recorder: Recorder) -> None:
        self._model = model
        self._settings = settings
        self._recorder = recorder
        self.names: set[str] = set()
        self._known_tokens: set[int] = set()

    def make(
        self,
        prompts: Sequence[Prompt],
        names: Sequence[str | None] | None,
        identity: Any,
        options: dict[str, Any],
    ) -> list[Request]:
        """Check all the prompts, and only then record them: one bad prompt leaves no trace of the others."""
        if names is not None and (isinstance(names, str) or len(names) != len(prompts)):
            raise ValueError(
                f"names must be a list with one name a prompt, and there are {len(prompts)} prompts"
            )
        names = names or [None] * len(prompts)
        check_text("a request's name", names)
        check_text("a sampling option", options)
        sampling = parse(Sampling, options)
        identity = _plain_identity(identity)
        requests: dict[str, Request] = {}
        chosen = [name for name in names if name is not None]
        for prompt, name in zip(prompts, names, strict=True):
            number = len(self.names) + len(requests)
            if name is None:
                name = f"r{number}"
                while name in self.names or name in chosen:
                    name += "'"
            if not isinstance(name, str) or not name or not name.isprintable():
                raise ValueError(f"a request's name must be printable text, got {name!r}")
            if name in self.names or name in requests or name == events.CACHE:
                raise ValueError(f"the name {name!r} is taken; each request needs its own")
            tokens = self._tokens(prompt)
            self._check_fit(len(tokens), sampling.max_tokens)
            own = sampling
            if sampling.temperature and sampling.seed is None:
                own = msgspec.structs.replace(
                    sampling, seed=Random(f"{self._settings.seed}:{number}").getrandbits(32)
                )
            requests[name] = Request(name, tokens, own, identity, self._model.tokenizer.decode)
        for request in requests.values():
            self.names.add(request.name)
            self.describe(request.prompt)
            sampled = msgspec.to_builtins(request.sampling)
            self._recorder.emit(
                events.Request(request.name, request.prompt[:], dict(identity), options=sampled)
            )
        return list(requests.values())

    def describe(self, tokens: list[int]) -> None:
        """Record the text of tokens that the trace has not met, so that it can be read with no tokenizer."""
        new = [token for token in dict.fromkeys(tokens) if token not in self._known_tokens]
        if new:
            self._known_tokens.update(new)
            self._recorder.emit(events.Vocab(new, [self._model.tokenizer.piece(token) for token in new]))

    def _tokens(self, prompt: Any) -> list[int]:
        is_chat = isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)
        if isinstance(prompt, str) or is_chat:
            check_text("the prompt", prompt)
            prompt = self._model.tokenizer.encode(prompt)
        tokens = _token_list(prompt)
        if not tokens:
            raise ValueError("the prompt is empty")
        size = self._model.network.vocab_size
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < size:
                raise ValueError(f"token {token} is outside the model's vocabulary of {size:,}")
        return tokens

    def _check_fit(self, length: int, max_tokens: int) -> None:
        asked = f"a prompt of {length:,} tokens with max_tokens={max_tokens:,}"
        positions = length + max_tokens - 1  # the last token's KV is never computed
        if positions > self._model.network.max_positions:
            raise ValueError(
                f"{asked} is too long for the model's {self._model.network.max_positions:,} positions"
            )
        size, blocks = self._settings.block_size, self._settings.device_blocks
        if positions > size * blocks:
            raise ValueError(
                f"{asked} needs {-(-positions // size):,} blocks of {size}, and the device pool has "
                f"{blocks:,}: raise device_blocks, lower max_tokens or shorten the prompt"
            )
        split.check_fit(self._settings, self._model.network.windows, positions, asked)


def _token_list(prompt: Any) -> list[int]:
    if not isinstance(prompt, bytes | Mapping | Set):
        with suppress(TypeError):
            return list(map(operator.index, prompt))
    raise TypeError(f"a prompt is a string, a chat or a list of token ids, got {prompt!r:.80}")


def _plain_identity(identity: Any) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = json.loads(json.dumps({**(identity or {})}, allow_nan=False))
        check_text("its text", plain)
        msgspec.msgpack.encode(plain)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f'identity must be a dict of JSON values, such as {{"salt": "a"}}: {error}'
        ) from None
    return plain
