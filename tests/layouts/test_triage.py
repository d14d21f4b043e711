"""`identify` and `overflow`, as someone with only a bug report would use them."""

import subprocess
import sys
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import torch

from kvscope.layouts import CATALOG, Axis, Layout, identify, named_layout, overflow
from kvscope.layouts.products import solve

LLAMA = {"layers": 32, "block_size": 16, "heads": 8, "head_dim": 128, "dtype": "float16"}


def test_the_flat_cache_of_a_bug_report():
    found = identify(shape=(2, 1000, 16384), dtype="float16")
    assert found.ambiguous
    assert str(found).startswith("Ambiguous")
    assert found["x-packed"].products == {("block_size", "heads", "head_dim"): 16384}
    with pytest.raises(ValueError, match="needs more of block_size, heads"):
        found["x-packed"].layout(head_dim=128)
    with pytest.raises(ValueError, match="contradicts"):
        found["x-packed"].layout(head_dim=96)
    narrowed = identify(shape=(2, 1000, 16384), dtype="float16", layers=32, block_size=16, head_dim=128)
    assert (narrowed.names, narrowed.ambiguous, narrowed[0].sizes["heads"]) == (["x-packed"], False, 8)


def test_strides_tell_hnd_from_nhd_and_reveal_the_layers():
    known = {"block_size": 16, "heads": 8}
    assert identify(torch.empty(2, 9, 8, 16, 64, dtype=torch.half).transpose(2, 3), **known).names == ["HND"]
    one_layer = torch.empty(9, 32, 8, 16, 256, dtype=torch.half, device="meta")[:, 5]
    assert [(fit.name, fit.sizes["layers"]) for fit in identify(one_layer, **known)] == [("BLHNC", 32)]
    assert "fused" in identify(torch.empty(9, 16, 8, 256)[..., :128].transpose(1, 2), **known).names


def test_the_cpu_back_end_cannot_be_told_from_fused():
    found = identify(np.zeros((9, 8, 16, 256), np.float16), layers=2, heads=8, head_dim=128)
    assert found.names == ["fused-HND", "vllm-cpu"]
    assert "Unchecked for vllm-cpu" in str(found)


def test_a_padded_pool_fits_nothing_and_says_what_is_near():
    found = identify(torch.empty(2, 9, 16, 8, 72)[..., :64], heads=8, head_dim=64)
    assert not found
    assert "With other strides it would be NHD" in str(found)
    with pytest.raises(KeyError, match="does not fit"):
        found["NHD"]


@pytest.mark.parametrize("name", [name for name, family in CATALOG.items() if not family.parts])
def test_a_layouts_own_tensor_is_identified(name):
    layout = named_layout(name, layers=3, blocks=1, block_size=5, head_dim=7, dtype=np.float32)
    assert identify(shape=layout.shape, strides=layout.strides, dtype="float32")[name]


def test_products_are_reduced_in_any_order():
    equations = [(frozenset(names), Fraction(value)) for names, value in (("NHD", 24), ("HD", 6), ("D", 2))]
    for some in (equations, equations[::-1]):
        assert solve(some) == {frozenset("N"): 4, frozenset("H"): 3, frozenset("D"): 2}
        assert solve([*some, (frozenset("NH"), Fraction(11))]) is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "needs a tensor"),
        ({"shape": (2, 3)}, TypeError, "dtype="),
        ({"tensor": (2, 3)}, TypeError, "not tuple"),
        ({"tensor": torch.zeros(2), "dtype": "uint8"}, TypeError, "not both"),
        ({"tensor": torch.zeros(2), "head": 2}, TypeError, "unknown size 'head'"),
        ({"tensor": torch.zeros(2), "heads": 0}, ValueError, "heads must be"),
        ({"tensor": torch.zeros(2).long()}, ValueError, "unsupported dtype 'int64'"),
        ({"shape": (2, 0), "dtype": "uint8"}, ValueError, "each size of shape"),
        ({"shape": (2, 3), "strides": (1,), "dtype": "uint8"}, ValueError, "needs 2 strides"),
        ({"shape": (2, 3), "strides": (0, 1), "dtype": "uint8"}, ValueError, "each stride"),
    ],
)
def test_identify_refuses_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        identify(**arguments)


