"""`why` and `holders`."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from kvscope.trace import Recorder, load


@pytest.fixture
def round_trip(rec):
    """Alice's KV goes to the host and comes back for Bob, into a block that Eve had used."""
    rec.vocab([7, 8, 9], [" the", " key", " dog"])
    for name, tokens in {"alice": [7, 8], "eve": [9, 8], "bob": [7, 8, 1]}.items():
        rec.request(name, tokens)
    rec.step()
    for name, block in (("alice", 0), ("eve", 1)):
        rec.alloc("gpu", [block], name)
        rec.write("gpu", name, 0, blocks=[block], length=2, stream="compute", at="runner.py:1")
    rec.step()
    rec.alloc("cpu", [3], "cache")
    rec.copy("gpu", [0, 1], "cpu", [6, 7], stream="offload", reason="write-back")
    rec.release("gpu", [0], "alice")
    rec.release("gpu", [1], "eve")
    rec.step()
    rec.alloc("gpu", [1], "cache")
    rec.hold("gpu", [1], "bob")
    rec.table("gpu", "bob", 0, [1])
    return rec


def test_lineage_goes_through_the_host_to_the_first_write(round_trip):
    round_trip.copy("cpu", [6, 7], "gpu", [2, 3], stream="onboard", request="bob")
    round_trip.read("gpu", "bob", 0, length=2, stream="compute")
    trace = round_trip.trace
    answer = trace.why(SimpleNamespace(name="bob"), 1)
    assert answer.verdict == "reused"
    assert [(hop.op, hop.pool, hop.slot, hop.stream) for hop in answer.hops] == [
        ("copy", "gpu", 3, "onboard"),
        ("copy", "cpu", 7, "offload"),
        ("write", "gpu", 1, "compute"),
    ]
    assert [hop.previous and hop.previous[:2] for hop in answer.hops] == [("eve", 1), None, None]
    assert (
        answer.lines[0].text == 'position 1 (" key") of "bob" is KV that "alice" computed for the same prefix'
    )
    assert answer.lines[-1].text.endswith(
        'writes position 1 of "alice" to gpu block 0 (slot 1)  (runner.py:1)'
    )
    assert [trace[line.index].op for line in answer.lines[1:]] == ["read", "copy", "write", "copy", "write"]


def test_the_cursor_shows_the_slot_before_its_copy(round_trip):
    cursor = len(round_trip.trace) - 1
    round_trip.copy("cpu", [6, 7], "gpu", [2, 3])
    early = round_trip.trace.why("bob", 1, at=cursor)
    assert (early.verdict, early.origin) == ("unwritten", None)
    assert '"bob" reuses gpu block 1' in str(early)
    assert 'left over from position 1 of "eve"' in str(early)
    assert round_trip.trace.why("bob", 1, at=cursor + 1).verdict == "reused"


def test_a_finished_request_keeps_its_answer_after_its_block_moves_on(round_trip):
    assert round_trip.trace.why("eve", 0, at=-1).verdict == "own"


def test_foreign_content_is_told_as_it_is(round_trip):
    round_trip.write("gpu", "eve", 0, slots=[2, 3])
    round_trip.read("gpu", "bob", 0, slots=[2, 3])
    answer = round_trip.trace.why("bob", 1)
    assert (answer.verdict, answer.origin.request) == ("foreign", "eve")
    assert 'computed with " dog" in place of " the" at position 0' in str(answer)


def test_kv_of_a_rejected_draft_or_another_identity_is_foreign(rec):
    rec.request("a", [1])
    rec.request("b", [1], identity={"lora": "x"})
    rec.write("gpu", "a", 0, [0, 1])
    rec.append("a", [2])
    rec.read("gpu", "a", 0, [0, 1])
    assert rec.trace.why("a", 1).verdict == "own"
    rec.rollback("a", 1)
    rec.append("a", [3])
    rec.read("gpu", "a", 0, [0, 1])
    rec.read("gpu", "b", 0, [0])
    assert [rec.trace.why("a", position).verdict for position in (0, 1)] == ["own", "foreign"]
    assert 'identity field "lora" is \'x\' here and not set in "a"' in str(rec.trace.why("b", 0))


