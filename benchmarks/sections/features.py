"""The features that read a file, and `lab --check`."""

import shutil
from pathlib import Path

import kvscope
from benchmarks.harness import Run
from benchmarks.interfaces import Cell, Feature, Floor, kernel, time_feature
from benchmarks.logs import Workload, parse, write_log
from benchmarks.prompts import possible_hits, write_requests

SETUP = """
import kvscope
from pathlib import Path
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace as Perfetto
"""
# Spelled out, so that the subprocess imports nothing else.
ONCE = Floor("`json.loads`", "sum(1 for _ in map(json.loads, open(path))) == lines", "import json")
TWICE = ONCE._replace(title="`json.loads` of both", code=f"{ONCE.code} and {ONCE.code}")

QUESTIONS = [
    Feature(
        "check",
        "kvscope.load(path).check()",
        "not result.findings and result.summary['events'] == lines",
        ONCE,
        ["check", "{path}"],
        "clean: ",
    ),
    Feature(
        "debug",
        "kvscope.debug(path)",
        "len(result.trace) == lines and result.sentence and not result.close()",
        ONCE,
    ),
    Feature(
        "compare",
        "kvscope.compare(path, path)",
        "result.verdict == 'same' and len(result.matched) == requests",
        TWICE,
        ["compare", "{path}", "{path}"],
        "same:",
    ),
    Feature("why", "kvscope.load(path).why(last, 0)", "result.verdict == 'own'", ONCE),
    Feature(
        "why_miss", "kvscope.load(path).why_miss(last)", "(result.hit, result.cause) == (0, 'tokens')", ONCE
    ),
    Feature("to_xarray", "kvscope.load(path).to_xarray()", "result.sizes['step'] >= steps", ONCE),
    Feature("merge", "kvscope.merge([path, twin])", "len(list(result.events('write'))) == 2 * writes", TWICE),
]
EXPORTS = {
    "html": "'mountSaved' in Path(out).read_text()",
    "md": "f'{lines:,} events' in Path(out).read_text()",
    "pftrace": "len(Perfetto.FromString(Path(out).read_bytes()).packet) > steps",
    "kvtrace": "len(list(kvscope.load(out).events('write'))) == writes",
    "jsonl": "len(list(kvscope.load(out).events('write'))) == writes",
}
REPLAY = Feature(
    "replay",
    "kvscope.replay.run(path)",
    "result.hit_blocks_by_tier['device'] == hits",
    ONCE,
    ["replay", "{path}", "--json"],
    '"device": {hits},',
)
LAB = Feature(
    "lab --check",
    "",
    "",
    Floor("`import torch`", "__import__('torch')"),
    ["lab", "--check", "{folder}"],
    "Ready.",
)


def on_a_log(run: Run, cell: Cell, events: int, small: bool) -> None:
    path = write_log(run.folder / "log.jsonl", Workload(events))
    trace = kvscope.load(path)
    writes = [event for _, event in trace.events("write")]
    names = {
        "path": str(path),
        "twin": str(shutil.copy(path, run.folder / "twin.jsonl")),
        "lines": events,
        "writes": len(writes),
        "steps": writes[-1].step,
        "last": writes[-1].request,
        "requests": len(list(trace.events("request"))),
    }
    case = f"{events:,} events"
    for feature in QUESTIONS:
        time_feature(run, cell, feature, case, SETUP, small=small, **names)
    for suffix, right in EXPORTS.items():
        command = ["export", "{path}", "-o", "{out}", "--force"]
        feature = Feature(f"export .{suffix}", "kvscope.export(path, out, force=True)", right, ONCE, command)
        out = str(run.folder / f"export.{suffix}")
        time_feature(run, cell, feature, case, SETUP, small=small, out=out, **names)


def on_requests(run: Run, cell: Cell, path: Path, small: bool) -> None:
    lines = parse(path)
    case = f"{lines:,} requests, {'from a file' if path == run.mooncake else 'made up'}"
    time_feature(
        run, cell, REPLAY, case, SETUP, small=small, path=str(path), lines=lines, hits=possible_hits(path)
    )


def measure(run: Run) -> None:
    with kernel(run) as cell:
        on_a_log(run, cell, run.size(1000, 300), small=True)
        on_requests(run, cell, write_requests(run.folder / "few.jsonl", 100), small=True)
        if not run.quick:
            on_a_log(run, cell, 50_000, small=False)
        if run.mooncake or not run.quick:
            many = run.mooncake or write_requests(run.folder / "many.jsonl", 12_000)
            on_requests(run, cell, many, small=False)
        time_feature(run, cell, LAB, "this machine", "", small=False, folder=str(run.folder / "notebooks"))