def overflows(layout, block, unit, signed, base):
    """Whether the last element of a block has an offset that a 32-bit integer cannot hold."""
    last = {axis.name: layout.size(axis.name) - 1 for axis in layout.axes} | {"block": block}
    last |= {"half": {"layer": 0, "kv": 0}, "layer": {"layer": 0}, "pool": {}}[base]
    offset = layout.offset(last) // (layout.itemsize if unit == "elements" else 1)
    return offset > np.iinfo(np.int32 if signed else np.uint32).max


@pytest.mark.parametrize("name", ["NHD", "fused", "x-packed", "BHLNC", "LHBNC", "page_first"])
def test_overflow_is_exact(name):
    layout = named_layout(name, blocks=70_000, **LLAMA)
    for unit, signed, base in product(("elements", "bytes"), (True, False), ("half", "layer", "pool")):
        kind = {"unit": unit, "signed": signed, "base": base}
        block, safe = overflow(layout).first_block(**kind), overflow(layout).safe_blocks(**kind)
        assert block is None or overflows(layout, block, **kind)
        assert block == 0 or not overflows(layout, (block or 70_000) - 1, **kind)
        for blocks in (safe, safe + 1):
            assert overflows(named_layout(name, blocks=blocks, **LLAMA), blocks - 1, **kind) == (
                blocks > safe
            )


def test_overflow_in_words():
    text = str(overflow(named_layout("BLHNC", blocks=3000, **LLAMA)))
    assert "int32 elements   overflows at block 2,048" in text
    assert "uint32 elements  safe to 4,096 blocks" in text


def test_overflow_refuses_bad_input():
    with pytest.raises(TypeError, match="not str"):
        overflow("NHD")
    with pytest.raises(ValueError, match="one block axis"):
        overflow(Layout("rows", "uint8", 1, (Axis("token", 4, 1),)))
    with pytest.raises(ValueError, match="unit must be one of elements, bytes"):
        overflow(named_layout("NHD", blocks=1, **LLAMA)).first_block(unit="words")


def test_triage_needs_no_torch():
    script = """
import sys, kvscope
layout = kvscope.layouts.identify(shape=(2, 9, 16, 8, 128), dtype="float16")["NHD"].layout()
comparison = kvscope.layouts.compare(layout, "HND")
print(comparison, comparison._repr_html_(), kvscope.layouts.overflow(layout))
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False, capture_output=True).returncode == 0


def test_the_keys_of_one_layer_are_not_taken_for_a_pool_of_one_layer():
    pasted = {"shape": (1233, 64, 4, 256), "strides": (131072, 1024, 256, 1), "dtype": "float16"}
    found = identify(**pasted, block_size=64, heads=4)
    assert found.names == ["block-NHD"]
    assert "could also be cross-NHD" in repr(found)
    assert found["cross-NHD"].sizes["layers"] == 1
    assert "cross-NHD" in identify(**pasted, layers=1).names


@pytest.mark.parametrize("known", [{}, {"heads": 1}])
def test_a_chunk_of_the_indexers_rows_is_recognised(known):
    found = identify(shape=(1, 78, 256, 132), dtype="uint8", layers=78, block_size=256, **known)
    assert [(fit.name, fit.view) for fit in found] == [("KV_MLA_FMT", "1 L N D")]
    assert "sparse-attention indexer" in repr(found)


def test_the_layers_are_not_taken_for_heads_too_unless_that_is_said():
    pasted = {"shape": (9, 32, 16, 128), "dtype": "float16", "layers": 32}
    assert not any(fit.sizes.get("heads") == 32 for fit in identify(**pasted))
    assert "sglang-HND" in repr(identify(**pasted))
    assert "sglang-HND" in identify(**pasted, heads=32).names


def test_strides_in_bytes_are_read_or_the_units_are_named():
    array = np.zeros((2, 9, 8, 16, 64), np.float16).transpose(0, 1, 3, 2, 4)
    found = identify(shape=array.shape, strides=array.strides, dtype=array.dtype)
    assert found.fits == identify(array).fits != ()
    assert "in bytes" in repr(found)
    assert "in bytes" not in repr(identify(array))
    assert "in elements" in repr(identify(shape=(2, 9, 16, 8, 64), strides=(7, 5, 3, 2, 1), dtype="float16"))
