"""The benchmark's harness and tables, and one run of it all at toy sizes. Nothing here judges a time."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from benchmarks import report  # noqa: E402
from benchmarks.goals import GOALS  # noqa: E402
from benchmarks.harness import NotMeasured, Row, Run, Took  # noqa: E402


def table(output, title):
    lines = output.partition(f"## {title}\n\n")[2].partition("\n\n")[0].splitlines()
    heads, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
    return [dict(zip(heads, row, strict=True)) for row in rows]


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_contenders_take_turns_and_every_result_is_judged(tmp_path):
    order, judged = [], []

    def stepping(name):
        for _ in range(2):
            order.append(name)
            yield
        return name

    contenders = {"a": lambda: stepping("a"), "b": lambda: stepping("b"), "c": lambda: Took(7.0, "c")}
    times = Run(tmp_path).race(contenders, lambda *pair: not judged.append(pair), rounds=2)
    assert [set(order[i : i + 2]) for i in range(0, 8, 2)] == [{"a", "b"}] * 4
    assert set(order[::2]) == {"a", "b"}
    assert sorted(judged) == sorted([(name, name) for name in "abc"] * 2)
    assert times["c"] == [7.0, 7.0]


def test_a_wrong_result_gives_no_figure_and_loses_no_other(tmp_path):
    run, row = Run(tmp_path), Row("later", "", 1, 2, "peer")
    with run.part("sums"):
        times = run.race({"ours": lambda: 4, "peer": lambda: 5}, lambda _, result: result == 4)
        run.add(times.row("sums", "", "ours", "peer"))
    with run.part("elsewhere"):
        raise NotMeasured("no abacus")
    run.add(row)
    assert run.results("failures") == ["sums: AssertionError: peer gave a wrong result"]
    assert (run.results("skips"), run.results("rows")) == (["no abacus"], [row._asdict()])


@pytest.mark.parametrize(
    ("goal", "ours", "theirs", "unit", "ratio", "result"),
    [
        ("move", 0.02, 0.4, "s", "20.0× the speed", "met"),
        ("move", 0.4, 0.02, "s", "0.0500× the speed", "**missed**"),
        ("cpu engine", 60, 25, "tokens/s", "2.40× the speed", "met"),
        ("recording", 1.049, 1, "s", "1.049× the time", "met"),
        ("recording", 1.051, 1, "s", "1.051× the time", "**missed**"),
        ("saved", 2e6, 2e7, "B", "0.100× the bytes", "**missed**"),
        ("beside offload", 3, 2, "s", "1.50× the time", "reported"),
    ],
)
def test_a_goal_is_judged_in_its_own_direction(goal, ours, theirs, unit, ratio, result):
    section = report.Section([Row("", "this case", ours, theirs, "", unit, goal=goal)], [], [], 0)
    (row,) = (row for row in table(report.tables({"any": section}, False), "Goals") if row["kvscope"])
    assert (row["ratio"], row["result"]) == (ratio, result)


def test_a_failing_section_is_reported_with_the_others(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['nbclient'] = None\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        done = benchmark("--quick", "--only", "saving", "logs")
    assert done.returncode == 1
    outcomes = {row["section"]: row["outcome"] for row in table(done.stdout, "Sections")}
    assert outcomes["saving"].startswith("**failed**")
    assert outcomes["logs"] == "ran"
    goals = {row["what"].partition(":")[0]: row for row in table(done.stdout, "Goals")}
    assert goals[GOALS["saved"].what]["result"] == "not measured: `saving` failed"
    assert goals[GOALS["log time"].what]["ratio"]


@pytest.mark.full
def test_every_goal_has_a_ratio_or_a_reason(tmp_path):
    done = benchmark("--quick", "--json", tmp_path / "figures.json")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    printed = table(done.stdout, "Goals")
    for goal in GOALS.values():
        rows = [row for row in printed if row["what"].partition(":")[0] == goal.what]
        rows = [row for row in rows if row["peer or ceiling"] == goal.peer]
        assert rows, goal
        for row in rows:
            assert re.match(r"[\d.,]+× the ", row["ratio"]) or re.match(
                r"not measured: (no CUDA device|needs |no vLLM|vLLM's CUDA op)", row["result"]
            ), row
    features = {row["feature"]: row for row in table(done.stdout, "Features")}
    for name in "check", "compare", "replay", "listen", "check a capture", "export .html", "export .pftrace":
        assert all("×" in features[name][interface] for interface in report.INTERFACES)
    for name in "debug", "hunt", "watch", "why", "why_miss", "to_xarray", "merge":
        assert all("×" in features[name][interface] for interface in ("API", "notebook"))
    assert "×" in features["lab --check"]["CLI"]
    assert json.loads((tmp_path / "figures.json").read_text())["sections"]["logs"]["rows"]
