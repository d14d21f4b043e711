"""`kvscope lab`'s copies, and its check of a laptop."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvscope import lab
from kvscope.cli import main
from kvscope.engine.runner import Runner
from kvscope.workshop import probes, readiness

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def test_the_workshop_and_the_data_are_copied_and_never_over_an_edit(tmp_path):
    lab.copy_notebooks(tmp_path)
    for path in [*NOTEBOOKS.glob("workshop/*.ipynb"), *NOTEBOOKS.glob("data/*")]:
        assert (tmp_path / path.relative_to(NOTEBOOKS)).read_bytes() == path.read_bytes()
    edited, deleted = sorted((tmp_path / "workshop").iterdir())[1:3]
    edited.write_text("my solution")
    deleted.unlink()
    assert lab.copy_notebooks(tmp_path) == [deleted]
    assert edited.read_text() == "my solution"


def test_it_can_open_on_the_workshop(tmp_path, monkeypatch):
    launched = []
    monkeypatch.setattr(lab.os, "execve", lambda program, arguments, environment: None)
    monkeypatch.setattr(lab.subprocess, "call", lambda arguments, env: launched.extend(arguments) or 0)
    assert main(["lab", str(tmp_path), "--workshop"]) == 0
    (first,) = [one.partition("/lab/tree/")[2] for one in launched if "default_url" in one]
    assert first.startswith("workshop/")
    assert (tmp_path / first).is_file()


@pytest.mark.full
def test_a_broken_laptop_gets_a_remedy_for_each_fault(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("import os; os._exit(132)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    page = tmp_path / "config/labconfig/page_config.json"
    page.parent.mkdir(parents=True)
    page.write_text(json.dumps({"disabledExtensions": {"anywidget": True}}))
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path / "config"))
    spec = tmp_path / "data/kernels/python3/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(
        json.dumps({"argv": [str(tmp_path / "gone")], "display_name": "Old", "language": "python"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "data"))

    assert main(["lab", "--check", str(tmp_path / "torch.py" / "notebooks")]) == 1
    *lines, last = capsys.readouterr().out.splitlines()
    assert last.startswith("Not ready")
    assert lines[0].startswith("ok    versions")
    causes = ["status 132", "status 132", "status 132", "disabled: anywidget", "gone", "cannot write"]
    for line, cause, remedy in zip(lines[1:], causes, list(readiness.REMEDIES.values())[1:], strict=True):
        assert line.startswith("FAIL")
        assert cause in line
        assert line.endswith(remedy)


def test_a_good_laptop_exits_with_0_and_is_left_as_it_was(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(readiness, "REMEDIES", {"versions": "", "folder": ""})  # the install test runs all
    assert main(["lab", "--check", str(tmp_path / "new")]) == 0
    assert capsys.readouterr().out.count("ok  ") == 2
    assert list(tmp_path.iterdir()) == []


def test_the_command_that_the_check_advises_can_be_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(readiness, "REMEDIES", {})

    def advised(path):
        monkeypatch.setenv("PATH", str(path))
        assert main(["lab", "--check", str(tmp_path / "my notebooks")]) == 0
        return shlex.split(capsys.readouterr().out.partition("Start with: ")[2])

    assert advised(Path(sys.executable).parent) == [
        "kvscope",
        "lab",
        "--workshop",
        f"{tmp_path}/my notebooks",
    ]
    assert "--no-browser" in subprocess.check_output([*advised(tmp_path), "--help"], text=True)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_the_checkout_leaves_the_scripts_in_its_venv_as_commonjs(tmp_path):
    """JupyterLab runs one as it starts. Taken for a module, it prints its own source and a stack trace."""
    shutil.copy(Path(lab.__file__).parents[1] / "package.json", tmp_path)
    script = tmp_path / ".venv" / "yarn.js"
    script.parent.mkdir()
    script.write_text('require("util");')
    subprocess.run(["node", script], check=True)


def test_a_probe_that_hangs_fails(tmp_path, monkeypatch):
    def hang(command, **options):
        raise subprocess.TimeoutExpired(command, options["timeout"])

    monkeypatch.setattr(readiness.subprocess, "run", hang)
    assert {result.passed for result in readiness.check(tmp_path, {})} == {False}


def test_the_probes_notice_wrong_results(monkeypatch, capsys):
    monkeypatch.setattr(probes.metadata, "requires", lambda name: ["numpy<1"])
    monkeypatch.setattr(probes, "PROMPT", "My secret is blue owl. What is my secret?")
    monkeypatch.setattr(Runner, "wait_for_copies", lambda self, reads, writes: None)
    assert [probes.main(name) for name in ("versions", "engine", "case")] == [1, 1, 1]
    versions, engine, case = capsys.readouterr().out.splitlines()
    assert "needs numpy<1" in versions
    assert "blue owl" in engine
    assert "a correct one ['race'" in case
