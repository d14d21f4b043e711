"""Random workloads that press on a cache. Each has its own mix of features, so that none masks another."""

from contextlib import suppress
from random import Random
from typing import Any

import msgspec

from kvscope.engine.models import language
from kvscope.engine.streams import STREAMS
from kvscope.engine.windows import split
from kvscope.triage.factories import STORAGE_KNOBS, Factory
from kvscope.triage.reference import Reference
from kvscope.triage.workloads import Abort, Action, Poison, Run, Step, Submit, Workload

LAYOUTS = ("NHD", "HND", "fused", "x-packed")
LONGEST = 2048  # positions in a request, however large the pool and the model
# What may follow a submission: one at a time, all at once, in bursts, or staggered.
ARRIVALS: list[list[Action | None]] = [
    [Run()],
    [Run()],
    [None],
    [None, None, Run()],
    [None, Step(1), Step(3), Run()],
]


class Draw:
    """One workload, which follows from `rng` alone."""

    def __init__(self, rng: Random, factory: Factory, reference: Reference) -> None:
        self.rng = rng
        self.factory = factory
        self.reference = reference
        self.encode = factory.model.tokenizer.encode
        style = rng.random()
        self.crowded = style < 0.25
        """Many requests run at once and end at different steps, so that batches shrink and are padded."""
        self.churning = style > 0.7
        """A few prompts take turns in a pool with room for one, so that most steps copy both ways."""
        self.options = self._options()
        self.settings = settings = msgspec.structs.replace(factory.settings, **self.options)
        self.size = settings.block_size

        network = factory.model.network
        room = min(settings.device_blocks * self.size, network.max_positions, LONGEST)
        if factory.hybrid:
            blocks = split.window_blocks(settings, network.windows)
            room = room if blocks >= split.span(network.windows, self.size) else min(room, blocks * self.size)
        # A pool that cannot be made small takes long prompts to fill.
        fill = "device_blocks" not in self.options and not self.crowded
        fill = fill and (self.churning or rng.random() < 0.7)
        self.longest = max(1, room // rng.choice([1, 1, 2])) if fill else min(room, self.span * self.size)

    def workload(self, most: int, most_cheap: int) -> Workload:
        """With up to `most` requests, or `most_cheap` if each takes one short step."""
        if self.churning:
            return self._churn(most_cheap if "device_blocks" in self.options else most)
        rng, settings = self.rng, self.settings
        stagger = rng.choice(ARRIVALS)
        aborts, poisons, salts = (rng.choice([0, 0, share]) for share in (0.3, 0.3, 0.4))
        hands = rng.choice([0, 0.5, 1]) if settings.storage and settings.partial_reuse else 0
        reuse = rng.choice([0.3, 0.5, 0.5, 0.7])
        replies = rng.choice([[1], [1, 2, 3], [7], [1, 2, 5, 7, 12], [min(self.size + 2, 20)]])
        if self.crowded:
            stagger, replies = [None, None, None, Step(1)], [2, 3, 4, 5, 6, 8]
            self.longest = min(self.longest, rng.choice([self.longest, 2 * self.size + 8]))

        requests: list[Submit] = []
        actions: list[Action] = [Poison()] if poisons else []
        for number in range(most if self.crowded else rng.randint(min(3, most), most)):
            old = None
            if requests and rng.random() < reuse:  # the older it is, the likelier it has left the device
                old = requests[min(rng.randrange(number), rng.randrange(number))]
            max_tokens = min(rng.choice(replies), max(1, self.longest // 2))
            limit = self.longest + 1 - max_tokens
            prompt = (self._related(old, limit) if old else self._fresh(self._length(limit)))[:limit]
            salt = rng.choice([None, "a", "b"]) if rng.random() < salts else old.salt if old else None
            endless = self.crowded or rng.random() < 0.5
            request = Submit(f"r{number}", prompt, max_tokens, endless, salt, rng.random() < hands)
            requests.append(request)
            actions.append(request)
            if rng.random() < aborts:
                actions += [Step(rng.randint(1, 3)), Abort(rng.choice(requests[-2:]).name)]
            if pause := rng.choice(stagger):
                actions.append(pause)
            if rng.random() < poisons:
                actions.append(Poison())
        return Workload(self.options, ()).doing([*actions, Run()])

    def _churn(self, count: int) -> Workload:
        rng, longest = self.rng, self.longest
        prompts = [self._fresh(longest) for _ in range(rng.randint(3, 4))]
        pause = rng.choice([[], [], [Run()]])
        salts: list[str | None] = [None, None, "a"] if rng.randrange(3) == 2 else [None]
        actions: list[Action] = []
        for number in range(count):
            prompt = rng.choice(prompts)
            if rng.random() < 0.4:
                prompt = prompt[: rng.randint(1, longest)] + self._fresh(longest)
            prompt = prompt[: rng.randint(longest // 2 + 1, longest)]
            actions += [Submit(f"r{number}", prompt, salt=rng.choice(salts)), *pause]
        return Workload(self.options, ()).doing([*actions, Run()])

    def _options(self) -> dict[str, Any]:
        rng, factory, base = self.rng, self.factory, self.factory.settings
        size = rng.choice([1, 2, 2, 3, 4, 4, 4, 8, 16]) if "block_size" in factory.free else base.block_size
        windows = factory.model.network.windows
        window = split.span(windows, size) if any(windows) else 0
        # The blocks of the longest request. Some outgrow the window, and some hold a whole secret.
        self.span = span = rng.randint(2, 5) + rng.choice([0, 0, 16 // size, min(window, 64)])
        blocks = span + rng.choice([0, 1, 1, 2, rng.randint(0, span), span, 8 * span])
        many = rng.choice([1, 2, 4, 4, 8]) if self.crowded else 1
        blocks *= many
        stored = factory.stored
        if "storage" in factory.free:
            stored = rng.random() < (0.8 if factory.stores_differently else 0.15)
        options: dict[str, Any] = {
            "block_size": size,
            "device_blocks": blocks,
            "host_blocks": rng.choice(
                [int(stored), rng.randint(1, blocks), *(n * blocks for n in (1, 2, 3, 8))]
            ),
            "window_blocks": many * min(window, span) + rng.choice([0, 1, 2, span, 8 * span]),
            "write_policy": rng.choice(["write-back", "write-through"]),
            "layout": rng.choice(LAYOUTS),
            "host_layout": rng.choice(LAYOUTS),
            "attention": rng.choice(["paged", "paged", "gather"]),
            "max_batch": rng.choice([4, 8, 16] if self.crowded else [1, 2, 3, 4, 8, 8]),
            "max_batch_tokens": rng.choice([rng.randint(2, 8), size + 1, 2 * size, 64, 64, 64]),
            "graphs": rng.random() < 0.8,
            "partial_reuse": rng.random() < 0.85,
            "seed": rng.randrange(1000),
            "delay": rng.choice([None, None, *STREAMS]),
            "storage": True,
            "storage_latency": rng.choice([0, 0, 1, 3]),  # in steps, so that the run repeats
            "prefetch": rng.choice(["wait", "wait", "best-effort", "timeout"]),
        }
        options["max_batch_tokens"] *= many
        if self.churning:
            self.span = rng.randint(2, 3)
            blocks = self.span + rng.randint(1, 2)
            options |= {"device_blocks": blocks, "host_blocks": blocks * rng.randint(1, 4)}
            options |= {"window_blocks": blocks, "max_batch_tokens": 64}
        if "device_blocks" not in factory.free:  # long prompts in small chunks take many steps
            options["max_batch_tokens"] *= max(1, base.device_blocks // blocks)
        return {
            name: value
            for name, value in options.items()
            if name in factory.free and (stored or name not in STORAGE_KNOBS)
        }

    def _length(self, limit: int) -> int:
        """Mostly at a block's edge or just beside it."""
        rng = self.rng
        length = rng.choice([limit, rng.randint(1, limit), rng.randint(-(-limit // 2), limit)])
        if rng.random() < 0.6:
            length = round(length / self.size) * self.size + rng.choice([-1, 0, 1])
        return max(1, min(length, limit))

    def _fresh(self, length: int) -> tuple[int, ...]:
        """A prompt that asks for a secret if there is room, since wrong KV then changes the reply."""
        rng = self.rng
        secret = f"{rng.choice(language.ADJECTIVES)} {rng.choice(language.ANIMALS)}"
        name = rng.choice(language.NAMES)
        body = self.encode(" " + language.secret_prompt(name, secret))
        if length <= len(body):
            return tuple(self.encode(f" {name} {secret}") + body)[:length]
        lead = self.encode(" ".join(rng.sample(language.SYSTEM, 3)))
        if length - len(body) > len(lead):  # one word many times, which a test can spell in few characters
            lead = self.encode(" " + rng.choice(language.ANIMALS))[-1:] * length
        return tuple(lead[: length - len(body)] + body)

    def _related(self, old: Submit, limit: int) -> tuple[int, ...]:
        """The same prompt, a part of it, a branch from it, or the conversation's next turn."""
        rng, kind = self.rng, self.rng.choice(["same", "same", "part", "branch", "branch", "turn"])
        if kind == "turn":
            with suppress(Exception):  # a trial reports that the reference fails
                (reply,) = self.reference.replies([old])
                return (*old.prompt, *reply, *self.encode(" " + rng.choice(language.FOLLOW_UPS)))
        if kind in ("same", "turn"):
            return old.prompt
        shared = old.prompt[: self._length(len(old.prompt))]
        return shared if kind == "part" else shared + self._fresh(self._length(max(1, limit - len(shared))))
