"""The engine gives the same tokens, and the same digests, on pools of any layout."""

from random import Random

import numpy as np
import pytest
import torch
from checkpoints import make_checkpoint

import kvscope

RUNNABLE = ["NHD", "HND", "fused", "x-packed"]
QUICK = {("fused", "x-packed"), ("x-packed", "NHD"), ("HND", "fused"), ("x-packed", "x-packed")}
MIXES = [
    pytest.param(device, host, marks=() if (device, host) in QUICK else pytest.mark.full)
    for device in RUNNABLE
    for host in RUNNABLE
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A folder, prompts that come back after they were evicted, and what transformers says to each."""
    folder, rng = tmp_path_factory.mktemp("qwen3"), Random(0)
    model = make_checkpoint(folder, "qwen3")
    prompts = [rng.choices(range(1, 128), k=length) for length in (21, 18, 23)]
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    replies = [model.generate(torch.tensor([prompt]), **options)[0, -6:].tolist() for prompt in prompts]
    return folder, prompts, replies


@pytest.mark.parametrize(("layout", "host_layout"), MIXES)
def test_tokens_equal_transformers(checkpoint, device, layout, host_layout):
    folder, prompts, replies = checkpoint
    pools = {"layout": layout, "host_layout": host_layout, "device_blocks": 10, "host_blocks": 40}
    with kvscope.Engine(folder, device=device, block_size=4, **pools) as engine:
        requests = [engine.generate(prompt, max_tokens=6)[0] for prompt in prompts * 2]
    assert [request.tokens for request in requests] == replies * 2
    assert any(copy.reason == "onboard" for _, copy in engine.trace.events("copy"))
    assert engine.trace.findings == []


def test_values_and_byte_counts_do_not_depend_on_the_layout(checkpoint, device, tmp_path):
    folder, prompts, _ = checkpoint
    values, moved = [], set()
    for layout in RUNNABLE:
        options = {"device": device, "block_size": 4, "layout": layout, "write_policy": "write-through"}
        with kvscope.Engine(folder, **options) as engine:
            request = engine.submit(prompts[0])
            engine.step()
            values.append(engine.values(request.name).to_dataarray().values)
            engine.run()
        engine.trace.save(tmp_path / "run.kvtrace", force=True)
        moved.add(kvscope.load(tmp_path / "run.kvtrace").to_xarray().transfer_bytes.sum().item())
    assert len(moved) == 1
    assert moved.pop() > 0
    for other in values[1:]:
        np.testing.assert_allclose(other, values[0], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "MLA"}, "no head axis"),
        (
            {"host_layout": "sglang-vectorized", "host_blocks": 4},
            "host_layout needs .* only head or dim split",
        ),
    ],
)
def test_a_layout_that_the_kernels_cannot_address_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        kvscope.Engine(device="cpu", block_size=16, **options)