def test_adopted_content_is_unknown(rec):
    rec.request("a", [1])
    rec.adopt("cpu", [0], "cache")
    rec.copy("cpu", [0], "gpu", [4])
    rec.read("gpu", "a", 0, [4])
    assert rec.trace.why("a", 0).verdict == "unknown"


def test_a_log_without_source_lines_cites_its_own(lines, write):
    assert load(write(lines)).why("ré", 0).lines[-1].text.endswith("(line 5)")


@pytest.mark.parametrize(
    ("ask", "error", "words"),
    [
        (lambda trace: trace.why("alise", 0), ValueError, "did you mean 'alice'"),
        (lambda trace: trace.why("alice", 2), ValueError, "no KV for position 2.*reach position 1"),
        (lambda trace: trace.why("alice", -1), ValueError, "no KV for position -1"),
        (lambda trace: trace.why("alice", 0, layer=5), ValueError, "in layer 5"),
        (lambda trace: trace.why("alice", 0, head=5), ValueError, "not head 5"),
        (lambda trace: trace.why("bob", 0, at=1), ValueError, "unknown request 'bob' by event 1"),
        (lambda trace: trace.why("bob", 0, at=99), IndexError, "outside this trace"),
        (lambda trace: trace.why(3, 0), TypeError, "request or its name"),
        (lambda trace: trace.why_miss("carol"), ValueError, "unknown request"),
        (lambda trace: trace.holders("disk", 0), ValueError, "unknown pool"),
        (lambda trace: trace.holders("gpu", 8), ValueError, "no block 8"),
        (lambda trace: trace.events("cpoy"), ValueError, "did you mean 'copy'"),
    ],
)
def test_a_question_without_an_answer_says_why(round_trip, ask, error, words):
    with pytest.raises(error, match=words):
        ask(round_trip.trace)


