"""Programs that run vLLM as a user would: the notebook's script on both releases, and the whole engine."""

import json
import subprocess
import sys
from pathlib import Path

import environments
import nbformat
import pytest

import kvscope

HERE = Path(__file__).parent
NOTEBOOKS = HERE.parents[1] / "notebooks"
NEW, OLD = "vllm-0.36.0", "vllm-0.30.0"


def run(release, *arguments, under=()):
    if not environments.installed(release):
        pytest.skip(f"{release} is not installed: see tests/engines/environments.py")
    command = [*under, environments.python(release), *arguments]
    done = subprocess.run(command, env=environments.environ(release), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def shipped(release):
    return kvscope.load(NOTEBOOKS / f"data/{release}.jsonl")


def hits(trace):
    return [sum(lookup.hits.values()) for _, lookup in trace.events("lookup")]


def test_the_shipped_traces_show_the_bug_and_its_fix():
    (finding,) = shipped(OLD).check().findings
    assert finding.kind == "foreign-read"
    assert "adapter_path" in finding.details[0]
    assert not shipped(NEW).check().findings
    assert (hits(shipped(OLD)), hits(shipped(NEW))) == ([0, 8], [0, 0])


@pytest.mark.full
@pytest.mark.parametrize("release", [OLD, NEW])
def test_the_notebooks_script_makes_the_shipped_traces(release, tmp_path):
    text = nbformat.read(NOTEBOOKS / "vllm-adapters.ipynb", 4).cells[-1].source
    script = tmp_path / "two_adapters.py"
    script.write_text(text.partition("```python\n")[2].removesuffix("```"))
    run(release, script, tmp_path / "made.jsonl")
    made = kvscope.load(tmp_path / "made.jsonl")
    assert list(map(str, made.check().findings)) == list(map(str, shipped(release).check().findings))
    assert hits(made) == hits(shipped(release))


def assert_clean_with_a_layout(trace):
    report = trace.check()
    assert not report.findings
    assert report.summary["reads"]
    assert not any("stopped" in line for line in report.not_observed)
    ((_, pool),) = trace.events("pool")
    assert (pool.layout.name, pool.layout.nbytes) == ("vllm-cpu", 30 * 17 * 32 * 3 * 2 * 64 * 4)


@pytest.mark.full
def test_an_llm_is_clean_and_says_the_same(tmp_path):
    run(NEW, HERE / "vllm_engine.py", tmp_path)
    results, trace = (
        json.loads((tmp_path / "results.json").read_text()),
        kvscope.load(tmp_path / "engine.kvtrace"),
    )
    assert results["recorded"] == results["plain"]
    assert sum(hits(trace)) == results["recorded"]["hits"] > 0
    assert_clean_with_a_layout(trace)
    assert list(trace.events("end"))


@pytest.mark.full
def test_record_finds_a_scheduler_in_another_process(tmp_path):
    path = tmp_path / "served.kvtrace"
    record = [sys.executable, "-m", "kvscope", "record", "-o", path, "--"]
    run(NEW, HERE / "vllm_engine.py", tmp_path, "served", under=record)
    results = json.loads((tmp_path / "results.json").read_text())
    assert "kvscope record" in results["refusal"]
    assert sum(hits(kvscope.load(path))) == results["plain"]["hits"] > 0
    assert_clean_with_a_layout(kvscope.load(path))
