import itertools

import pytest
import torch

from kvscope.kernels.digest import digest_slots
from kvscope.kernels.pages import Pages
from kvscope.log.digests import BLANK, NAN_BIT, ORDERED_SHIFT, UNORDERED_SHIFT

WORD = 2**64


def digests(rig, pages, slots):
    out = rig.indices([-1] * len(slots))
    digest_slots(pages, rig.indices(slots), out)
    return out.tolist()


def digests_of(rig, contents):
    """The digest of each (layer, kv, head, dim) tensor."""
    layers, _, heads, dim = contents[0].shape
    dtype = str(contents[0].dtype).removeprefix("torch.")
    pages = rig.pages(
        layers=layers, blocks=len(contents), block_size=1, heads=heads, head_dim=dim, dtype=dtype
    )
    pages.logical[:, :, :, 0] = torch.stack(contents, dim=2)
    return digests(rig, pages, range(len(contents)))


def ordered(digest):
    return digest % 2**UNORDERED_SHIFT >> ORDERED_SHIFT


def unordered(digest):
    return digest >> UNORDERED_SHIFT


def by_definition(content):
    """The scheme in Python's own integers. Saved traces hold these digests, so it must not drift."""

    def mix(x):
        x = (x ^ x >> 32) * 0x5851F42D4C957F2D % WORD
        x = (x ^ x >> 29) * 0x2545F4914F6CDD1D % WORD
        return x ^ x >> 32

    def weight(index, axis):
        return mix(4 * index + axis) >> 32 | 1

    planes = (
        content.cpu().view(torch.uint32 if content.itemsize == 4 else torch.uint16).flatten(0, 1).tolist()
    )
    plain = weighted = 0
    for plane, heads in enumerate(planes):
        for head, vector in enumerate(heads):
            value = mix(sum(x * weight(dim, 1) for dim, x in enumerate(vector)) * weight(plane, 2) % WORD)
            plain, weighted = (plain + value) % WORD, (weighted + value * weight(head, 3)) % WORD
    return plain >> 32 << 31 | weighted >> 34 << 1 | bool(content.isnan().any())


def test_equals_the_definition(rig, geometry):
    pages, size = rig.pages(**geometry, layers=9), geometry["block_size"]
    slots = rig.permutation(6 * size)[:3]
    expected = [by_definition(pages.logical[:, :, slot // size, slot % size]) for slot in slots]
    assert digests(rig, pages, slots) == expected


@pytest.mark.parametrize("name", ["HND", "x-packed"])
def test_many_slots_equal_the_twin_in_another_layout(rig, cpu, name):
    sizes = {"layers": 12, "heads": 3, "head_dim": 128, "dtype": "float16"}
    pages, other = rig.pages("NHD", **sizes), cpu.pages(name, **sizes)
    cpu.fill(other, pages.logical)
    with rig.twin():
        expected = [digests(cpu, other, [slot])[0] for slot in range(18)]
    assert digests(rig, pages, range(18)) == expected


def test_blank_and_outside_slots_give_zero(rig):
    pages = rig.pages()
    assert digests(rig, pages, [-1, 24, -5, 2**32, 2**63 - 1]) == [BLANK] * 5
    assert digests(rig, Pages.allocate(pages.layout, rig.device), [0, 23]) == [BLANK] * 2
    assert digests(rig, pages, []) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_only_nan_sets_the_nan_bit(rig, dtype):
    values = [torch.nan, -torch.nan, torch.inf, -torch.inf, torch.finfo(dtype).min, -0.0]
    contents = [rig.random(2, 2, 3, 8, dtype=dtype) for _ in values]
    for content, value in zip(contents, values, strict=True):
        content[1, 1, 2, 7] = value
    assert [digest & NAN_BIT for digest in digests_of(rig, contents)] == [1, 1, 0, 0, 0, 0]


def test_any_change_or_swap_shows_in_both_hashes(cpu):
    # Signed powers of two differ in their top bits only, which is the hard case for a sum that wraps.
    exponents = torch.arange(24.0).repeat_interleave(2)
    base = (2**exponents * torch.tensor([1, -1]).repeat(24)).view(2, 2, 3, 4)
    variants = [base, base.flip(0), base.flip(1), -base]
    for index, bit in itertools.product(range(48), (1, 2**15, 2**23, -(2**31))):
        variants.append(base.clone())
        variants[-1].view(-1).view(torch.int32)[index] ^= bit
    for pair in itertools.combinations(range(48), 2):
        variants.append(base.clone())
        variants[-1].view(-1)[list(pair)] = base.view(-1)[list(pair[::-1])]
    found = digests_of(cpu, variants)
    assert len({ordered(digest) for digest in found}) == len(variants)
    assert len({unordered(digest) for digest in found}) == len(variants)


def test_permuted_heads_change_only_the_ordered_hash(rig):
    base = rig.random(2, 2, 3, 8)
    variants = [base[:, :, list(order)] for order in itertools.permutations(range(3))]
    variants.append(torch.stack([base[0], base[1].flip(1)]))
    found = digests_of(rig, variants)
    assert len({ordered(digest) for digest in found}) == len(variants)
    assert len({unordered(digest) for digest in found}) == 1


def test_a_replay_reads_new_values(rig):
    pages, slots, out = rig.pages(), rig.indices([0]), rig.indices([0])
    replay = rig.replayable(digest_slots, pages, slots, out)
    for slot in (5, 6):
        slots.fill_(slot)
        pages.tensor.add_(1)
        replay()
        assert out.item() == by_definition(pages.logical[:, :, 1, slot - 4])
