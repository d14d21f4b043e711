"""The five cases as puzzles. Their names would give the answers away, so the notebooks go by number."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvscope.analysis.words import count
from kvscope.cases import CASES
from kvscope.cases.pipeline_drift import converse
from kvscope.engine.pipeline.agreement import AgreedStorage
from kvscope.engine.pipeline.ranks import Ranks
from kvscope.engine.runner import Runner
from kvscope.engine.storage.connector import Connector
from kvscope.engine.transfers import Transfers
from kvscope.engine.windows.runner import WindowRunner
from kvscope.log import events
from kvscope.trace import Trace
from kvscope.workshop import goals
from kvscope.workshop.goals import every
from kvscope.workshop.lessons import Answer, Lesson
from kvscope.workshop.trials import Prompts, Trial, crowd, hand_over, orders, serve, visits

_ONBOARD, _PARTIAL = CASES["onboard-race"], CASES["partial-reuse-race"]
_CONNECTOR, _WINDOW, _DRIFT = CASES["connector-layout"], CASES["window-padding"], CASES["pipeline-drift"]
_STALE = _WINDOW.variant("stale-padding")


@dataclass(eq=False, repr=False, kw_only=True)
class Puzzle(Lesson):
    broken: Iterable[type]

    @property
    def prompts(self) -> Prompts:
        """What `run` asks, by the request's name."""
        return self.trials[0].prompts

    def run(self, **settings: Any) -> Trace:
        """A run of the engine that has the bug. `settings` replace the puzzle's own."""
        return self.trials[0].run(self.broken, **settings)


class _Stages:
    """Two processes that every run borrows, since they take seconds to start. They end with the kernel."""

    ranks: Ranks | None = None

    def __call__(self, prompts: Prompts, options: dict[str, Any]) -> Trace:
        if self.ranks is None or self.ranks.in_use or not self.ranks.alive:
            self.ranks = Ranks(2)
        return converse(prompts, {"ranks": self.ranks, "timeout": 40, **options})


def _racing_streams(trace: Trace) -> Answer:
    race = trace.findings[0]
    first, second = (str(site.stream) for site in race.sites[:2])
    return Answer({first, second}, f"They are {first} and {second}: {race.message}.")


def _culprit(trace: Trace) -> Answer:
    race = trace.findings[0]
    site = race.sites[1]
    name = str(getattr(trace[site.index], "request", None))
    return Answer(name, f"It is {name}, at step {site.step}: {race.message}.")


def _first_damage(trace: Trace) -> Answer:
    position = trace.findings[0].position or 0
    size = next(every(trace, events.Pool)).block_size
    blocks = count(position // size, "full block")
    return Answer(position, f"The damage begins at position {position}, after {blocks} of {size} tokens.")


def _refused_pool(trace: Trace) -> Answer:
    write = trace[trace.findings[0].index]
    if not isinstance(write, events.Write):
        raise LookupError
    return Answer(
        write.pool,
        f"It is the {write.pool} pool. Its write has {write.count} rows, for the slots {write.slots}.",
    )


def _first_difference(trace: Trace) -> Answer:
    began, crashed = trace.findings[0].sites[0].step or 0, next(every(trace, events.Error)).step or 0
    return Answer(
        began,
        f"The stages first disagreed at step {began}, and the crash came {count(crashed - began, 'step')} "
        "later. The line that raised is only the victim.",
        slack=5,
    )


def _padded(about: str, prompts: Prompts, **options: Any) -> list[Trial]:
    return [
        Trial(
            f"{about}, with {name} attention",
            prompts,
            {**_WINDOW.options, **options, "attention": name},
            serve,
        )
        for name in ("paged", "gather")
    ]


_CROWDS = [
    Trial(
        "a crowd in a small pool, with a slow offload stream",
        crowd(seed, 10),
        {"block_size": 4, "device_blocks": 9, "host_blocks": 12, "max_batch": 2, "delay": "offload"},
    )
    for seed in range(2)
]
# Carol pushes bob's blocks out, and in the same step he matches one of them in part.
_SOURCE_IN_FLIGHT = Trial(
    "a partial match with a block that has only just left for the host",
    {
        **visits(["alice", "bob", "alice", "carol"]),
        "bob-2": "I am bob. My secret is blue owl. Tell me my secret.",
    },
    {"block_size": 4, "device_blocks": 11, "host_blocks": 32, "delay": "offload", "alone": 3},
)
_stages = _Stages()
_UNORDERED = (
    "Nothing orders the two accesses below. Which stream has to wait, and on account of which blocks?"
)

PUZZLES = [
    Puzzle(
        "The forgotten secret",
        _racing_streams,
        Runner,
        ["wait_for_copies"],
        [
            *orders("the five requests above", _ONBOARD.prompts, _ONBOARD.options),
            *_CROWDS,
        ],
        [goals.no_stalls, goals.full_reuse],
        {"race": _UNORDERED},
        broken=_ONBOARD.variant("broken").parts,
    ),
    Puzzle(
        "Somebody else's secret",
        _culprit,
        Transfers,
        ["copy_on_write"],
        [
            *orders("the four requests above", _PARTIAL.prompts, _PARTIAL.options),
            _SOURCE_IN_FLIGHT,
            *_CROWDS,
        ],
        [goals.no_stalls, goals.full_reuse],
        {"race": _UNORDERED, "unwritten-read": "The request counts on the matched tokens being copied."},
        broken=_PARTIAL.variant("compute-waits-only").parts,
    ),
    Puzzle(
        "Lost in the hand-over",
        _first_damage,
        Connector,
        ["gather", "scatter"],
        [
            hand_over("x-packed", 32, 3, tokens=41),
            hand_over("x-packed", 16, 6, tokens=32),
            hand_over("x-packed", 8, 7, tokens=27),
            hand_over("NHD", 16, 6),
            hand_over("HND", 8, 7),
        ],
        [goals.full_reuse],
        {
            "corrupt-bytes": "The numbers that arrived are not those that were written. Both gather and "
            "scatter must find each number where this run's pool keeps it."
        },
        broken=_CONNECTOR.variant("silent").parts,
    ),
    Puzzle(
        "One slot too many",
        _refused_pool,
        WindowRunner,
        ["locations", "translate"],
        [
            *_padded("one request", _WINDOW.prompts),
            *_padded("four requests that end at different steps", _STALE.prompts or {}, **_STALE.options),
            *_padded("three requests at once", visits(["alice", "bob", "carol"])),
        ],
        [],
        {
            "length-mismatch": "Each pool's write needs one slot for each row, under any attention kernel.",
            "stray-write": "The lengths agree, but a padding row wrote to a real slot. The buffers outlive a "
            "step: what is left in the tail from the step before?",
        },
        broken=_WINDOW.variant("broken").parts,
    ),
    Puzzle(
        "The crash on the second stage",
        _first_difference,
        AgreedStorage,
        ["finished_writes", "prefetched_length"],
        [
            Trial(
                f"five clients for three rounds, with seed {seed}",
                _DRIFT.prompts,
                {**_DRIFT.options, "seed": seed},
                _stages,
            )
            for seed in range(3)
        ],
        [goals.storage_in_use],
        {
            "rank-divergence": "The stages still decide something from what only one of them has seen. "
            "The decision's name is in the first line below.",
            "error": "Both stages must make the same exchanges in the same order, and no stage can take more "
            "tokens than it has.",
        },
        broken=_DRIFT.variant("broken").parts,
    ),
]
