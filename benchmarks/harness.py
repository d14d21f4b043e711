"""What every section shares: a row of figures, and timing in which contenders take turns."""

import gc
import json
import resource
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isgenerator
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

ROOT = Path(__file__).resolve().parents[1]
T = TypeVar("T")
Work = Callable[[], Any]


class Row(NamedTuple):
    """kvscope's figure, and its peer's from the same run."""

    what: str
    case: str
    ours: float
    theirs: float
    peer: str
    unit: str = "s"  # or "B", or a rate such as "tokens/s"
    note: str = ""
    goal: str = ""  # puts it in the table of goals
    interface: str = ""  # puts it in the table of features


class Took(NamedTuple):
    """The result of a contender that has a better clock than ours, such as a browser's or a GPU's."""

    seconds: float
    result: Any = None


class NotMeasured(Exception):
    """This machine lacks what the rest of a section needs."""


class Times(dict[str, list[float]]):
    """Each contender's seconds, round by round."""

    def median(self, name: str) -> float:
        return statistics.median(self[name])

    def row(self, what: str, case: str, ours: str, peer: str, **fields: Any) -> Row:
        return Row(what, case, self.median(ours), self.median(peer), peer, **fields)

    def rate(self, what: str, case: str, ours: str, peer: str, work: float, unit: str, **fields: Any) -> Row:
        return Row(what, case, work / self.median(ours), work / self.median(peer), peer, unit, **fields)

    def spread(self, ours: str, peer: str) -> str:
        ratios = [a / b for a, b in zip(self[ours], self[peer], strict=True)]
        return f"{min(ratios):.3f}–{max(ratios):.3f} in {len(ratios)} rounds" if len(ratios) > 1 else ""


@dataclass
class Run:
    """One section's options, and where its results go."""

    folder: Path  # for scratch files
    quick: bool = False
    mooncake: Path | None = None
    vllm: Path | None = None

    def size(self, real: T, toy: T) -> T:
        return toy if self.quick else real

    def race(
        self,
        contenders: Mapping[str, Work],
        right: Callable[[str, Any], object],
        *,
        rounds: int = 5,
        seconds: float = float("inf"),
        warm: bool = False,
    ) -> Times:
        """Time each contender once a round, for `rounds` or until the next round would pass `seconds`.

        A contender that is a generator gives up its turn at each `yield`, so that slow drift hits all alike.
        `right(name, result)` judges every result, untimed. With `warm`, a first round is not counted.
        """
        if warm and not self.quick:
            _round(contenders, right, 0)
        times, began = Times({name: [] for name in contenders}), perf_counter()
        for number in range(self.size(rounds, 1)):
            for name, took in _round(contenders, right, number).items():
                times[name].append(took)
            if (perf_counter() - began) * (number + 2) / (number + 1) > seconds:
                break
        return times

    def add(self, *rows: Row) -> None:
        for row in rows:
            self._write("rows", row._asdict())

    @contextmanager
    def part(self, title: str) -> Iterator[None]:
        """A failure in here is reported, and what follows still runs."""
        try:
            yield
        except NotMeasured as reason:
            self._write("skips", str(reason))
        except Exception as error:
            traceback.print_exc()
            cause = traceback.format_exception_only(error)[0].splitlines()[0]
            self._write("failures", f"{title}: {cause[:200]}")

    def results(self, kind: str) -> list[Any]:
        """The "rows", "skips" or "failures" so far. They are in files, so they outlive a crash."""
        path = self.folder / f"{kind}.out"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def _write(self, kind: str, value: object) -> None:
        with (self.folder / f"{kind}.out").open("a") as file:
            print(json.dumps(value), file=file)


def _round(
    contenders: Mapping[str, Work], right: Callable[[str, Any], object], number: int
) -> dict[str, float]:
    seconds = dict.fromkeys(contenders, 0.0)
    waiting, started = list(contenders), {}
    while waiting:
        first = number % len(waiting)  # whoever goes first finds the caches coldest
        number += 1
        for name in waiting[first:] + waiting[:first]:
            began = perf_counter()
            try:
                result = next(started[name]) if name in started else contenders[name]()
                finished = name not in started and not isgenerator(result)
            except StopIteration as end:
                result, finished = end.value, True
            took = perf_counter() - began
            if isinstance(result, Took):
                took, result = result
            seconds[name] += took
            if finished:
                waiting.remove(name)
                if not right(name, result):
                    raise AssertionError(f"{name} gave a wrong result")
                del result
                if took > 0.1:
                    gc.collect()  # or the next contender pays for freeing what this one left
            else:
                started.setdefault(name, result)
    return seconds


def timed(work: Work) -> Took:
    began = perf_counter()
    result = work()
    return Took(perf_counter() - began, result)


def mean_of_ten(work: Callable[[], Took]) -> Took:
    """For a tenth of the work. One short run would slip between the disturbances that a long one meets."""
    runs = [work() for _ in range(10)]
    return Took(statistics.mean(took.seconds for took in runs), runs[-1].result)


def process() -> ProcessPoolExecutor:
    """A new process that shares nothing with this one."""
    return ProcessPoolExecutor(1, get_context("spawn"))


def peak_bytes() -> int:
    """The most memory that this process has had resident."""
    if sys.platform == "linux":  # where getrusage would also count the parent, as it was at the fork
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
