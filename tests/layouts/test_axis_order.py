"""A layout means the same in whatever order its axes are given."""

import itertools
from random import Random

import msgspec
import pytest

from kvscope.layouts import CATALOG, Axis, Layout, compare, named_layout, overflow
from kvscope.widgets.layouts import comparison_html

SIZES = {"layers": 2, "blocks": 70_000, "block_size": 16, "heads": 8, "head_dim": 128, "dtype": "float16"}


def in_tensor_order(layout):
    """As a tensor of shape (block, layer, kv, token, head, dim) shows it, with keys before values."""
    order = ("block", "layer", "kv", "token", "head", "dim")
    return sorted(layout.axes, key=lambda axis: (axis.part or "", order.index(axis.name)))


@pytest.mark.parametrize("name", ["HND", "fused-HND", "page_head", "page_unified", "x-packed"])
def test_axes_in_tensor_order_give_the_same_answers_and_picture(name):
    right = named_layout(name, **SIZES, head_groups=2)
    axes = in_tensor_order(right)
    assert tuple(axes) != right.axes
    logged = msgspec.to_builtins(right) | {"axes": msgspec.to_builtins(axes)}
    other = named_layout("NHD", **SIZES)
    for layout in Layout(name, "float16", 2, tuple(axes)), msgspec.convert(logged, Layout):
        element = {"layer": 1, "kv": 1, "block": 5, "token": 3, "head": 6, "dim": 77}
        assert layout.index(layout.offset(element)) == element
        assert repr(overflow(layout)) == repr(overflow(right))
        assert repr(compare(other, layout)) == repr(compare(other, right))
        assert layout == right  # views draw its axes as they stand
    assert comparison_html(compare(other, layout))


@pytest.mark.parametrize("name", CATALOG)
def test_axes_of_size_one_keep_their_place(name):
    layout = named_layout(name, layers=1, blocks=1, block_size=16, head_dim=32, dtype="uint8")
    letters = {"L": "layer", "2": "kv", "B": "block", "N": "token", "D": "dim"}
    assert [axis.name for axis in layout.axes] == [letters.get(s[0], "head") for s in CATALOG[name].symbols]


def test_the_digits_of_a_split_axis_keep_their_worth_wherever_they_lie():
    for seed in range(20):
        places = Random(seed).sample(range(4), 4)
        names = ("block", "head", "head", "dim")
        layout = Layout(
            "mine", "uint8", 1, tuple(Axis(n, 2, 2**p) for n, p in zip(names, places, strict=True))
        )
        assert layout.offset({"head": 1}) == 2 ** places[2]
        for block, head, dim in itertools.product(range(2), range(4), range(2)):
            element = {"block": block, "head": head, "dim": dim}
            assert layout.index(layout.offset(element)) == element
