"""Where a case runs, which exceptions it keeps to itself, and where it saves."""

import pytest
import torch

import kvscope
from kvscope import cases
from kvscope.cli import main
from kvscope.engine.runner import Runner


class NoCompiler(Runner):
    def forward(self, *args):
        raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("name", ["onboard-race", "window-padding", "pipeline-drift"])
def test_an_exception_that_no_bug_explains_is_raised(name):
    with pytest.raises(RuntimeError, match="C compiler"):
        cases.run(name, parts=[NoCompiler], device="cpu")


def test_the_exception_of_its_bug_is_in_the_trace():
    assert cases.run("window-padding")[-1].op == "error"


def test_a_case_runs_on_the_cpu_although_there_is_a_gpu(monkeypatch, capsys, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert cases.start("onboard-race").device.type == "cpu"
    assert main(["case", "onboard-race"]) == 0
    assert capsys.readouterr().out.startswith("findings: 1 (race)")
    assert not caplog.records


def test_the_command_takes_a_device(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["case", "onboard-race", "--device", "cuda"]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err


def test_the_command_replaces_a_recording_only_if_forced(tmp_path, capsys):
    path = tmp_path / "run.kvtrace"
    assert main(["case", "onboard-race", "-o", str(path)]) == 0
    capsys.readouterr()
    again = ["case", "onboard-race", "--variant", "fixed", "-o", str(path)]
    assert main(again) == 2
    out, err = capsys.readouterr()
    assert not out  # it did not run first
    assert "--force" in err
    assert kvscope.load(path).findings
    assert main([*again, "--force"]) == 0
    assert not kvscope.load(path).findings
