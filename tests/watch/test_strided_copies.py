"""torch gathers a strided host tensor on the CPU, during the call, whatever its stream waits for."""

import pytest
import torch

import kvscope


def offload_then(device, onboard, *, host_waits=False):
    gpu, host = torch.ones(2, 8, 4, 3, device=device), torch.zeros(2, 8, 4, 3, pin_memory=device == "cuda")
    with kvscope.watch({"gpu": gpu, "host": host}, "kv block token dim") as w:
        out, back = w.Stream(name="offload"), w.Stream(name="onboard")
        with w.stream(out):
            for kv in (0, 1):
                host[kv, 5].copy_(gpu[kv, 1], non_blocking=True)
        out.synchronize() if host_waits else back.wait_stream(out)
        with w.stream(back):
            onboard(gpu, host)
        w.synchronize()
    return w.trace


STRIDED = [
    lambda gpu, host: gpu[:, 3].copy_(host[:, 5], non_blocking=True),
    lambda gpu, host: gpu[:, 3].copy_(host[:, 5]),
    lambda gpu, host: gpu[:, 3].copy_(host[:, 5].to(gpu.device, non_blocking=True)),
]


@pytest.mark.parametrize("onboard", STRIDED)
def test_a_streams_wait_does_not_protect_a_strided_source(device, onboard):
    (race,) = offload_then(device, onboard).findings
    assert race.message.startswith("the host may read host block 5 before the copy on offload")
    assert offload_then(device, onboard, host_waits=True).check().verdict == "clean"


@pytest.mark.parametrize(
    "onboard",
    [
        lambda gpu, host: gpu[0, 3].copy_(host[0, 5], non_blocking=True),
        lambda gpu, host: gpu[0, 3].T.copy_(host[0, 5].T, non_blocking=True),
    ],
)
def test_a_source_without_gaps_is_read_in_stream_order(device, onboard):
    assert offload_then(device, onboard).check().verdict == "clean"


def test_a_strided_source_may_be_overwritten_once_the_call_returns(device):
    for seed in range(4):
        gpu, host = (
            torch.zeros(2, 8, 4, 3, device=device),
            torch.ones(2, 8, 4, 3, pin_memory=device == "cuda"),
        )
        with kvscope.watch({"gpu": gpu, "host": host}, "kv block token dim", seed=seed) as w:
            gpu[:, 3].copy_(host[:, 5], non_blocking=True)
            host[:, 5] = 7
        assert w.trace.check().verdict == "clean"
        assert gpu[:, 3].eq(1).all()


def test_a_copy_into_a_strided_host_tensor_is_done_when_it_returns(device):
    gpu, host = torch.ones(2, 8, 4, 3, device=device), torch.zeros(2, 8, 4, 3, pin_memory=device == "cuda")
    with kvscope.watch({"gpu": gpu, "host": host}, "kv block token dim") as w:
        host[:, 5].copy_(gpu[:, 2], non_blocking=True)
        gpu[:, 3].copy_(host[:, 5], non_blocking=True)
    assert (w.trace.check().verdict, bool(gpu.eq(1).all())) == ("clean", True)
