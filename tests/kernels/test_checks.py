"""A launcher names the argument at fault, and submits nothing."""

import pickle

import pytest
import torch
from msgspec.structs import replace

from kvscope.kernels import launch
from kvscope.kernels.attention import paged_attention
from kvscope.kernels.checks import LaunchError
from kvscope.kernels.digest import digest_slots
from kvscope.kernels.move import move_blocks
from kvscope.kernels.pages import Pages
from kvscope.kernels.write import write_cache
from kvscope.layouts import Axis

LAUNCHERS = {
    launcher.__name__: launcher for launcher in (write_cache, paged_attention, move_blocks, digest_slots)
}


def good_arguments(rig, name):
    def pairs(*names):
        return {name: rig.indices([0, 1]) for name in names}

    def vectors(heads, *names):
        return {name: rig.random(2, heads, 8) for name in names}

    layer = {"pages": rig.pages(), "layer": 1}
    batch = {"tables": rig.indices([[0, 1], [2, 3]]), "query_starts": rig.indices([0, 1, 2])}
    options = {"max_query": 1, "scale": 1.0}
    return {
        "write_cache": layer | vectors(2, "key", "value") | pairs("slots"),
        "paged_attention": layer | vectors(4, "query", "out") | batch | pairs("rows", "lengths") | options,
        "move_blocks": {"src": rig.pages(), "dst": rig.pages()} | pairs("src_blocks", "dst_blocks", "counts"),
        "digest_slots": {"pages": rig.pages()} | pairs("slots", "out"),
    }[name]


def assert_refused(rig, name, argument, value, problem):
    submitted = []
    with pytest.raises(LaunchError, match=f"^{argument} .*{problem}") as caught:
        LAUNCHERS[name](**good_arguments(rig, name) | {argument: value}, submit=submitted.append)
    assert caught.value.argument == argument
    assert not submitted


def spaced(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


TENSOR_FAULTS = {
    "rank": lambda tensor: tensor[None],
    "dtype": lambda tensor: tensor.double(),
    "meta": lambda tensor: tensor.to("meta"),
    "strides": spaced,
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_good_arguments_submit_once_and_run_nothing(cpu, name):
    arguments, submitted = good_arguments(cpu, name), []
    target = arguments["out"] if "out" in arguments else arguments.get("dst", arguments.get("pages")).tensor
    before = target.clone()
    LAUNCHERS[name](**arguments, submit=submitted.append)
    (thunk,) = submitted
    assert torch.equal(target, before)
    thunk()
    assert not torch.equal(target, before)


@pytest.mark.parametrize("name", LAUNCHERS)
@pytest.mark.parametrize("problem", TENSOR_FAULTS)
def test_every_tensor_and_pool_is_checked(cpu, name, problem):
    spoil = TENSOR_FAULTS[problem]
    for argument, value in good_arguments(cpu, name).items():
        if isinstance(value, Pages):
            assert_refused(cpu, name, argument, Pages(spoil(value.tensor), value.layout), problem)
        elif torch.is_tensor(value):
            assert_refused(cpu, name, argument, spoil(value), problem)


@pytest.mark.parametrize(
    ("name", "argument", "axis"),
    [
        *[("write_cache", "key", axis) for axis in (1, 2)],
        *[("write_cache", "value", axis) for axis in (0, 1, 2)],
        ("write_cache", "slots", 0),
        ("paged_attention", "query", 2),
        *[("paged_attention", "out", axis) for axis in (0, 1, 2)],
        ("paged_attention", "query_starts", 0),
        ("paged_attention", "lengths", 0),
        ("move_blocks", "dst_blocks", 0),
        ("move_blocks", "counts", 0),
        ("digest_slots", "out", 0),
    ],
)
def test_lengths_must_agree(cpu, name, argument, axis):
    assert_refused(cpu, name, argument, good_arguments(cpu, name)[argument].narrow(axis, 0, 1), "shape")


@pytest.mark.parametrize(
    ("name", "argument", "value", "problem"),
    [
        *[("write_cache", "layer", layer, "0..1") for layer in (-1, 2, 1.0)],
        ("write_cache", "slots", [0, 1], "tensor"),
        ("paged_attention", "layer", 2, "0..1"),
        *[("paged_attention", "query", torch.zeros(2, heads, 8), "multiple") for heads in (0, 3)],
        ("paged_attention", "max_query", 0, "at least 1"),
        ("paged_attention", "max_query", torch.tensor(1), "int"),
        ("paged_attention", "window", 0, "at least 1"),
        *[("paged_attention", "scale", scale, "positive") for scale in (0.0, torch.nan, None)],
    ],
)
def test_bad_values(cpu, name, argument, value, problem):
    assert_refused(cpu, name, argument, value, problem)


def test_heads_too_wide_for_attention(cpu):
    assert_refused(cpu, "paged_attention", "pages", cpu.pages(head_dim=257), "at most 256")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"layers": 3}, "layer"),
        ({"block_size": 2}, "token"),
        ({"heads": 1}, "head"),
        ({"head_dim": 4}, "dim"),
        ({"dtype": "float16"}, "dtype"),
    ],
)
def test_pools_of_a_move_must_be_alike(cpu, change, problem):
    assert_refused(cpu, "move_blocks", "dst", cpu.pages(**change), problem)


def test_a_pool_must_agree_with_a_supported_layout(cpu):
    pages = cpu.pages()
    layer, kv, *rest = pages.layout.axes
    assert_refused(cpu, "digest_slots", "pages", Pages(pages.tensor, cpu.pages("HND").layout), "shape")
    for change in (
        {"axes": (layer, *rest)},
        {"axes": (layer, Axis("kv", 1, kv.stride), *rest)},
        {"itemsize": 2},
    ):
        assert_refused(
            cpu, "digest_slots", "pages", Pages(pages.tensor, replace(pages.layout, **change)), "needs"
        )


def test_the_error_survives_pickling():
    assert str(pickle.loads(pickle.dumps(LaunchError("key", "is wrong")))) == "key is wrong"


def test_a_kernel_without_triton_says_so(monkeypatch):
    monkeypatch.setattr(launch, "has_triton", lambda: False)
    with pytest.raises(RuntimeError, match="needs Triton"):
        launch.Kernel(print, ()).launch((1,), torch.zeros(1))


@pytest.mark.gpu
@pytest.mark.parametrize("argument", ["src", "dst"])
def test_a_gpu_refuses_unpinned_host_memory(cpu, gpu, argument):
    assert_refused(gpu, "move_blocks", argument, cpu.pages(), "pinned=True")
