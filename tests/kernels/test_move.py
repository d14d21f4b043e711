import pytest
import torch

from kvscope.kernels import move
from kvscope.kernels.move import move_blocks
from kvscope.kernels.pages import Pages


def moved(src, dst, pairs):
    expected, values = dst.logical.clone(), src.logical
    for source, target, count in pairs:
        for token in range(src.sizes.token):
            if token < count and 0 <= source < src.sizes.block and 0 <= target < dst.sizes.block:
                expected[:, :, target, token] = values[:, :, source, token]
    return expected


def columns(rig, pairs):
    return [rig.indices([pair[column] for pair in pairs]) for column in range(3)]


def check_move(rig, src, dst, pairs):
    expected = moved(src, dst, pairs)
    move_blocks(src, dst, *columns(rig, pairs))
    rig.assert_holds(dst, expected)


@pytest.mark.parametrize("name", ["NHD", "HND", "x-packed"])
def test_between_pools(rig, geometry, name):
    src, dst = rig.pages(**geometry), rig.pages(**{**geometry, "name": name}, blocks=9)
    size, before = src.sizes.token, src.logical.clone()
    check_move(rig, src, dst, [(5, 8, size), (0, 2, 1), (5, 0, size - 1), (3, 4, 0)])
    rig.assert_holds(src, before)


def test_within_a_pool(rig, geometry):
    pages = rig.pages(**geometry)
    check_move(rig, pages, pages, [(0, 5, pages.sizes.token), (0, 1, 1), (3, 3, 1)])


def test_a_few_programs_cover_many_tiles(rig, monkeypatch):
    monkeypatch.setattr(move, "_DEVICE_PROGRAMS", 3)
    sizes = {"layers": 5, "heads": 3, "head_dim": 128}
    check_move(rig, rig.pages("HND", **sizes), rig.pages(**sizes), [(1, 2, 4), (2, 1, 3)])


def test_blocks_outside_a_pool_are_skipped_and_counts_are_clamped(rig):
    outside = [(-1, 0, 4), (6, 1, 4), (0, -1, 4), (0, 9, 4), (2**32, 2, 4), (0, 2**32 + 3, 4)]
    check_move(rig, rig.pages(), rig.pages(blocks=9), [*outside, (1, 4, 5), (1, 6, 2**40), (1, 8, -1)])


def test_no_pairs(rig):
    check_move(rig, rig.pages(), rig.pages(), [])


def test_a_replay_reads_new_values(rig):
    src, dst = rig.pages(), rig.pages()
    arguments = columns(rig, [(0, 0, 4)])
    replay = rig.replayable(move_blocks, src, dst, *arguments)
    for pair in ((1, 2, 3), (4, 5, 1)):
        for argument, value in zip(arguments, pair, strict=True):
            argument.fill_(value)
        expected = moved(src, dst, [pair])
        replay()
        rig.assert_holds(dst, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["NHD", "HND", "x-packed"])
def test_through_pinned_memory(gpu, geometry, name):
    pages, size = gpu.pages(**geometry), geometry["block_size"]
    host = Pages.allocate(gpu.pages(**{**geometry, "name": name}, blocks=9).layout, torch.device("cpu"), True)
    offloads = [(5, 8, size), (0, 2, 1)]
    expected = moved(pages, host, offloads)
    move_blocks(pages, host, *columns(gpu, offloads))
    torch.cuda.synchronize()
    assert torch.equal(host.logical, expected)
    check_move(gpu, host, pages, [(8, 1, size), (2, 3, 1)])
