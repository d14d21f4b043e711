"""Short logs that stand for far more than they spell out, and large ones that real engines could write."""

import json

from kvscope.log.events import MAX_BLOCK_SIZE, MAX_BLOCKS, MAX_IDS, MAX_POSITION

IDS = list(range(MAX_IDS))


def pool(blocks=MAX_BLOCKS, size=16, name="p", **fields):
    return {"op": "pool", "pool": name, "blocks": blocks, "block_size": size, **fields}


def request(name="r", tokens=(1, 2)):
    return {"op": "request", "request": name, "tokens": list(tokens)}


def on(op, **fields):
    return {"op": op, "pool": "p", "request": "r", **fields}


def alloc(blocks, **fields):
    return {"op": "alloc", "pool": "p", "blocks": list(blocks), "holder": "r", **fields}


def begin(blocks=1, **fields):
    return [pool(**fields), request(), alloc(range(blocks)), on("write", slots=[0])]


def everyone_syncs(ranks, step=0):
    """An all-reduce: rank 0 hears from all, and all hear from it."""
    yield from ({"op": "record", "event": f"up{rank}", "rank": rank, "step": step} for rank in range(ranks))
    yield from ({"op": "sync", "event": f"up{rank}", "step": step} for rank in range(ranks))
    yield {"op": "record", "event": "down", "step": step}
    yield from ({"op": "sync", "event": "down", "rank": rank, "step": step} for rank in range(ranks))


WHOLE = {"blocks": list(range(64)), "length": MAX_POSITION}
COPY = {"op": "copy", "src": "p", "dst": "p"}

COSTLY = {
    "10^12 blocks": lambda: [*begin(), pool(10**12, name="q")],
    "large blocks, allocated": lambda: begin(20_000, size=MAX_BLOCK_SIZE),
    "large blocks, read": lambda: [
        *begin(size=MAX_BLOCK_SIZE),
        on("read", slots=[n * MAX_BLOCK_SIZE for n in range(20_000)]),
    ],
    "large blocks, many streams": lambda: [
        *begin(size=MAX_BLOCK_SIZE),
        *(on("read", slots=[0], stream=f"s{n}") for n in range(5000)),
    ],
    "layers and heads": lambda: [
        *begin(layers=IDS, heads=IDS),
        *(on("write", slots=[0], **{axis: [n]}) for axis in ("layers", "heads") for n in IDS),
    ],
    "layers of many blocks": lambda: [
        *begin(4000, layers=IDS),
        on("table", start=0, blocks=list(range(4000))),
        *(on("read", length=64_000, layers=[n]) for n in IDS),
    ],
    "dims": lambda: [
        *begin(width=MAX_BLOCK_SIZE),
        *(on("write", slots=[0], dims=[[n, MAX_BLOCK_SIZE]]) for n in range(2000)),
    ],
    "wide pools": lambda: begin() + [pool(name=f"q{n}", width=MAX_BLOCK_SIZE) for n in range(2000)],
    "swapped heads": lambda: [
        *begin(4000, size=1, heads=IDS),
        COPY | {"src_slots": [0] * 8000, "dst_slots": [1] * 8000, "dst_heads": IDS[::-1]},
    ],
    "writes with no tokens": lambda: begin(64, size=MAX_BLOCK_SIZE) + [on("write", **WHOLE)] * 100,
    "reads with no tokens": lambda: [
        *begin(64, size=MAX_BLOCK_SIZE),
        *(on("read", **WHOLE, stream=f"s{n}") for n in range(100)),
    ],
    "stray writes": lambda: begin(size=MAX_BLOCK_SIZE) + [on("write", **WHOLE, request=None)] * 5,
    "tables that start late": lambda: [
        *begin(size=1),
        *(on("table", start=MAX_POSITION, blocks=[0], row=n) for n in range(1000)),
    ],
    "accesses that start late": lambda: [
        *begin(size=1),
        *(request(f"r{n}") for n in range(1000)),
        *(on("read", request=f"r{n}", start=MAX_POSITION, slots=[0]) for n in range(1000)),
    ],
    "a table of -1": lambda: [
        *begin(size=1),
        on("table", start=MAX_POSITION, blocks=[0]),
        *[on("read", length=MAX_POSITION)] * 1000,
    ],
    "streams that race": lambda: begin() + [on("write", slots=[0], stream=f"s{n}") for n in range(20_000)],
    "ranks that all sync": lambda: [*begin(), *everyone_syncs(10_000)],
    "holders and ends": lambda: begin(20_000) + [{"op": "end"}] * 20_000,
}
"""Each would take gigabytes or minutes."""


def long_context(tokens, size):
    blocks = list(range(-(-(tokens + 8) // size)))
    yield pool(10_000_000 // size, size, layers=list(range(128)))
    yield request(tokens=[n * n % 50_021 for n in range(tokens)])
    yield from (alloc(blocks), on("table", start=0, blocks=blocks), on("write", length=tokens))
    for step in range(8):
        yield {"op": "append", "request": "r", "tokens": [step], "step": step}
        yield on("write", start=tokens + step, length=1, step=step)
        yield on("read", length=tokens + step + 1, step=step)


def by_layer(tokens=8192):
    yield from (pool(1024, layers=list(range(128))), request(tokens=range(tokens)))
    yield from (alloc(range(tokens // 16)), on("table", start=0, blocks=list(range(tokens // 16))))
    yield from (on(op, length=tokens, layers=[n]) for n in range(128) for op in ("write", "read"))


def many_ranks(ranks=1024):
    yield request()
    for rank in range(ranks):
        own = {"pool": f"p{rank}", "rank": rank}
        yield from (pool(64, name=f"p{rank}", rank=rank), alloc([0], **own))
        yield from (on(op, slots=[0, 1], stream=f"s{rank}", **own) for op in ("write", "read"))
    for step in range(3):
        yield from everyone_syncs(ranks, step)
        yield from (
            {"op": "decide", "group": "g", "what": "w", "value": step, "rank": n} for n in range(ranks)
        )


REAL = {
    "the largest pool": begin,
    "a million tokens": lambda: long_context(1_000_000, 16),
    "ten million pages of one slot": lambda: long_context(131_072, 1),
    "128 layers, one at a time": by_layer,
    "1,024 ranks": many_ranks,
}


def save(lines, path):
    with path.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return path
