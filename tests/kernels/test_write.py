import torch

from kvscope.engine import devices
from kvscope.kernels.write import write_cache


def fused(rig, pages, tokens):
    """Keys and values as views of one buffer, behind the queries."""
    heads = pages.sizes.head
    return rig.random(tokens, 5 * heads, pages.sizes.dim, dtype=pages.tensor.dtype).split(heads, 1)[3:]


def written(pages, layer, key, value, slots):
    expected = pages.logical.clone()
    for index, slot in enumerate(slots):
        block, token = divmod(slot, pages.sizes.token)
        if 0 <= block < pages.sizes.block:
            expected[layer, 0, block, token], expected[layer, 1, block, token] = key[index], value[index]
    return expected


def test_writes_its_slots_and_nothing_else(rig, geometry):
    pages = rig.pages(**geometry)
    capacity = pages.sizes.block * pages.sizes.token
    slots = [-1, *rig.permutation(capacity)[:5], capacity, -capacity, 2**32, -(2**63), 2**63 - 1]
    for layer in range(2):
        key, value = fused(rig, pages, len(slots))
        expected = written(pages, layer, key, value, slots)
        write_cache(pages, layer, key, value, rig.indices(slots))
        rig.assert_holds(pages, expected)


def test_many_heads_with_strides_of_their_own(rig):
    pages = rig.pages(heads=40, head_dim=128)
    key, value = rig.random(40, 3, 128).transpose(0, 1), rig.random(3, 40, 131)[..., 1:129]
    expected = written(pages, 1, key, value, [23, 0, 9])
    write_cache(pages, 1, key, value, rig.indices([23, 0, 9]))
    rig.assert_holds(pages, expected)


def test_no_tokens(rig):
    pages = rig.pages()
    expected = pages.logical.clone()
    write_cache(pages, 0, *fused(rig, pages, 0), rig.indices([]))
    rig.assert_holds(pages, expected)


def test_a_replay_reads_new_values(rig):
    pages = rig.pages()
    (key, value), slots = fused(rig, pages, 2), rig.indices([0, 1])
    replay = rig.replayable(write_cache, pages, 1, key, value, slots)
    for new_slots in ([7, -1], [3, 20]):
        slots.copy_(torch.tensor(new_slots))
        key += 1
        expected = written(pages, 1, key, value, new_slots)
        replay()
        rig.assert_holds(pages, expected)


def test_the_trial_of_a_device_launches_this_kernel(rig):
    got = devices._sample_write(rig.device)
    with rig.twin():
        assert got.equal(devices._sample_write(devices.CPU))
    assert got.count_nonzero() == 2 * 2 * 32  # keys and values of the two slots that are not padding
