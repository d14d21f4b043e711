"""Messages as engines send them, and what a trace makes of them."""

import time
from collections import Counter
from pathlib import Path

import msgspec

from kvscope.analysis.state import State

CAPTURES = Path(__file__).parents[1] / "data/captures"
CLEARED = {"type": "AllBlocksCleared"}


def stored(hashes, parent=None, tokens=None, size=2, **fields):
    tokens = list(range(size * len(hashes))) if tokens is None else tokens
    first = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens, "block_size": size}
    return {"type": "BlockStored", **first, "lora_id": None, "medium": "GPU", **fields}


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **fields}


def message(number, *events, rank=0, topic=b"kv", at=None):
    payload = [100.0 + number if at is None else at, events, *([] if rank is None else [rank])]
    return [topic, number.to_bytes(8, "big"), msgspec.msgpack.encode(payload)]


def sample(name):
    return msgspec.msgpack.decode((CAPTURES / name / "frames.msgpack").read_bytes())


def trt(number, kind, window=4096, rank=None, **data):
    ranked = {} if rank is None else {"attention_dp_rank": rank}
    return {"event_id": number, "data": {"type": kind, **data}, "window_size": window, **ranked}


def trt_block(name, tokens, level=0, **fields):
    tokens = [{"type": "unique_token", "token_id": token, "token_extra_id": 0} for token in tokens]
    return {"type": "stored_block", "block_hash": name, "tokens": tokens, "cache_level": level, **fields}


def trt_events():
    def moved(old, new):
        return {"type": "event_diff", "old_value": old, "new_value": new}

    return [
        trt(0, "created", num_blocks_per_cache_level=[8, 16]),
        trt(1, "stored", parent_hash=None, blocks=[trt_block(2**64 - 1, [5, 6]), trt_block(2, [7, 8])]),
        trt(2, "stored", parent_hash=2, blocks=[trt_block(3, [9])]),
        trt(3, "updated", block_hash=3, cache_level=moved(0, 1), priority=None),
        trt(4, "updated", block_hash=2, cache_level=None, priority=moved(35, 80)),
        trt(5, "updated", block_hash=2, cache_level=moved(0, 1)),
        trt(6, "removed", block_hashes=[3]),
    ]


def final(trace):
    state = State()
    for event in trace:
        state.apply(event)
    return state


def held(state):
    """Copies by pool and node."""
    pairs = ((pool, name, node) for name, node in state.nodes.items() for pool in node.blocks)
    return Counter({(pool, name): node.repeats.get(pool, 1) for pool, name, node in pairs})


def counts(trace):
    summary = trace.check().summary
    return summary["blocks_stored"], summary["blocks_removed"]


def said(trace):
    return "\n".join(trace.check().not_observed)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
