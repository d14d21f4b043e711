"""vLLM's real scheduler under load, with made-up workers. It runs in vLLM's environment."""

from collections.abc import Callable
from contextlib import nullcontext
from random import Random
from typing import Any

from vllm.plugins import load_general_plugins
from vllm_rig import Rig

import kvscope

load_general_plugins()  # as an engine does; this is where `kvscope record` comes in


def busy(running: int, prompt: int, reply: int, steps: int, **setup: Any) -> tuple[Rig, Callable[[], None]]:
    """A rig, and a step that keeps `running` requests going. Half of each prompt is shared."""
    rig = Rig(blocks=running * (prompt + reply) // 16 + 1, seqs=running, budget=8192, **setup)
    rig.sample, chance = lambda output, name: [11], Random(0)
    shared = chance.choices(range(50_000), k=prompt // 2)
    count = running * (3 + 2 * steps // reply)
    prompts = [shared + chance.choices(range(50_000), k=prompt // 2) for _ in range(count)]

    def step() -> None:
        while len(rig.scheduler.requests) < running:
            # The first requests end at different steps, and so all later ones do.
            length = chance.randint(1, reply) if count - len(prompts) < running else reply
            rig.add(f"r{len(prompts)}", prompts.pop(), length)
        rig.step()

    return rig, step


def recording(engine: Any, path: Any) -> Any:
    return kvscope.attach(engine, path) if path else nullcontext()


def serve(steps: int, path: str | None = None) -> int:
    """Returns how many tokens were generated."""
    rig, step = busy(64, 256, 128, steps)
    with recording(rig.scheduler, path):
        for _ in range(steps):
            step()
    return sum(map(len, rig.replies.values()))


def is_whole(path: Any, steps: int) -> bool:
    trace = kvscope.load(path)
    kvscope.testing.assert_clean(trace)
    return len(list(trace.events("step"))) >= steps
