"""Each named layout against a pool that torch built in the engine's way."""

import re
from pathlib import Path
from random import Random

import msgspec
import pytest
import torch
from layouts.engines import BUILDERS, SIZES, build

from kvscope.layouts import CATALOG, Layout, identify, named_layout

MANUAL = (Path(__file__).parents[2] / "docs" / "layouts.md").read_text()
each_engine = pytest.mark.parametrize("entry", BUILDERS, ids=lambda entry: entry[0])


def test_every_name_is_tested_and_documented():
    assert {name for name, *_ in BUILDERS} | {"indexer"} == set(CATALOG)
    for name, family in CATALOG.items():
        assert f"| `{name}` | {family} | {family.source} |" in MANUAL


@each_engine
def test_offsets_are_the_engines(entry):
    name, *recipe = entry
    held, sizes, offsets = build(*recipe)
    layout = named_layout(name, dtype=held.dtype, **sizes)
    assert layout.nbytes == held.untyped_storage().nbytes()
    assert msgspec.json.decode(msgspec.json.encode(layout), type=Layout) == layout
    rng, present = Random(0), {axis.name for axis in layout.axes}
    for _ in range(60):
        position = tuple(map(rng.randrange, offsets.shape))
        names = ("kv", "layer", "block", "token", "head", "dim")
        index = {axis: value for axis, value in zip(names, position, strict=True) if axis in present}
        assert layout.offset(index) == offsets[position]
        assert layout.index(offsets[position].item() + 1) == index


@each_engine
def test_the_engines_tensor_is_identified(entry):
    name, *recipe = entry
    held, sizes, _ = build(*recipe)

    def right(fit):
        return fit.name == name and fit.sizes.items() <= sizes.items()

    assert any(map(right, identify(held)))
    fit = next(filter(right, identify(held, **sizes)))
    assert fit.layout() == named_layout(name, dtype=held.dtype, **sizes)


def test_an_indexer_page_holds_its_keys_and_then_their_scales():
    pool = torch.zeros(2, 5, 64 * 132, dtype=torch.uint8)
    layout = identify(pool[0], head_dim=128)["indexer"].layout(layers=2)
    assert (layout.shape, layout.nbytes, layout.parts) == (pool.shape, pool.nbytes, ("keys", "scales"))
    for kv, part in enumerate(pool.split(64 * 128, dim=-1)):
        offset = part.unflatten(-1, (64, -1))[1, 4, 63, 3].storage_offset()
        index = {"layer": 1, "block": 4, "kv": kv, "token": 63, "dim": 3}
        assert (layout.offset(index), layout.index(offset)) == (offset, index)
    with pytest.raises(IndexError, match="dim=4"):
        layout.offset({"kv": 1, "dim": 4})


def test_vllms_own_names_are_understood():
    assert [named_layout(name, dtype="int8", **SIZES).name for name in ("LBNHC", "LBHNC")] == [
        "fused",
        "fused-HND",
    ]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("DNH", {}, "unknown layout 'DNH'; choose from NHD"),
        ("NHD", {"dtype": "complex64"}, "unsupported dtype"),
        ("NHD", {"heads": 0}, "heads must be a whole number"),
        ("NHD", {"blocks": 1.5}, "blocks must be a whole number"),
        ("x-packed", {"head_dim": 12}, "head_dim divisible by 8, got 12"),
        ("sglang-vectorized", {"block_size": 4}, "block_size divisible by 8"),
        ("MLA", {}, "heads must be 1"),
        ("indexer", {}, "dtype of 1 byte"),
        ("page_unified", {"head_groups": 4}, "does not divide"),
    ],
)
def test_bad_layouts_are_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        named_layout(name, **SIZES | {"dtype": "float16"} | changes)


def test_the_manuals_examples_print_what_it_shows(capsys):
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(code, scope)
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", MANUAL, re.DOTALL))
