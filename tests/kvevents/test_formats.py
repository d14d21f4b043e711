"""Each form that an engine's events take."""

import json
import random
from collections import Counter

import pytest
from kvwire import CLEARED, counts, final, held, message, removed, said, stored, trt, trt_block, trt_events

from kvscope.analysis.narration import narrate
from kvscope.analysis.state import State
from kvscope.log.events import Adopt, Cut, Decide, Note, Pool, Request, Write

HEAD = ["BlockStored", [1], None, [4, 5], 2]


@pytest.mark.parametrize(
    ("event", "identity"),
    [
        ([*HEAD, None], {}),
        ([*HEAD, 3, "GPU"], {"adapter": 3}),
        ([*HEAD, 3, None, "sql"], {"adapter": "sql"}),
        ([*HEAD, None, "GPU", {"cache_salt": "s"}], {"salt": "s"}),
        ([*HEAD, 3, "GPU", "a", [["a", "a"]], 0, "mamba", None, "LOCAL", 7], {"adapter": "a", "salt": "a"}),
        (stored([1], None, [4, 5], extra_keys=[[["img", 3], b"\x01"]]), {"media": ["img", "01"]}),
        (stored([1], None, [4, 5], cache_salt="s", lora_name="a", novel=1), {"adapter": "a", "salt": "s"}),
        (stored([1], None, [(4, 5), (5, 6)]), {}),
        (stored([1], None, [4, 5], size=16), {}),
    ],
)
def test_stores(opened, event, identity):
    state = final(opened([message(0, event, rank=None)]))
    assert held(state) == {("GPU", "1"): 1}
    assert (state.nodes["1"].tokens, state.nodes["1"].identity) == ([4, 5], identity)


def test_hashes(opened):
    hashes = [2**64 - 1, 2**64 - 2, -1, bytes(31) + b"a", b"a" + bytes(31)]
    assert len(final(opened([message(0, stored(hashes))])).nodes) == 5
    assert not final(opened([message(0, stored(hashes), ["BlockRemoved", hashes])])).nodes
    line = {"seq": 0, "payload": [0, [stored([{"hex": "ab"}, {"hex": "cd"}])]]}
    assert final(opened(json.dumps(line).encode())).nodes["cd"].parent == "ab"


def test_random_streams(opened):
    tiers = {"GPU": "device", "CPU": "host", "CPU_PINNED": "host", "DISK": "storage"}
    for seed in range(20):
        rng, cache, messages, numbers, totals = random.Random(seed), Counter(), [], Counter(), [0, 0]
        for _ in range(150):
            key = rank, medium, group, name = [
                rng.choice(x) for x in ((0, 1), list(tiers), (0, 1), (1, 2, 3))
            ]
            if (roll := rng.random()) < 0.02:
                event, cache = CLEARED, Counter({key: n for key, n in cache.items() if key[0] != rank})
            elif roll < 0.6:
                event = stored([name], name - 1 or None, medium=medium, group_idx=group)
                cache[tuple(key)] += 1
                totals[0] += 1
            else:
                event = removed([name], medium=medium, group_idx=group)
                cache -= Counter([tuple(key)])
                totals[1] += 1
            messages.append(message(numbers[rank], event, rank=rank))
            numbers[rank] += 1
        trace = opened(messages)
        state, expected = final(trace), Counter()
        for (rank, medium, group, name), copies in cache.items():
            suffix = "/1" * group + "@1" * rank
            expected[medium + suffix, f"{name}{suffix}"] = copies
            pool = state.pools[medium + suffix]
            assert (pool.tier, pool.rank) == (tiers[medium], rank)
        assert held(state) == expected
        assert list(counts(trace)) == totals
        assert sum(state.resident.values()) == cache.total()


def test_stores_without_tokens(opened):
    offload = stored([1, 9], tokens=[], size=0, medium="CPU")
    messages = [message(0, stored([1])), message(1, offload)]
    trace = opened(messages)
    nodes = final(trace).nodes
    assert (nodes["1"].tokens, list(nodes["1"].blocks)) == ([0, 1], ["GPU", "CPU"])
    assert nodes["9"].parent not in (None, "1")
    assert "without tokens" in said(trace)
    node = final(opened([*messages, message(2, stored([9], 1, [7, 8]))])).nodes["9"]
    assert (node.parent, node.tokens, list(node.blocks)) == ("1", [7, 8], ["CPU", "GPU"])


def test_a_window_skips_hashes_so_tokens_are_not_guessed(opened):
    assert final(opened([message(0, stored([3], tokens=[1, 2, 3, 4]))])).nodes["3"].tokens == []


def test_late_start_is_no_alarm(opened):
    events = removed([5]), stored([7], parent=6)
    trace = opened([message(40, *events)])
    assert (counts(trace), trace.findings, final(trace).nodes["7"].parent) == ((1, 1), [], "6")
    assert "starts at batch 40" in said(trace)
    assert [event.at for _, event in trace.events("store")] == ["batch 40"]
    assert "never announced" not in said(trace)
    assert "never announced" in said(opened([message(0, *events)]))


def test_gaps(opened):
    assert "gap of 3 batches (2 to 4)" in said(opened([message(n, stored([n])) for n in (0, 1, 5)]))
    many = opened([message(2 * n, stored([n])) for n in range(500)])
    assert "499 batches are missing, in 499 gaps" in said(many)
    assert len(many.check().not_observed) < 40


