"""Compile each kernel for real GPUs, from the very arguments that its launcher passes. Needs no GPU."""

import re
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from kvscope.kernels import attention, launch
from kvscope.kernels.attention import paged_attention
from kvscope.kernels.digest import digest_slots
from kvscope.kernels.move import move_blocks
from kvscope.kernels.pages import Pages
from kvscope.kernels.write import write_cache
from kvscope.layouts import Axis

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="Triton is interpreting")

TARGETS = {"sm_75": ("cuda", 75, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# An H100 has more, but an L4 or an RTX card takes the same tiles and has only 99 KB.
SHARED_KB = {"sm_75": 64, "sm_90": 99, "gfx942": 64}
QUICK = {
    ("sm_75", "float16", 128),
    ("sm_75", "float32", 256),
    ("sm_90", "bfloat16", 128),
    ("sm_90", "float32", 16),
    ("gfx942", "float16", 80),
}
CASES = [
    pytest.param(target, dtype, dim, marks=() if (target, dtype, dim) in QUICK else pytest.mark.full)
    for target in TARGETS
    for dtype in ("float32", "float16", "bfloat16")
    for dim in (8, 16, 64, 80, 128, 256)
    if (target, dtype) != ("sm_75", "bfloat16")
]


@pytest.fixture
def compiled(target, monkeypatch):
    """Every launch compiles for `target` instead, and adds its binary to this list."""
    binaries = []
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget(*TARGETS[target]),
    )
    run = triton.JITFunction.run

    def compile_only(*args, **options):
        binaries.append(run(*args, **options | {"warmup": True}))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "_uses_triton", lambda device: True)
    monkeypatch.setattr(attention, "has_matrix_units", lambda device: target != "sm_75")
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return binaries


def launch_all(rig, pages, *, layer=1, tokens=3, width=128, indices=None):
    indices = indices or rig.indices
    heads, some = pages.sizes.head, indices([0] * tokens)
    fused = rig.random(tokens, 5 * heads, pages.sizes.dim, dtype=pages.tensor.dtype)
    query, key, value = fused.split([3 * heads, heads, heads], dim=1)
    write_cache(pages, layer, key, value, some)
    move_blocks(pages, pages, some, some, some)
    digest_slots(pages, some, some)
    batch = (indices([[0] * width] * tokens), some, indices([0] * (tokens + 1)), some)
    for max_query in (1, tokens + 1):
        paged_attention(pages, layer, query, torch.empty_like(query), *batch, max_query=max_query, scale=1)


@pytest.mark.parametrize(("target", "dtype", "dim"), CASES)
def test_compiles_and_fits(cpu, compiled, target, dtype, dim):
    name, block_size = ("NHD", 16) if dim % 64 == 0 else ("HND", 5)
    launch_all(cpu, cpu.pages(name, block_size=block_size, heads=8, head_dim=dim, dtype=dtype))
    names = ["_write", "_move", "_digest", "attention", "merge", "attention"]
    assert [binary.name for binary in compiled] == [f"{name}_kernel" for name in names]
    for binary in compiled:
        assert binary.asm["hsaco" if target == "gfx942" else "cubin"]
        assert binary.metadata.shared <= SHARED_KB[target] * 1024, binary.name
        assert not re.search(r"\.tf32|_xf32", binary.asm["amdgcn" if target == "gfx942" else "ptx"])


@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(target, marks=pytest.mark.full) for target in ("sm_75", "gfx942"))]
)
def test_compiles_with_a_split_axis_and_unlike_keys_and_values(cpu, compiled, target):
    launch_all(cpu, cpu.pages("x-packed", block_size=16, heads=8, head_dim=128, dtype="float16"))
    assert len(compiled) == 6
    assert all(binary.metadata.shared <= SHARED_KB[target] * 1024 for binary in compiled)
    if target == "sm_90":
        assert "st.global.v4" in compiled[0].asm["ptx"], "a pack of keys is one store"


@pytest.mark.parametrize("target", ["sm_90"])
def test_compiles_with_strides_of_one_and_of_64_bits(cpu, compiled):
    # Triton turns a stride of 1 into a constant, which the interpreter does not.
    pages = cpu.pages(layers=1, block_size=1, heads=1, head_dim=1, dtype="float16")
    layout = replace(pages.layout, axes=(Axis("layer", 1, 2**40), *pages.layout.axes[1:]))
    launch_all(cpu, Pages(pages.tensor, layout), layer=0, width=512)
    assert len(compiled) == 6
    assert all(binary.asm["cubin"] for binary in compiled)


@pytest.mark.parametrize("target", ["sm_90"])
def test_accesses_are_16_bytes_wide(cpu, compiled):
    launch_all(cpu, cpu.pages(block_size=16, heads=8, head_dim=128, dtype="bfloat16"))
    for binary in compiled:
        assert re.search(r"ld\.global\.v4|cp\.async\.cg.*0x10", binary.asm["ptx"]), binary.name
        assert not re.search(r"ld\.global(\.v\d)?\.b16", binary.asm["ptx"]), binary.name


@pytest.mark.parametrize("target", ["sm_90"])
def test_what_changes_between_steps_compiles_nothing_new(cpu, compiled):
    sizes = {"block_size": 16, "heads": 8, "head_dim": 128, "dtype": "bfloat16"}
    launch_all(cpu, cpu.pages(**sizes))
    launch_all(cpu, cpu.pages(**sizes, blocks=16), layer=0, tokens=16, width=129, indices=torch.tensor)
    assert [binary.hash for binary in compiled[:6]] == [binary.hash for binary in compiled[6:]]
