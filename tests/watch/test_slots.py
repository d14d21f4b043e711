"""What a watch says was touched, against the bytes that really were."""

from itertools import product
from random import Random

import numpy as np
import pytest
import torch

import kvscope
from kvscope.layouts import CATALOG, named_layout

FLOAT32 = [name for name, family in CATALOG.items() if family.itemsize is None]


def random_pool(random):
    """A buffer, the arguments that name a pool in it, and each element's (slot, layer, head, dim) or None."""
    sizes = {name: random.randint(1, 3) for name in ("layer", "token", "head", "dim")}
    sizes |= {"kv": 2, "block": random.randint(2, 5)}
    if random.random() < 0.4:
        name = random.choice(FLOAT32)
        heads = 2 if {"H", "G"} & set(CATALOG[name].symbols) else 1
        layout = named_layout(
            name, layers=2, blocks=3, block_size=4, heads=heads, head_dim=8, dtype="float32"
        )
        buffer = torch.zeros(layout.nbytes // 4)
        places = [layout.index(4 * n) for n in range(len(buffer))]
        table = [
            (p["block"] * 4 + p["token"], p["layer"], p.get("head", 0), p.get("kv", 0) * 8 + p["dim"])
            for p in places
        ]
        return buffer, buffer.view(layout.shape), (buffer, layout), table
    memory = random.sample(list(sizes), len(sizes))
    padded = [sizes[name] + (random.random() < 0.15) for name in memory]
    buffer = torch.zeros(3 + int(np.prod(padded)))
    shown = random.sample(memory, len(memory))
    pool = buffer[3:].view(padded)[tuple(slice(sizes[name]) for name in memory)]
    pool = pool.permute([memory.index(name) for name in shown])
    table = [None] * len(buffer)
    for index in product(*map(range, pool.shape)):
        p = dict(zip(shown, index, strict=True))
        cell = (
            p["block"] * sizes["token"] + p["token"],
            p["layer"],
            p["head"],
            p["kv"] * sizes["dim"] + p["dim"],
        )
        table[3 + int(np.dot(index, pool.stride()))] = cell
    given, names = pool, list(shown)
    if random.random() < 0.5:
        given = list(pool.unbind(names.index("layer")))
        names.remove("layer")
    if random.random() < 0.5:
        kv = names.index("kv")
        given = [t.unbind(kv) for t in given] if isinstance(given, list) else given.unbind(kv)
        names.remove("kv")
    return buffer, pool, (given, " ".join(names)), table


def random_view(random, buffer, pool):
    view = pool
    if random.random() < 0.3:
        rows, columns = random.randint(1, 4), random.randint(1, len(buffer) // 4)
        start = random.randint(0, len(buffer) - rows * columns)
        view = buffer[start : start + rows * columns].view(rows, columns)
    for _ in range(random.randint(0, 4)):
        dim = random.randrange(view.ndim)
        size, choice = view.shape[dim], random.randrange(5)
        if choice == 0 and view.ndim > 1:
            view = view.select(dim, random.randrange(size))
        elif choice == 1:
            view = view.transpose(dim, random.randrange(view.ndim))
        elif choice == 2 and view.is_contiguous():
            view = view.flatten(dim, random.randrange(dim, view.ndim))
        else:
            start = random.randrange(size)
            view = view[
                (slice(None),) * dim + (slice(start, random.randint(start + 1, size), random.randint(1, 2)),)
            ]
    return view


def random_index(random, view):
    def numbers(size, shape):
        return torch.randint(-size, size, shape)

    index, shape = [], random.choice([(), (1,), (3,), (2, 2)])
    for size in view.shape[: random.randint(1, view.ndim)]:
        own = tuple(random.choice([1, n]) for n in shape)
        index.append(random.choice([slice(None), slice(None), random.randrange(size), numbers(size, own)]))
    if random.random() < 0.2:
        lead = random.randrange(view.ndim)
        index = [slice(None)] * lead + [torch.rand(view.shape[lead : lead + 2]) < 0.5]
    return tuple(index)


def arguments(random, view):
    dim = random.randrange(-view.ndim, view.ndim)
    line = torch.randint(view.shape[dim], (random.randint(0, 3),))
    shape = [random.randint(1, size) for size in view.shape]
    spread = torch.randint(view.shape[dim], [random.choice([1, n]) for n in shape]).expand(shape)
    mask = torch.rand([random.choice([1, n]) for n in view.shape][random.randrange(view.ndim) :]) < 0.5
    return (
        dim,
        line,
        spread,
        mask,
        torch.randint(-view.numel(), view.numel(), (3,)),
        random_index(random, view),
    )


def random_write(random, view):
    dim, line, spread, mask, flat, index = arguments(random, view)
    rows, ones = torch.ones_like(view.index_select(dim, line)), torch.ones(view.shape)
    values = torch.ones_like(view[index])
    return random.choice(
        [
            lambda: view.fill_(1),
            lambda: view.add_(1),
            lambda: view.copy_(ones),
            lambda: torch.add(ones, 1, out=view),
            lambda: torch._foreach_add_([view], 1),
            lambda: view.__setitem__(index, 1),
            lambda: view.__setitem__(index, values),
            lambda: view.index_copy_(dim, line, rows),
            lambda: view.index_add_(dim, line, rows),
            lambda: view.index_fill_(dim, line, 1),
            lambda: view.scatter_(dim, spread, 1),
            lambda: view.scatter_add_(dim, spread, ones),
            lambda: view.masked_fill_(mask, 1),
            lambda: view.masked_scatter_(mask, ones),
            lambda: view.put_(flat, torch.ones(3)),
        ]
    )


def random_read(random, view):
    dim, line, spread, mask, flat, index = arguments(random, view)
    return random.choice(
        [
            lambda: view + 0,
            lambda: view[index].clone(),
            lambda: view.index_select(dim, line),
            lambda: view.gather(dim, spread),
            lambda: view.masked_select(mask),
            lambda: view.take(flat),
            lambda: torch.cat([view, view]),
            lambda: view.reshape(-1).double(),
            lambda: torch.tensor(view.tolist()),
        ]
    )


def product_of(pool, slots, layers, heads, dims):
    elements = [n for span in dims or [(0, pool.width)] for n in range(*span)]
    return list(product(slots, layers or pool.layers, heads or pool.heads, elements))


def reported(w, op):
    assert w.stopped == "closed"
    pool = next(w.trace.events("pool"))[1]
    return {
        cell for _, e in w.trace.events(op) for cell in product_of(pool, e.slots, e.layers, e.heads, e.dims)
    }


@pytest.fixture
def cases(full):
    def generate():
        for seed in range(1500 if full else 200):
            random = Random(seed)
            torch.manual_seed(seed)
            with torch.inference_mode(seed % 3 == 0):
                yield seed, random, *random_pool(random)

    return generate()


def test_writes_are_the_cells_that_changed(cases):
    for seed, random, buffer, pool, given, table in cases:
        write = random_write(random, random_view(random, buffer, pool))
        with kvscope.watch(*given) as w:
            write()
        assert reported(w, "write") == {table[n] for n in buffer.nonzero().ravel().tolist()} - {None}, seed
        assert not reported(w, "read"), seed


def test_reads_are_the_cells_that_came_back(cases):
    for seed, random, buffer, pool, given, table in cases:
        buffer.copy_(torch.arange(len(buffer)))
        read = random_read(random, random_view(random, buffer, pool))
        with kvscope.watch(*given) as w:
            result = read()
        assert reported(w, "read") == {table[n] for n in result.long().ravel().tolist()} - {None}, seed
        assert not reported(w, "write"), seed


def test_copies_pair_each_cell_with_the_one_that_it_came_from(cases):
    copies = 0
    for seed, random, buffer, pool, given, table in cases:
        buffer.copy_(torch.arange(len(buffer)))
        view = random_view(random, buffer, pool)
        dim = random.randrange(view.ndim)
        lead, order = (slice(None),) * dim, torch.randperm(view.shape[dim])
        if len(order) < 2:
            continue
        source, target = order[: len(order) // 2], order[-(len(order) // 2) :]
        if seed % 2:
            source, target = int(source[0]), int(target[0])
        with kvscope.watch(*given) as w:
            view[(*lead, target)] = view[(*lead, source)]
        moved = {(table[old], table[new]) for new, old in enumerate(buffer.long().tolist()) if old != new}
        event, pairs = next(w.trace.events("pool"))[1], set()
        for _, e in w.trace.events("copy"):
            sides = (e.src_slots, e.src_heads), (e.dst_slots, e.dst_heads)
            pairs |= set(zip(*(product_of(event, s, e.layers, h, e.dims) for s, h in sides), strict=True))
        if pairs:
            copies += 1
            assert pairs == moved, seed
        else:
            assert reported(w, "write") == {new for _, new in moved} - {None}, seed
            assert reported(w, "read") == {old for old, _ in moved} - {None}, seed
    assert copies > 25


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_a_view_of_another_dtype(dtype):
    pool = torch.zeros(4, 2, 4, dtype=torch.float16)
    with kvscope.watch(pool, "block token dim") as w:
        pool.view(dtype)[2, 1] = 1
        pool.view(dtype)[0] = pool.view(dtype)[3]
    assert reported(w, "write") == {(5, 0, 0, dim) for dim in range(4)}
    assert [(e.src_slots, e.dst_slots, e.dims) for _, e in w.trace.events("copy")] == [([6, 7], [0, 1], None)]


def test_another_storage_over_the_same_memory():
    memory = np.zeros((4, 2, 3), np.float32)
    with kvscope.watch(torch.from_numpy(memory), "block token dim") as w:
        torch.from_numpy(memory[3]).add_(1)
    assert [e.slots for _, e in w.trace.events("write")] == [[6, 7]]


def test_layers_that_are_alike_give_their_strides():
    with kvscope.watch([torch.zeros(2, 8, 4, 3) for _ in range(3)], "kv block token dim") as w:
        pass
    ((_, pool),) = w.trace.events("pool")
    assert [axis.stride for axis in pool.layout.axes] == [384, 48, 12, 4]


def test_a_huge_flat_slice_is_not_enumerated():
    pool = torch.empty(2, 4096, 16, 8, 128, dtype=torch.uint8)
    with kvscope.watch(pool, "kv block token head dim") as w:
        torch.empty(pool.numel() - 5, dtype=torch.uint8).copy_(pool.view(-1)[5:])
    reads = [event for _, event in w.trace.events("read")]
    sizes = [
        len(e.slots) * len(e.heads or range(8)) * sum(b - a for a, b in e.dims or [(0, 256)]) for e in reads
    ]
    assert sum(sizes) == pool.numel() - 5
    assert len(reads) < 10


@pytest.mark.parametrize(
    ("name", "make", "sizes"),
    [
        ("NHD", lambda: torch.zeros(2, 5, 4, 3, 8), {}),
        ("HND", lambda: torch.zeros(2, 5, 3, 4, 8), {}),
        ("HND", lambda: torch.zeros(2, 5, 3, 4, 8).transpose(2, 3), {}),
        ("NHD", lambda: (torch.zeros(5, 4, 3, 8), torch.zeros(5, 4, 3, 8)), {}),
        ("block-NHD", lambda: torch.zeros(5, 2, 4, 3, 8), {}),
        ("block-NHD", lambda: torch.zeros(5, 2, 4, 3, 8).unbind(1), {}),
        ("LBNHC", lambda: torch.zeros(5, 4, 3, 16).transpose(1, 2), {}),
        ("x-packed", lambda: torch.zeros(2, 5, 96), {"block_size": 4, "heads": 3}),
        ("x-packed", lambda: (torch.zeros(5, 3, 2, 4, 4), torch.zeros(5, 3, 8, 4)), {}),
        ("sglang-NHD", lambda: (torch.zeros(20, 3, 8), torch.zeros(20, 3, 8)), {"block_size": 4}),
    ],
)
def test_a_named_layout_takes_its_sizes_from_the_tensors(name, make, sizes):
    layers = [make(), make()]
    with kvscope.watch(layers, name, **sizes) as w:
        for tensor in layers[1] if isinstance(layers[1], tuple) else [layers[1]]:
            tensor.zero_()
    assert reported(w, "write") == set(product(range(20), [1], range(3), range(16)))
    assert (w.trace[1].blocks, w.trace[1].block_size, w.trace[1].layers) == (5, 4, [0, 1])


POOL = torch.zeros(2, 4, 2)


@pytest.mark.parametrize(
    ("pools", "layout", "options", "message"),
    [
        (POOL, "kv block", {}, r"names 2 axes, and its tensor has shape \(2, 4, 2\)"),
        (POOL, "kv blocks dim", {}, "'blocks' is neither an axis"),
        (POOL, "kv head dim", {}, "must name either `block`"),
        (POOL, "kv block token", {"block_size": 16}, "block_size is 16"),
        (POOL, "kv slot dim", {"block_size": 0}, "at least 1"),
        (POOL, "NHD", {}, "NHD fits its tensor in no way"),
        (POOL, None, {}, "a layout is axis names"),
        (POOL, "kv block dim", {"blocksize": 2}, "no option 'blocksize'"),
        (POOL, "kv block dim", {"host": "cpu"}, "no pool 'cpu'"),
        (POOL.numpy(), "kv block dim", {}, "not this ndarray"),
        ([], "kv block dim", {}, "no tensors"),
        ([POOL] * 2, "kv block dim", {}, "same memory"),
        ([POOL, torch.zeros(2, 5, 2)], "kv block dim", {}, "tensors differ"),
        ((POOL, POOL.clone()), "kv block dim", {}, r"a tuple is \(K, V\)"),
        (torch.zeros(4).expand(2, 4), "kv block", {}, "overlap"),
        (
            POOL,
            named_layout("NHD", layers=1, blocks=9, block_size=2, head_dim=1, dtype="float32"),
            {},
            "past",
        ),
    ],
)
def test_a_bad_description_is_refused(pools, layout, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kvscope.watch(pools, layout, **options)
