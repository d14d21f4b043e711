import json
import subprocess
import sys

import pytest

from kvscope import lab
from kvscope.cli import main
from kvscope.trace import load

MEND = [{"op": "record", "stream": "in", "event": "e"}, {"op": "wait", "stream": "compute", "event": "e"}]


def test_check_exits_by_its_verdict(lines, write, capsys):
    assert main(["check", str(write(lines))]) == 1
    assert capsys.readouterr().out.startswith("findings: 1 (race); ")
    assert main(["check", str(write([*lines[:-1], *MEND, lines[-1]]))]) == 0
    assert capsys.readouterr().out.startswith("clean: ")


def test_check_prints_json_and_counts_what_it_ignores(lines, write, capsys):
    path = str(write(lines))
    assert main(["check", path, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [finding["kind"] for finding in report["findings"]] == ["race"]
    assert main(["check", path, "--json", "--ignore", "leak", "--ignore", "race"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["findings"], report["summary"]["ignored"]) == ([], 1)


def test_a_trace_remembers_what_to_ignore(lines, write):
    trace = load(write([*lines[:-1], lines[-1] | {"at": "attention.py:4"}]))
    with pytest.raises(ValueError, match="unknown kind"):
        trace.ignore("racing")
    trace.ignore("race@attention.py:5")
    assert not trace.check(ignore="race").findings
    assert [finding.kind for finding in trace.findings] == ["race"]
    trace.ignore("race@attention.py:4")
    assert (trace.findings, len(trace.check().ignored)) == ([], 1)


def test_a_cut_off_log_says_so(lines, write, capsys):
    assert main(["check", str(write(write(lines).read_bytes()[:-9]))]) == 3
    assert "line 8 is cut off" in capsys.readouterr().out.lower()


def test_bad_input_gets_one_line(lines, write, tmp_path, capsys):
    good = str(write(lines, "good"))
    for arguments, cause in [
        ([str(write([*lines, {"op": "finish", "request": "x\ny"}]))], "run.jsonl: line 9: unknown request"),
        ([str(tmp_path / "absent")], "absent: No such file"),
        ([str(tmp_path), "--json"], str(tmp_path)),
        ([good, "--ignore", "racing"], "unknown kind"),
    ]:
        assert main(["check", *arguments]) == 2
        out, error = capsys.readouterr()
        assert (out, error.count("\n")) == ("", 1)
        assert cause in error


def test_names_cannot_drive_the_terminal(lines, write, capsys):
    lines[-1] |= {"stream": "\x1b[2J\x9b\r", "at": "\x07\u202e.py:1"}
    assert main(["check", str(write(lines))]) == 1
    out = capsys.readouterr().out
    assert "\\x1b[2J" in out
    assert out.replace("\n", "").isprintable()


def test_checking_imports_nothing_heavy(saved):
    command = [sys.executable, "-X", "importtime", "-m", "kvscope", "check", saved]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "kvscope.cli" in imported
    assert not imported & {"torch", "xarray", "plotly", "ipywidgets", "IPython"}


def test_case_reports_saves_and_exits_0_whatever_it_finds(lines, write, tmp_path, monkeypatch, capsys):
    def run(name, *, variant, seed, device):
        if (name, variant, seed) != ("known", "half", 3):
            raise ValueError(f"unknown case {name!r}")
        return load(write(lines))

    monkeypatch.setattr("kvscope.cases.run", run)
    assert main(["case", "known", "--variant", "half", "--seed", "3", "-o", str(tmp_path / "out")]) == 0
    assert "race: " in capsys.readouterr().out
    assert len(load(tmp_path / "out")) == len(lines)
    assert main(["case", "other"]) == 2
    assert capsys.readouterr().err == "kvscope: unknown case 'other'\n"


def test_lab_keeps_edits_and_stays_on_this_machine(tmp_path, monkeypatch):
    package, folder, launched = tmp_path / "package", tmp_path / "mine", []
    package.mkdir()
    for name in ("tour.ipynb", "race.ipynb", "notes.txt"):
        (package / name).write_text("shipped")
    monkeypatch.setattr(lab, "files", lambda name: package)
    monkeypatch.setattr(lab.os, "execve", lambda program, arguments, environment: None)
    monkeypatch.setattr(lab.subprocess, "call", lambda arguments, env: launched.extend(arguments) or 0)
    assert len(lab.copy_notebooks(folder)) == 2
    (folder / "tour.ipynb").write_text("edited")
    (folder / "race.ipynb").unlink()
    assert main(["lab", str(folder), "--no-browser", "--port", "8123"]) == 0
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        "tour.ipynb": "edited",
        "race.ipynb": "shipped",
    }
    assert {sys.executable, "--ServerApp.ip=127.0.0.1", "--no-browser", "--port=8123"} <= set(launched)
    assert not any("token" in argument.partition("=")[0] for argument in launched)