def test_repeats_latecomers_and_restarts(opened):
    first = [message(n, stored([n + 1])) for n in range(4)]
    assert counts(opened([*first, *first[1:]])) == (4, 0)
    late = opened([first[0], first[2], first[1]])
    assert (counts(late), "left out" in said(late)) == ((2, 0), True)
    restarted = opened([*first, message(0, stored([9]), at=500.0)])
    assert (list(final(restarted).nodes), counts(restarted)) == (["9"], (5, 0))
    assert "restarted" in said(restarted)


def test_two_engines_on_one_socket(opened):
    trace = opened([message(n, stored([n]), topic=topic) for n in range(2) for topic in (b"a", b"b")])
    assert final(trace).resident == {"GPU": 2, "GPU@1": 2}


def test_unknown_types(opened):
    trace = opened([message(0, {"type": "BlockPinned"}, ["BlockWarmed", 1], stored([1]))])
    assert counts(trace) == (1, 0)
    assert all(f'"{tag}" were skipped' in said(trace) for tag in ("BlockPinned", "BlockWarmed"))


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda events: json.dumps(events, indent=2, sort_keys=True),
        lambda events: "\n".join(map(json.dumps, events)),
        lambda events: f"[]\n{json.dumps(events[:2])}\n[]{json.dumps(events[2:])}",
    ],
)
def test_trtllm(opened, write):
    trace = opened(write(trt_events()).encode())
    state = final(trace)
    assert held(state) == {("GPU", str(2**64 - 1)): 1, ("CPU", "2"): 1}
    assert (state.nodes["2"].parent, state.nodes["2"].tokens) == (str(2**64 - 1), [7, 8])
    assert counts(trace) == (3 + 2, 1 + 2)  # a move is one of each
    last = trace.to_xarray().isel(step=-1)
    assert last.occupancy.sel(state=["free", "cached"]).values.tolist() == [[7, 1], [15, 1]]
    assert (last.tier.values.tolist(), last.block_size.values[0]) == (["device", "host"], 2)
    assert "gap" not in said(trace)


def test_trtllm_ranks_windows_and_gaps(opened):
    block = trt_block("ab12", ["digest", 4], cache_salt="s", mm_keys=[{"type": "mm_key", "hash": "ff"}])
    events = [
        trt(0, "stored", rank=0, blocks=[block]),
        trt(0, "stored", rank=1, blocks=[block]),
        trt(1, "stored", rank=1, window=128, blocks=[block]),
        trt(4, "removed", rank=1, block_hashes=["ab12"]),
        trt(5, "novel", rank=1),
    ]
    trace = opened(json.dumps(events).encode())
    state = final(trace)
    assert held(state) == {("GPU", "ab12"): 1, ("GPU/1@1", "ab12/1@1"): 1}
    assert state.nodes["ab12"].identity == {"salt": "s", "media": ["ff"]}
    assert "rank 1 has a gap of 2 batches" in said(trace)
    assert '"novel"' in said(trace)


def test_keyed_values_narrate():
    state = State()
    assert state.text([7, 1 << 52 | 0xABC3FA]) == " 7 ·3fa"
    for event in (Note("miss", "#0123456789abcdef"), Decide("pp", "batch", "#0123456789abcdef")):
        assert "a withheld value (#0123456789abcdef)" in narrate(event, state.apply(event), state)


def test_cuts_and_anonymous_writes_narrate():
    state = State()
    events = [Cut(), Pool("gpu", 1, 2), Request("a", [7, 8]), Adopt("gpu", [0], "a")]
    events += [Write("gpu", "a", 0, [0, 1]), Write("gpu", None, 0, [1], anonymous=True)]
    sentences = [narrate(event, state.apply(event), state) for event in events]
    assert sentences[0].startswith("Earlier steps were cut")
    assert sentences[-1] == "1 slot is written to gpu block 0, for no known request."
    assert state.blocks["gpu"][0].tokens == [7, None]


def test_pools_take_their_block_size_from_stored_blocks(opened):
    def sizes(content):
        return [(pool.pool, pool.blocks, pool.block_size) for _, pool in opened(content).events("pool")]

    assert sizes(json.dumps(trt_events()).encode()) == [("GPU", 8, 2), ("CPU", 16, 2)]
    assert sizes(json.dumps(trt_events()[:1]).encode()) == [("GPU", 8, 1), ("CPU", 16, 1)]
    assert sizes([message(40, removed([5])), message(41, stored([7], size=16))]) == [("GPU", 0, 16)]
    partial_first = [trt(n, "stored", blocks=[trt_block(n, range(size))]) for n, size in enumerate([3, 32])]
    assert "more tokens than the 3" in said(opened(json.dumps(partial_first).encode()))


@pytest.mark.parametrize(
    ("messages", "words", "is_gap"),
    [
        ([message(0, stored([1])), message(2, stored([2]))], "has a gap", True),
        ([message(n, stored([n])) for n in (0, 2, 1)], "were left out", True),
        ([message(0, stored([1]), {"type": "BlockPinned"})], "unknown type", True),
        ([message(0, stored([1]), removed([2]))], "never announced", True),
        ([message(9, stored([1]))], "starts at batch 9", False),
        ([message(0, stored([1], tokens=[]))], "without tokens", False),
        ([message(0, stored([1]), stored([1]))], "kv_cache_report_mode", False),
        ([message(0, stored([1], medium="CPU"), CLEARED)], "may keep what it has offloaded", False),
    ],
)
def test_missed_events_are_gaps_and_the_rest_are_caveats(opened, messages, words, is_gap):
    report = opened(messages).check()
    (sentence,) = (sentence for sentence in report.not_observed if words in sentence)
    assert (sentence in report.gaps) == is_gap
