"""Each pipeline stage acts on its own cache's timing, so the trees drift until the batches differ."""

from collections.abc import Mapping
from itertools import groupby
from tempfile import TemporaryDirectory
from typing import Any

from kvscope.cases.case import Case, Variant, bug_raised
from kvscope.engine.models import language, secret_answer, secret_prompt
from kvscope.engine.pipeline.agreement import AgreedStorage, AgreedTiers
from kvscope.engine.pipeline.pipeline import Pipeline
from kvscope.engine.pipeline.ranks import RankError
from kvscope.engine.request import Request
from kvscope.trace import Trace


class OwnPrefetch(AgreedStorage):
    def prefetched_length(self, request: Request, ready: int | None) -> int | None:
        """How many tokens the next request takes, given that `ready` are here. None keeps it waiting."""
        return ready


class OwnWritesAndPrefetch(OwnPrefetch):
    def finished_writes(self, ready: int) -> int:
        """How many writes this step consumes, given that `ready` have finished here."""
        return ready


class OwnCapacity(AgreedTiers):
    def capacity(self, blocks: int) -> int:
        """How many host blocks this stage uses, given that it has `blocks`."""
        return blocks


def conversations() -> dict[str, str]:
    """Five clients, three rounds. Each turn repeats the conversation so far, as a chat does."""
    secrets = {
        "alice": "red fox",
        "bob": "blue owl",
        "carol": "shy yak",
        "dave": "gold cat",
        "erin": "wild crab",
    }
    turns = {
        name: secret_prompt(name, secret, system=language.SYSTEM[number : number + 2])
        for number, (name, secret) in enumerate(secrets.items())
    }
    prompts: dict[str, str] = {}
    for number in (1, 2, 3):
        prompts |= {f"{name}-{number}": prompt for name, prompt in turns.items()}
        # Whoever spoke last comes first, and runs from the device while the next one's prefetch times out.
        turns = {
            name: f"{turns[name]}{secret_answer(secrets[name])} {language.FOLLOW_UPS[0]}"
            for name in reversed(turns)
        }
    return prompts


def converse(prompts: Mapping[str, str], options: dict[str, Any]) -> Trace:
    """Two stages serve the prompts round by round. The number that ends a name is its round."""

    def wave(name: str) -> str:
        number = name.rpartition("-")[2]
        return name if number == "1" else number  # clients join one by one

    if "host_blocks" in options:
        del options["host_bytes"]
    with (
        TemporaryDirectory(prefix="kvscope-") as folder,
        Pipeline(**{"storage": folder, **options}) as pipeline,
    ):
        try:
            for _, group in groupby(prompts, key=wave):
                names = list(group)
                pipeline.generate([prompts[name] for name in names], names=names, max_tokens=7)
        except RankError as error:
            if not bug_raised(error.trace):
                raise
    return pipeline.trace


CASE = Case(
    name="pipeline-drift",
    summary="two stages' reuse trees drift apart, until the second gets a batch that it did not plan",
    report="https://github.com/sgl-project/sglang/issues/20529",
    prompts=conversations(),
    options={
        "block_size": 4,
        "device_blocks": 14,
        "host_bytes": 24 * 1024,  # 12 blocks of two layers
        "prefetch": "timeout",
        # Both count steps, so that the seed alone decides which stage is late.
        "prefetch_timeout": 3,
        "storage_latency": 0.7,
    },
    variants={
        "broken": Variant(
            "each stage goes by its own finished writes and prefetches", (OwnWritesAndPrefetch,)
        ),
        "fixed": Variant("the engine as it is: the stages agree on writes, prefetched lengths and capacity"),
        "host-sync-only": Variant(
            "the stages agree on finished writes, and each still takes what it has prefetched", (OwnPrefetch,)
        ),
        "unequal-capacity": Variant(
            "one byte budget buys a stage of three layers fewer blocks than a stage of one",
            (OwnCapacity,),
            {"split": (3, 1)},
        ),
    },
    drive=converse,
    pipelined=True,
)
