"""Printing: the machine, then tables in Markdown."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from benchmarks.goals import GOALS, Goal
from benchmarks.harness import Row

INTERFACES = ("API", "CLI", "notebook")
PACKAGES = ("kvscope", "torch", "triton", "transformers", "jupyterlab", "plotly")


class Section(NamedTuple):
    rows: list[Row]
    skips: list[str]
    failures: list[str]
    seconds: float


def machine(vllm: Path | None) -> dict[str, str]:
    def said(*command: str) -> str:
        if not shutil.which(command[0]):
            return ""
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    named = re.search(r"Model name:\s*(.+)", said("lscpu"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    installed = [found for name in PACKAGES for found in list(distributions(name=name))[:1]]
    installed += distributions(name="vllm", path=[str(vllm)]) if vllm else ()
    return {
        "CPU": f"{named[1] if named else platform.machine()}, {cores} cores, {memory / 2**30:.0f} GiB",
        "GPU": said("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").partition("\n")[0] or "none",
        "Load at the start": f"{os.getloadavg()[0]:.1f}",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "not set"),
        "Python": f"{platform.python_version()} on {platform.system()}",
        "Packages": ", ".join(f"{found.name} {found.version}" for found in installed),
        "Browser": said("chromium", "--version") or "not named",
    }


def figure(value: float, unit: str) -> str:
    """Three digits, under the prefix that suits."""
    if unit == "s":
        prefixes = {"": 1.0, "m": 1e-3, "µ": 1e-6}
    else:
        prefixes = {"G": 1e9, "M": 1e6, "k": 1e3, "": 1.0} if unit.startswith("B") else {"": 1.0}
    prefix = next((name for name, scale in prefixes.items() if value >= scale), list(prefixes)[-1])
    return f"{_digits(value / prefixes[prefix])} {prefix}{unit}"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _ratio(ratio: float, unit: str, speed: bool = False) -> str:
    # A cost of a few per cent needs a fourth digit.
    number = f"{ratio:.3f}" if 0.9 < ratio < 1.25 else _digits(ratio)
    return f"{number}× the {'speed' if speed or '/' in unit else 'time' if unit == 's' else 'bytes'}"


def _aim(goal: Goal) -> str:
    return {
        "speed": f"at least {goal.bound:g}×",
        "cost": f"at most {goal.bound:g}×",
        "under": f"under {figure(goal.bound, 'B').replace('.00', '')}",
        "reported": "none",
    }[goal.kind]


def _table(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(heads), "|" + "---|" * len(heads), *map(line, lines)])


def _why_not(name: str, section: Section | None) -> str:
    if section is None:
        return f"not measured: `{name}` was not run"
    if section.skips and not section.failures:
        return f"not measured: {'; '.join(dict.fromkeys(section.skips))}"
    return f"not measured: `{name}` failed"


def goals(rows: list[Row], sections: Mapping[str, Section], quick: bool) -> Iterator[Sequence[str]]:
    for key, goal in GOALS.items():
        found = [row for row in rows if row.goal == key]
        if not found:
            yield (
                goal.what,
                "",
                goal.peer,
                "",
                "",
                _aim(goal),
                _why_not(goal.section, sections.get(goal.section)),
            )
        for row in found:
            verdict = "reported" if goal.kind == "reported" else "met" if goal.met(row) else "**missed**"
            ratio = _ratio(goal.ratio(row), row.unit, goal.kind == "speed")
            yield (
                f"{goal.what}: {row.case}",
                figure(row.ours, row.unit),
                goal.peer,
                figure(row.theirs, row.unit),
                f"{ratio} ({row.note})" if row.note else ratio,
                _aim(goal),
                "toy size" if quick else verdict,
            )


def features(rows: list[Row]) -> Iterator[Sequence[str]]:
    cells: dict[tuple[str, str, str], dict[str, str]] = {}
    for row in rows:
        if row.interface:
            text = f"{figure(row.ours, 's')} ({_digits(row.ours / row.theirs)} × {figure(row.theirs, 's')})"
            cells.setdefault((row.what, row.case, row.peer), {})[row.interface] = text
    order = [head[0] for head in cells]
    for head in sorted(cells, key=lambda head: order.index(head[0])):
        yield *head, *(cells[head].get(interface, "–") for interface in INTERFACES)


def details(rows: list[Row]) -> Iterator[Sequence[str]]:
    for row in rows:
        if not row.goal and not row.interface:
            ours, theirs = figure(row.ours, row.unit), figure(row.theirs, row.unit)
            yield (
                row.what,
                row.case,
                ours,
                row.peer,
                theirs,
                _ratio(row.ours / row.theirs, row.unit),
                row.note,
            )


def tables(sections: Mapping[str, Section], quick: bool) -> str:
    rows = [row for section in sections.values() for row in section.rows]
    outcomes = [(name, f"{section.seconds:.0f} s", _outcome(section)) for name, section in sections.items()]
    parts = {
        "Goals": (
            ("what", "kvscope", "peer or ceiling", "its figure", "ratio", "goal", "result"),
            list(goals(rows, sections, quick)),
        ),
        "Features": (("feature", "input", "peer or floor", *INTERFACES), list(features(rows))),
        "Details": (("what", "case", "figure", "beside", "its figure", "ratio", "note"), list(details(rows))),
        "Sections": (("section", "took", "outcome"), outcomes),
    }
    return "\n\n".join(f"## {title}\n\n{_table(*table)}" for title, table in parts.items() if table[1])


def _outcome(section: Section) -> str:
    said = [f"**failed**: {failure}" for failure in section.failures]
    said += [
        f"not measured{' in full' * bool(section.rows)}: {skip}" for skip in dict.fromkeys(section.skips)
    ]
    return "; ".join(said) or "ran"
