"""The runs that an exercise is judged on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any

from kvscope.cases import CASES
from kvscope.cases.case import run_to_end
from kvscope.engine.engine import Engine
from kvscope.engine.models import language
from kvscope.trace import Trace

Prompts = Mapping[str, str]


def serve(prompts: Prompts, options: dict[str, Any]) -> Trace:
    """All arrive at once, but for the first `alone`, each of which is served before the next comes."""
    alone = options.pop("alone", 0)
    engine = Engine(**options)
    for number, (name, prompt) in enumerate(prompts.items()):
        engine.submit(prompt, name=name, max_tokens=7)
        if number < alone:
            engine.run()
    return run_to_end(engine)


@dataclass(frozen=True)
class Trial:
    about: str
    prompts: Prompts
    options: Mapping[str, Any]
    drive: Callable[[Prompts, dict[str, Any]], Trace] = serve

    def run(self, parts: Iterable[type] = (), **settings: Any) -> Trace:
        # On the CPU queues, so that a verdict is the same on every laptop.
        return self.drive(self.prompts, {**self.options, "device": "cpu", **settings, "parts": list(parts)})

    @cached_property
    def reference(self) -> Trace:
        """The same run on the correct engine."""
        return self.run()


def visits(names: Iterable[str], question: Callable[[], str] = lambda: language.QUESTIONS[0]) -> Prompts:
    """A request for each name. Whoever comes again is "alice-2", and has the same secret."""
    prompts: dict[str, str] = {}
    for name in names:
        number = language.NAMES.index(name)
        secret = f"{language.ADJECTIVES[number]} {language.ANIMALS[number]}"
        earlier = sum(other.partition("-")[0] == name for other in prompts)
        key = f"{name}-{earlier + 1}" if earlier else name
        prompts[key] = f"I am {name}. {language.SECRET.format(secret)} {question()}"
    return prompts


def crowd(seed: int, requests: int = 8, people: int = 3) -> Prompts:
    """A few people who keep coming back, with prompts that part in the middle of a block."""
    random = Random(seed)
    names = random.choices(language.NAMES[:people], k=requests)
    return visits(names, lambda: random.choice(language.QUESTIONS))


def orders(about: str, prompts: Prompts, options: Mapping[str, Any], seeds: int = 2) -> list[Trial]:
    """One workload, with each copy stream as late as it can be, and under some drawn orders."""
    late = [
        Trial(f"{about}, with a slow {stream} stream", prompts, {**options, "delay": stream})
        for stream in ("onboard", "offload")
    ]
    drawn = [Trial(f"{about}, with seed {seed}", prompts, {**options, "seed": seed}) for seed in range(seeds)]
    return [*drawn, *late]


def hand_over(layout: str, size: int, blocks: int, tokens: int = 21) -> Trial:
    """One engine prefills, and another decodes from what a connector carried over."""
    case = CASES["connector-layout"]
    assert case.drive
    options = {"layout": layout, "block_size": size, "device_blocks": blocks, "host_blocks": blocks + 2}
    about = f"{tokens} tokens handed over, from an {layout} pool of {blocks + 2} blocks of {size}"
    return Trial(about, case.prompts, {**options, "tokens": tokens}, case.drive)