@pytest.mark.parametrize("seed", range(25))
def test_lineage_agrees_with_a_simulation_of_every_cell(seed):
    rng, rec = random.Random(seed), Recorder()
    for pool in "pq":
        rec.pool(pool, 3, 2, layers=[4, 5], heads=[0, 1])
    rec.request("a", range(8))
    rec.request("b", range(8))
    cells = {}  # (pool, slot, layer, head) -> (request, position, the events that brought it)
    for _ in range(60):
        pool, request, index = rng.choice("pq"), rng.choice("ab"), len(rec.trace)
        layers = rng.choice([None, [4], [5]])
        kind = rng.choice(["write", "write", "copy", "copy", "alloc", "read"])
        if kind == "alloc":
            block = rng.randrange(3)
            rec.alloc(pool, [block], request)
            cells = {key: cell for key, cell in cells.items() if (key[0], key[1] // 2) != (pool, block)}
        elif kind == "copy":
            source, sources, targets = rng.choice("pq"), rng.sample(range(6), 3), rng.sample(range(6), 3)
            heads = rng.choice([([0, 1], [0, 1]), ([0], [1]), ([1, 0], [0, 1])])
            rec.copy(source, sources, pool, targets, layers=layers, src_heads=heads[0], dst_heads=heads[1])
            old = dict(cells)
            for layer in layers or [4, 5]:
                for src, dst in zip(sources, targets, strict=True):
                    for src_head, dst_head in zip(*heads, strict=True):
                        cell = old.get((source, src, layer, src_head))
                        cells[pool, dst, layer, dst_head] = cell and (*cell[:2], [index, *cell[2]])
        else:
            start, blocks = rng.randrange(4), rng.sample(range(3), 2)
            slots = [blocks[p // 2 - start // 2] * 2 + p % 2 for p in range(start, start + 3)]
            spelling = rng.choice([{"slots": slots}, {"blocks": blocks, "length": 3}, {"length": 3}])
            if spelling == {"length": 3}:
                rec.table(pool, request, start // 2, blocks)
            getattr(rec, kind)(pool, request, start, layers=layers, **spelling)
            for position, slot in enumerate(slots, start):
                layer, head = rng.choice(layers or [4, 5]), rng.randrange(2)
                if kind == "write":
                    cell = (request, position, [len(rec.trace) - 1])
                    cells |= {(pool, slot, layer, h): cell for layer in layers or [4, 5] for h in (0, 1)}
                answer = rec.trace.why(request, position, layer=layer, head=head)
                found = answer.origin and (*answer.origin[:2], [hop.event for hop in answer.hops])
                assert (answer.pool, answer.slot, found) == (pool, slot, cells.get((pool, slot, layer, head)))


def test_each_slot_of_a_long_journey_names_its_previous_owner(rec):
    rng, content, slot, expected = random.Random(0), dict(enumerate(range(8))), 0, []
    rec.request("a", range(8))
    rec.write("gpu", "a", 0, range(8))
    for _ in range(200):
        target = rng.choice([other for other in range(12) if other != slot])
        rec.copy("gpu", [slot], "gpu", [target])
        expected.append(content.get(target))
        content[target], slot = content[slot], target
    rec.read("gpu", "a", 0, [slot])
    hops = rec.trace.why("a", 0).hops
    assert [hop.previous and hop.previous.position for hop in hops] == [*reversed(expected), None]


def test_holders_say_since_when_and_from_where(rec):
    rec.request("a", [1])
    assert "never been held" in str(rec.trace.holders("gpu", 2))
    rec.alloc("gpu", [1, 2], "a", step=3, at="pool.py:9")
    rec.hold("gpu", [2], "cache", step=4, at="tree.py:5")
    rec.finish("a")
    answer = rec.trace.holders("gpu", 2)
    assert answer.holdings == [("a", 3, 3, "pool.py:9"), ("cache", 4, 4, "tree.py:5")]
    assert answer.lines[0].text == 'gpu block 2 is held by "a" and "cache"'
    assert '"a" finishes, and has not released it' in answer.lines[-1].text
    rec.release("gpu", [1], "a")
    assert rec.trace.holders("gpu", 1).lines[-1].index == len(rec.trace) - 1
    assert rec.trace.holders("gpu", 1, at=-2).names == ["a"]


def test_holders_agree_with_counting(rec):
    rng, counts, history = random.Random(1), {block: Counter() for block in range(3)}, []
    for _ in range(150):
        block, holder = rng.randrange(3), rng.choice("xyz")
        op = rng.choice(["hold", "release", "release"]) if counts[block].total() else "alloc"
        getattr(rec, op)("gpu", [block], holder)
        counts[block] = (
            counts[block] - Counter(holder) if op == "release" else counts[block] + Counter(holder)
        )
        history.append((len(rec.trace) - 1, block, counts[block]))
    for at, block, expected in history:
        assert Counter(rec.trace.holders("gpu", block, at=at).names) == expected


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ({"identity": {"scale": 1}}, {"identity": {"scale": 1.0}}, "reused"),
        ({"identity": {"scale": 1}}, {"identity": {"scale": True}}, "foreign"),
        ({"spans": [(0, "cat"), (0, "dog")]}, {"spans": [(0, "dog"), (0, "cat")]}, "reused"),
        ({"spans": [(0, "cat"), (0, "dog")]}, {"spans": [(0, "dog")]}, "foreign"),
    ],
)
def test_why_compares_identities_as_the_checks_do(rec, ours, theirs, verdict):
    rec.request("first", [1], **theirs)
    rec.request("second", [1], **ours)
    rec.alloc("gpu", [0], "first")
    rec.write("gpu", "first", 0, [0])
    rec.read("gpu", "second", 0, [0])
    assert rec.trace.why("second", 0).verdict == verdict
    assert bool(rec.trace.findings) == (verdict == "foreign")


def test_kv_that_went_to_the_sink_is_lost(rec):
    rec.pool("padded", blocks=2, block_size=2, sink=[1])
    rec.request("first", [1])
    rec.write("padded", "first", 0, [2])
    rec.read("padded", "first", 0, [2])
    assert rec.trace.why("first", 0).verdict == "unwritten"
    assert [finding.kind for finding in rec.trace.findings] == ["unwritten-read"]
