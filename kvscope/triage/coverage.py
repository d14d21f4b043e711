"""What a hunt's workloads made the engine do, counted from their traces."""

import re
from collections import Counter
from collections.abc import Iterator
from textwrap import fill

from kvscope.analysis.words import count, listing
from kvscope.log import events
from kvscope.triage.trials import Trial
from kvscope.triage.workloads import Poison

PATHS = (
    *("requests", "device hits", "host hits", "storage hits", "partial hits"),
    *("offloads", "device evictions", "host evictions", "preemptions", "aborts", "hand-offs"),
    *("salted requests", "runs with a delayed stream", "runs with poisoned blocks", "replies compared"),
)


class Coverage:
    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(PATHS, 0))
        self.gaps: Counter[str] = Counter()
        """What could not be run or judged, by the first reason given."""
        self.not_observed: list[str] | None = None
        """What no run's trace gave the checks the means to see."""

    def add(self, trial: Trial) -> None:
        for gap, times in trial.gaps.items():
            what = gap.partition(" (")[0]
            self.gaps[next((known for known in self.gaps if known.startswith(what)), gap)] += times
        if trial.trace:
            self.counts.update(_paths(trial))
            self.counts["replies compared"] += trial.compared
            notes = trial.trace.check().not_observed
            self.not_observed = [n for n in notes if self.not_observed is None or n in self.not_observed]

    def __str__(self) -> str:
        reached = [count(times, _singular(path), path) for path, times in self.counts.items() if times]
        never = [path for path, times in self.counts.items() if not times]
        lines = [f"Covered: {', '.join(reached) or 'nothing'}."]
        lines += [f"Never reached: {listing(never, len(never))}."] * bool(never)
        lines += [
            f"{times:,} times, {gap}." if times > 1 else f"Once, {gap}." for gap, times in self.gaps.items()
        ]
        lines += [f"Not observed: {note}" for note in self.not_observed or ()]
        return "\n".join(map(paragraph, lines))


def paragraph(text: str) -> str:
    return fill(text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _singular(path: str) -> str:
    return re.sub(r"s\b", "", path, count=1).replace("replie", "reply")


def _paths(trial: Trial) -> Iterator[str]:
    for request in trial.workload.requests:
        yield from ["requests", *["hand-offs"] * request.handed, *["salted requests"] * bool(request.salt)]
    if trial.workload.options.get("delay"):
        yield "runs with a delayed stream"
    if Poison() in trial.workload.actions:
        yield "runs with poisoned blocks"
    tiers: dict[str, str] = {}
    for event in trial.trace or ():
        match event:
            case events.Pool():
                tiers[event.pool] = event.tier
            case events.Lookup():
                yield from {f"{tiers[pool]} hits" for pool in event.hits}
                yield from ["partial hits"] * bool(event.partial_tokens)
            case events.Copy() if (tiers[event.src], tiers[event.dst]) == ("device", "host"):
                yield "offloads"
            case events.Evict():
                yield f"{tiers[event.pool]} evictions"
            case events.Preempt():
                yield "preemptions"
            case events.Finish(reason="abort"):
                yield "aborts"
            case events.Config() if event.settings["delay"] and "delay" not in trial.workload.options:
                yield from ["runs with a delayed stream"] * (not event.rank)
