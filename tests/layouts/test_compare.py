"""What `compare` predicts, against what happens to real tensors."""

from itertools import product

import pytest
import torch
from msgspec.structs import replace

import kvscope
from kvscope.kernels.move import move_blocks
from kvscope.kernels.pages import Pages
from kvscope.layouts import Axis, Layout, compare, named_layout
from kvscope.widgets.layouts import mismatch_row

NAMES = ["NHD", "HND", "fused", "fused-HND", "x-packed", "block-NHD", "vllm-cpu", "page_head", "page_unified"]
SIZES = {"layers": 2, "blocks": 7, "block_size": 4, "heads": 2, "head_dim": 8, "dtype": "float32"}
SOURCES, TARGETS = [4, 1, 6], [2, 5, 3]


def numbered(layout):
    """A pool in which no two elements are equal."""
    pages = Pages.allocate(layout, torch.device("cpu"))
    pages.tensor.as_strided((layout.nbytes // 4,), (1,)).copy_(torch.arange(1, layout.nbytes // 4 + 1))
    return pages


def sequence(pages, blocks, tokens):
    positions, size = torch.arange(tokens), pages.sizes.token
    return pages.read(torch.tensor(blocks)[positions // size] * size + positions % size)


def really_damaged(writer, reader, tokens, round_trip):
    source, size = numbered(writer), writer.size("token")
    if round_trip:
        target = Pages.allocate(writer, torch.device("cpu"))
        counts = (tokens - size * torch.arange(3)).clamp(0, size)
        move_blocks(
            source.viewed_as(reader), target.viewed_as(reader), *torch.tensor([SOURCES, TARGETS]), counts
        )
        arrived = sequence(target, TARGETS, tokens)
    else:
        arrived = sequence(source.viewed_as(reader), SOURCES, tokens)
    wrong = arrived != sequence(source, SOURCES, tokens)
    return wrong.movedim(2, 0).flatten(1).any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("changes", [{}, {"heads": 1}, {"heads": 3, "layers": 1}, {"block_size": 1}], ids=str)
@pytest.mark.parametrize("round_trip", [False, True])
def test_predictions_equal_brute_force(changes, round_trip):
    layouts = [named_layout(name, **SIZES | changes) for name in NAMES]
    for writer, reader in product(layouts, repeat=2):
        comparison, size = compare(writer, reader), writer.size("token")
        for tokens in range(1, 2 * size + 2):
            real = really_damaged(writer, reader, tokens, round_trip)
            predicted = comparison.damaged(tokens, round_trip=round_trip)
            assert real == predicted, (writer.name, reader.name, tokens)
        assert comparison.same == (not really_damaged(writer, reader, size, False))
        assert comparison.verdicts[-1] in str(comparison)


def test_sixteen_tokens_hide_what_twenty_one_show():
    writer = named_layout("x-packed", **SIZES | {"block_size": 16, "head_dim": 16})
    comparison = compare(writer, "NHD")
    assert [n for n in range(1, 49) if comparison.hides(n, round_trip=True)] == [16, 32, 48]
    assert really_damaged(writer, comparison.reader, 16, True) == []
    assert really_damaged(writer, comparison.reader, 21, True) == [16, 17, 18, 19, 20]
    assert "16, 32, 48, ... tokens hide the damage" in str(comparison)
    assert "21 tokens lose 5, from position 16" in str(comparison)
    assert "Read directly as NHD: no token count hides the damage" in str(comparison)


def test_each_element_lands_where_the_reader_finds_it():
    comparison = compare("x-packed", "fused", **SIZES)
    pages = numbered(comparison.writer)
    written, read = pages.logical, pages.viewed_as(comparison.reader).logical
    names = ("layer", "kv", "block", "token", "head", "dim")
    for position in product(*map(range, written.shape)):
        found = comparison.lands(**dict(zip(names, position, strict=True)))
        assert read[tuple(map(found.get, names))] == written[position]


def test_a_short_test_can_pass_when_only_the_token_stride_differs():
    def padded(stride):
        axes = Axis("block", 4, 256), Axis("token", 4, stride), Axis("dim", 4, 4)
        return Layout(f"rows of {stride}", "float32", 4, axes)

    comparison = compare(padded(16), padded(32))
    assert comparison.damaged(6) == [1, 2, 3, 5]
    assert comparison.lands(token=1) is None
    assert "tests of at most 1 token pass" in str(comparison)
    assert "only these counts hide it: 1." in str(comparison)


def test_another_dtype_survives_a_copy_but_not_a_read():
    writer = named_layout("NHD", **SIZES | {"dtype": "float16"})
    comparison = compare(writer, replace(writer, dtype="bfloat16"))
    assert (comparison.same, comparison.hides(3), comparison.hides(3, round_trip=True)) == (
        False,
        False,
        True,
    )


def test_unequal_sizes_are_named_and_nothing_is_predicted():
    comparison = compare(named_layout("NHD", **SIZES), "NHD", heads=4)
    assert "head 2 against 4" in str(comparison)
    assert comparison.lands(token=1)["head"] == 2
    with pytest.raises(ValueError, match="head 2 against 4"):
        comparison.hides(4)


def test_a_large_model_is_compared_without_listing_its_elements():
    sizes = {"layers": 126, "blocks": 200_000, "block_size": 256, "heads": 8, "head_dim": 128}
    assert compare("x-packed", "NHD", **sizes).damaged(257, round_trip=True) == [256]


def test_bad_input():
    layout = named_layout("NHD", **SIZES)
    with pytest.raises(TypeError, match="not Tensor"):
        compare(torch.zeros(1), "NHD")
    with pytest.raises(TypeError, match="heads can only size"):
        compare(layout, layout, heads=2)
    with pytest.raises(TypeError, match="hads"):
        compare("NHD", "HND", hads=2)
    with pytest.raises(ValueError, match="axes among"):
        compare(replace(layout, axes=(Axis("page", 2, 4),)), layout)
    with pytest.raises(ValueError, match="tokens must be"):
        compare(layout, "HND").damaged(0)
    with pytest.raises(ValueError, match="too large"):
        compare("NHD", "HND", block_size=2**40).hides(1)
    with pytest.raises(ValueError, match="too large"):
        compare(replace(layout, axes=(Axis("layer", 2, 2**70), *layout.axes[1:])), layout).hides(1)


@pytest.mark.parametrize("side", ["src_layout", "dst_layout"])
def test_the_debugger_gets_both_layouts_of_a_mismatched_copy(side):
    packed, fused, assumed = (named_layout(name, **SIZES) for name in ("x-packed", "fused", "NHD"))
    rows = []
    for declared in (assumed, "NHD", replace(assumed, axes=(Axis("page", 2, 4),))):
        recorder = kvscope.Recorder()
        for pool, layout in (("device", packed), ("host", fused)):
            recorder.pool(pool, blocks=7, block_size=4, layout=layout)
            recorder.adopt(pool, blocks=[0], holder="cache")
        recorder.copy(src="device", dst="host", src_slots=[0], dst_slots=[0], **{side: declared})
        (finding,) = recorder.trace.findings
        rows.append(mismatch_row(recorder.trace, finding))
    own = "x-packed" if side == "src_layout" else "fused"
    assert (rows[0]["writer"]["name"], rows[0]["reader"]["name"]) == (own, "NHD")
    assert rows[1:] == [None, None]
