import itertools

import pytest
import torch

from kvscope.kernels.pages import Pages
from kvscope.layouts import AXES, Axis, Layout, named_layout

ORDERS = ["NHD", "HND", "fused"]
SIZES = {"layers": 2, "blocks": 3, "block_size": 5, "heads": 4, "head_dim": 6}
LOGICAL_SHAPE = (2, 2, 3, 5, 4, 6)


def layout_of(name="NHD", **changes):
    return named_layout(name, **{**SIZES, "dtype": "float16", **changes})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ORDERS)
def test_offsets_are_those_of_a_real_tensor(name, dtype):
    layout = layout_of(name, dtype=dtype)
    tensor = torch.empty(layout.shape, dtype=getattr(torch, dtype))
    assert (layout.strides, layout.nbytes, layout.itemsize) == (
        tensor.stride(),
        tensor.nbytes,
        tensor.itemsize,
    )
    for position in itertools.product(*map(range, layout.shape)):
        index = dict(zip(layout.order, position, strict=True))
        offset = tensor[position].data_ptr() - tensor.data_ptr()
        assert layout.offset(index) == offset
        assert layout.index(offset) == layout.index(offset + layout.itemsize - 1) == index


def test_the_names_say_the_order_within_a_block():
    assert layout_of("NHD").shape[3:] == (5, 4, 6)
    assert layout_of("HND").shape[3:] == (4, 5, 6)


@pytest.mark.parametrize("name", ORDERS)
def test_pages_are_zeros_with_a_logical_view(name):
    pages = Pages.allocate(layout_of(name), torch.device("cpu"), pinned=True)
    assert (pages.tensor.shape, pages.tensor.stride()) == (pages.layout.shape, pages.layout.strides)
    assert pages.logical.shape == pages.sizes == LOGICAL_SHAPE
    position = (1, 0, 2, 3, 1, 4)
    pages.logical[position] = 1
    assert pages.tensor.flatten().nonzero().item() * 2 == pages.layout.offset(
        dict(zip(AXES, position, strict=True))
    )


def test_axes_of_size_one():
    layout = layout_of("HND", layers=1, block_size=1, heads=1)
    assert all(layout.offset(layout.index(offset)) == offset for offset in range(0, layout.nbytes, 2))


def test_bytes_in_a_gap_or_outside_belong_to_no_element():
    padded = Layout("padded", "float16", 2, (Axis("token", 2, 16), Axis("dim", 3, 2)))
    assert padded.nbytes == 22
    assert padded.index(18) == {"token": 1, "dim": 1}
    for offset in (-1, 6, 15, 22, 32):
        with pytest.raises(IndexError, match=f"byte {offset}"):
            padded.index(offset)


def test_bad_indices_are_named():
    for block in (-1, 3):
        with pytest.raises(IndexError, match=f"block={block}"):
            layout_of().offset({"block": block})
    with pytest.raises(ValueError, match="no axis 'page'"):
        layout_of().offset({"page": 0})


def test_keys_and_values_that_differ_are_a_flat_axis_of_the_tensor():
    pages = Pages.allocate(layout_of("x-packed", head_dim=16), torch.device("cpu"))
    assert pages.tensor.shape == (2, 2, 3, 5 * 4 * 16)
    assert [half.shape for half in pages.halves] == [(2, 3, 5, 4, 2, 8), (2, 3, 5, 4, 16)]
    pages.tensor.view(-1)[pages.layout.offset({"kv": 1, "block": 2, "token": 3, "dim": 9}) // 2] = 1
    assert pages.logical.nonzero().tolist() == [[0, 1, 2, 3, 0, 9]]
    assert pages.read(torch.tensor([0, 13])).nonzero().tolist() == [[0, 1, 1, 0, 9]]
    with pytest.raises(RuntimeError, match="inference tensor"):
        pages.logical[0] = 1


def test_a_view_in_another_layout_shares_the_bytes():
    pages = Pages.allocate(layout_of("NHD"), torch.device("cpu"))
    pages.viewed_as(layout_of("HND")).logical[0, 0, 0, 1, 0, 0] = 1
    assert pages.logical.nonzero().tolist() == [[0, 0, 0, 0, 1, 0]]
    for other in (layout_of(blocks=4), layout_of(dtype="bfloat16")):
        with pytest.raises(ValueError, match="cannot view"):
            pages.viewed_as(other)
