"""Turning what a user submits into a request, or into an error that says why it cannot run."""

import json
import operator
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import msgspec

from kvscope.engine.models import Chat, Model
from kvscope.engine.request import Request
from kvscope.engine.settings import Sampling, Settings, parse
from kvscope.log import events
from kvscope.trace import Recorder

Prompt = str | Chat | Sequence[int]


def is_one_prompt(prompts: Any) -> bool:
    """Whether this is a string, a chat or a token list, and not a list of those."""
    if isinstance(prompts, str):
        return True
    first = prompts[0] if prompts else ""
    return isinstance(first, Mapping | int) or getattr(first, "ndim", None) == 0


class Intake:
    def __init__(self, model: Model, settings: Settings, recorder: Recorder) -> None:
        self._model = model
        self._settings = settings
        self._recorder = recorder
        self._names = {events.CACHE}
        self._known_tokens: set[int] = set()

    def make(
        self, prompts: Sequence[Prompt], names: Sequence[str | None], identity: Any, options: dict[str, Any]
    ) -> list[Request]:
        """Check all the prompts, and only then record them: one bad prompt leaves no trace of the others."""
        sampling = parse(Sampling, options)
        identity = _plain_identity(identity)
        requests: dict[str, Request] = {}
        for prompt, name in zip(prompts, names, strict=True):
            number = len(self._names) - 1 + len(requests)
            if name is None:
                name = f"r{number}"
                while name in self._names or name in names:
                    name += "'"
            if not isinstance(name, str) or not name or not name.isprintable():
                raise ValueError(f"a request's name must be printable text, got {name!r}")
            if name in self._names or name in requests:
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
            self._names.add(request.name)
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
        if isinstance(prompt, str) or (
            isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping)
        ):
            prompt = self._model.tokenizer.encode(prompt)
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise TypeError(
                f"a prompt is a string, a chat or a list of token ids, got {prompt!r:.80}"
            ) from None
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
                f"{asked} needs {-(-positions // size):,} blocks of {size}, and the device pool has {blocks:,}: "
                "raise device_blocks, lower max_tokens or shorten the prompt"
            )


def _plain_identity(identity: Any) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = json.loads(json.dumps({**(identity or {})}, allow_nan=False))
        msgspec.msgpack.encode(plain)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f'identity must be a dict of JSON values, such as {{"salt": "a"}}: {error}'
        ) from None
    return plain
