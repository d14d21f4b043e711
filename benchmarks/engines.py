"""Our engine and transformers as contenders, for the sections on a CPU and on a GPU."""

from collections.abc import Callable, Generator, Sequence
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
import transformers

import kvscope
from benchmarks.harness import Row, Times
from kvscope.engine.cache import Cache
from kvscope.engine.streams import Streams

BARE, RECORDING, DIGESTS = "not recording", "recording", "recording with digests"
SMOLLM_SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TOY_SHAPE = SMOLLM_SHAPE | {"hidden_size": 144, "intermediate_size": 64, "num_hidden_layers": 2}


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int
    salt: str | None = None


Waves = list[list[Job]]  # each is served to its end before the next arrives
Replies = Generator[None, None, list[list[int]]]


class NoAccesses(Cache):
    def accesses(self, *args: Any) -> list[Any]:
        return []


class NoTimings(Streams):
    def launch(self, stream: str, thunks: Sequence[Any], launch: int | None = None) -> None:
        super().launch(stream, thunks)


def random_model(folder: Path, shape: dict[str, Any]) -> str:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).save_pretrained(folder)
    return str(folder)


def random_wave(requests: int, length: int, max_tokens: int, vocabulary: int) -> Waves:
    rng = Random(0)
    return [[Job(rng.choices(range(vocabulary), k=length), max_tokens) for _ in range(requests)]]


def serving(engine: kvscope.Engine) -> Callable[[Waves], Replies]:
    repeats = count()

    def serve(waves: Waves) -> Replies:
        """It gives up its turn after every step."""
        requests, repeat = [], next(repeats)
        for wave in waves:
            for job in wave:
                identity = {"salt": job.salt, "repeat": repeat}  # so that no round reuses the last one's KV
                options = {"max_tokens": job.max_tokens, "ignore_eos": True}
                requests.append(engine.submit(job.prompt, identity=identity, **options))
            while engine.busy:
                engine.step()
                yield
        engine.recorder.flush()
        return [request.tokens for request in requests]

    return serve


def our_engines(model: str | None, **options: Any) -> dict[str, kvscope.Engine]:
    """They share one copy of the weights, so that none is luckier in where its copy lies."""
    whole = kvscope.Engine(model, **options)

    class Sharing(kvscope.Engine):
        def _load(self, _: Any) -> Any:
            return whole.model

    # The engine has no switch for recording, so its sources are cut off.
    bare = Sharing(digests=False, parts=[NoAccesses, NoTimings], **options)
    bare.recorder.emit = bare._intake.describe = lambda *_: None
    return {DIGESTS: whole, RECORDING: Sharing(digests=False, **options), BARE: bare}


def check_traces(engines: dict[str, kvscope.Engine]) -> None:
    for name in RECORDING, DIGESTS:
        kvscope.testing.assert_clean(engines[name])
        assert any(engines[name].trace.events("digest")) == (name == DIGESTS)
    assert not any(engines[BARE].trace.events("step"))


def recording_rows(times: Times, case: str, goals: Sequence[str] = ("", "")) -> list[Row]:
    return [
        times.row(name.capitalize(), case, name, BARE, note=times.spread(name, BARE), goal=goal)
        for name, goal in zip((RECORDING, DIGESTS), goals, strict=True)
    ]


def generate(model: Any, waves: Waves) -> Replies:
    """One batch a wave, padded on the left."""
    replies = []
    for wave in waves:
        width = max(len(job.prompt) for job in wave)
        tokens = torch.tensor([[-1] * (width - len(job.prompt)) + job.prompt for job in wave])
        output = model.generate(
            tokens.clamp(min=0).to(model.device),
            attention_mask=(tokens >= 0).long().to(model.device),
            max_new_tokens=max(job.max_tokens for job in wave),
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        replies += [row[width:][: job.max_tokens] for row, job in zip(output.tolist(), wave, strict=True)]
        yield
    return replies


def agreeing(waves: Waves) -> Callable[[str, list[list[int]]], bool]:
    """In float32, every contender must give the very same tokens in every round."""
    lengths, seen = [job.max_tokens for wave in waves for job in wave], []

    def right(_: str, replies: list[list[int]]) -> bool:
        seen.append(replies)
        return list(map(len, replies)) == lengths and replies == seen[0]

    return right
