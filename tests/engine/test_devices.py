"""The default device is one that works. Without a GPU, stubs of torch.cuda claim that there is one."""

import sysconfig
from subprocess import CalledProcessError

import pytest
import torch

import kvscope
from kvscope.engine import devices
from kvscope.engine.models import secret_answer, secret_prompt

ALICE = secret_prompt("alice", "red fox")
SAMPLE_WRITE = devices._sample_write


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs. The test kernel's result on them is `gpus.launch(the right result)`."""

    class Gpus:
        tried, launch = [], staticmethod(lambda right: right)

    def sample_write(device):
        if device.type == "cpu":
            return SAMPLE_WRITE(device)
        Gpus.tried.append(device.index)
        return Gpus.launch(SAMPLE_WRITE(devices.CPU))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "has_triton", lambda: True)
    monkeypatch.setattr(devices, "_sample_write", sample_write)
    devices.gpu_problem.cache_clear()
    devices.warn_once.cache_clear()
    yield Gpus
    devices.gpu_problem.cache_clear()


def raising(error):
    def launch(_):
        raise error

    return launch


def test_a_gpu_that_works_is_chosen_and_tried_once(gpus, caplog):
    chosen = [devices.choose_device(name) for name in (None, "cuda", "cuda:0", None)]
    assert chosen == [torch.device("cuda:0")] * 4
    assert [devices.choose_device(None, turn).index for turn in range(3)] == [0, 1, 0]
    assert devices.choose_device("cuda:1", turn=0).index == 1
    assert gpus.tried == [0, 1]
    assert not caplog.records
    with pytest.raises(ValueError, match="the last is cuda:1"):
        devices.choose_device("cuda:2")


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (raising(RuntimeError("Failed to find C compiler. Please specify via CC")), "find C compiler"),
        (raising(CalledProcessError(1, ["gcc", "driver.c"])), "needs Python.h"),
        (raising(AssertionError("libcuda.so cannot found!\nPlease make sure")), "libcuda.so"),
        (torch.zeros_like, "a wrong result"),
    ],
)
def test_a_gpu_that_fails_gives_way_to_the_cpu_with_the_reason(gpus, launch, reason, caplog, monkeypatch):
    gpus.launch = launch
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", "/no/such/folder")
    for _ in range(2):
        with kvscope.Engine() as engine:
            assert engine.generate(ALICE)[0].text == secret_answer("red fox")
        assert engine.device.type == "cpu"
    (said,) = caplog.messages
    assert "using the CPU" in said
    assert reason in said
    with pytest.raises(ValueError, match=f"device='cuda' does not work: .*{reason}"):
        kvscope.Engine(device="cuda")
    assert gpus.tried == [0]


def test_a_missing_triton_is_named(gpus, monkeypatch, caplog):
    monkeypatch.setattr(devices, "has_triton", lambda: False)
    assert devices.choose_device().type == "cpu"
    assert "Triton is not installed" in caplog.text


def test_the_cpu_needs_no_trial(gpus, monkeypatch, caplog):
    assert devices.choose_device("cpu").type == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_device().type == "cpu"
    assert not gpus.tried
    assert not caplog.records


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot reach a GPU")
def test_the_real_trial_survives_a_cuda_that_does_not_start(gpus, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_sample_write", SAMPLE_WRITE)
    assert kvscope.Engine().device.type == "cpu"
    assert "a test kernel raised" in caplog.text


@pytest.mark.gpu
def test_a_real_gpu_passes_its_trial_and_is_the_default():
    assert devices.gpu_problem(torch.device("cuda:0")) is None
    with kvscope.Engine() as engine:
        assert engine.generate(ALICE)[0].text == secret_answer("red fox")
    assert engine.device.type == "cuda"
