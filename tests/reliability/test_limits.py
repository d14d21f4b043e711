"""A log that stands for too much is refused in one line, and takes no machine down. A real one is not."""

import json
import os
import struct
import subprocess
import sys
import zlib

import msgspec
import pytest
from reliability.costly import COSTLY, REAL, begin, everyone_syncs, on, pool, request, save

import kvscope
from kvscope.log import budget, chunks, events

CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import kvscope
from kvscope.cli import main

def ask(path):
    trace = kvscope.load(path)
    for question in (lambda: trace.why("r", 0), lambda: trace.why_miss("r"), lambda: trace.holders("p", 0),
                     lambda: kvscope.merge([trace, trace]), trace.to_xarray, trace.plot.occupancy):
        with contextlib.suppress(ValueError):
            question()

for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        if command[0] == "ask":
            with contextlib.suppress(kvscope.TraceError):
                ask(command[1])
        status = None if command[0] == "ask" else main(command)
    print(json.dumps([status, said.getvalue()]), flush=True)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")


def capped(*commands, scale="1"):
    """The exit status and the complaint of each command, run with 2 GiB of address space."""
    environment = os.environ | {budget.VARIABLE: scale, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(commands, default=str)],
        capture_output=True,
        text=True,
        env=environment,
        timeout=1200,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_refused(results, paths):
    for (status, said), path in zip(results, paths, strict=True):
        assert (status, said.count("\n")) == (2, 1), path
        assert said.startswith(f"kvscope: {path}: "), said
        assert budget.VARIABLE in said or "`blocks`" in said, said


def costly(folder, names=COSTLY):
    return [save(COSTLY[name](), folder / f"{name}.jsonl") for name in names]


def test_costly_logs_are_refused(tmp_path):
    """With a small budget, to be quick."""
    paths = costly(tmp_path)
    assert_refused(capped(*(["check", path] for path in paths), scale="0.02"), paths)


def test_ten_lines_are_refused_with_the_whole_budget(tmp_path):
    paths = costly(
        tmp_path, ["10^12 blocks", "large blocks, allocated", "large blocks, read", "stray writes"]
    )
    assert_refused(capped(*(["check", path] for path in paths)), paths)


@pytest.mark.full
def test_no_question_or_export_runs_away(tmp_path):
    paths = costly(tmp_path)
    capped(*(["ask", path] for path in paths), scale="0.02")
    exports = (["export", path, "-o", tmp_path / "out.html"] for path in paths)
    for status, said in capped(*exports, scale="0.02"):
        assert status == 2
        assert budget.VARIABLE in said or "`blocks`" in said
    assert not (tmp_path / "out.html").exists()


def test_what_real_engines_write_is_far_within_the_limits(tmp_path, full):
    names = REAL if full else ["the largest pool", "1,024 ranks"]
    paths = [save(REAL[name](), tmp_path / f"{name}.jsonl") for name in names]
    assert capped(*(["check", path] for path in paths)) == [[0, ""]] * len(paths)


def test_a_thousand_ranks_merge(tmp_path):
    logs = [[*begin(), on("read", slots=[0])] for _ in range(1024)]
    for line in everyone_syncs(1024):
        logs[line.get("rank", 0)].append(line | {"rank": 0})
    merged = kvscope.merge([save(log, tmp_path / f"{rank}.jsonl") for rank, log in enumerate(logs)])
    assert (merged.findings, merged.check().summary["reads"]) == ([], 1024)


def test_a_file_that_inflates_too_far_is_refused(tmp_path):
    body = zlib.compress(msgspec.msgpack.encode([{"op": "step"}] * 400_000), 9)
    (path := tmp_path / "bomb").write_bytes(
        chunks.HEADER + (struct.pack("<II", len(body), 400_000) + body) * 9
    )
    assert path.stat().st_size < 100_000
    assert_refused(capped(["check", path]), [path])


def test_what_we_write_never_inflates_too_far(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "SPARE_BYTES", 0)
    rec = kvscope.Recorder()
    rec.emit(events.Request("r", [0] * 500_000))
    rec.trace.save(tmp_path / "run")
    assert list(kvscope.load(tmp_path / "run")) == list(rec.trace)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ([{"block_hashes": [1] * 100_000, "medium": "m" * 100_000}], "longer than 128 characters"),
        ([{"block_hashes": [1], "group_idx": n} for n in range(20_000)], "more than 256 pairs"),
    ],
)
def test_costly_captures_are_refused(tmp_path, stored, cause):
    payload = [0.0, [{"type": "BlockStored", **fields} for fields in stored]]
    [(status, said)] = capped(["check", save([{"seq": 0, "payload": payload}], tmp_path / "capture.jsonl")])
    assert status == 2
    assert "message 1: " in said
    assert cause in said


def test_the_budget_grows_with_the_log_and_by_request(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "MEMORY", 0)
    lines = [pool(size=256), request(), *(on("read", slots=[n * 256]) for n in range(200))]
    trace = kvscope.load(save(lines, tmp_path / "short.jsonl"))
    with pytest.raises(kvscope.TraceError, match=r"line \d+: the blocks in use.*had found: .*use-after-free"):
        trace.check()
    noise = request("long", [n * n % 50_021 for n in range(2000)])
    assert kvscope.load(save([noise, *lines], tmp_path / "long.jsonl")).findings
    monkeypatch.setenv(budget.VARIABLE, "10")
    assert trace.findings
    monkeypatch.setenv(budget.VARIABLE, "lots")
    with pytest.raises(ValueError, match="KVSCOPE_BUDGET must be a number above 0"):
        kvscope.load(tmp_path / "short.jsonl")
