"""Alignment, decisions and the command, on small logs such as any engine could write."""

import json
import subprocess
import sys

import pytest
from small_runs import run, write_log

import kvscope
from kvscope.cli import main
from kvscope.log import digests as bits

A, B, C = (number << 40 for number in (1, 2, 3))


def log(
    names=("x", "y"),
    *,
    block=0,
    hit=0,
    victim=0,
    preempt=False,
    decided=1,
    digests=(A, B),
    reply=9,
    machine=None,
):
    rec = kvscope.Recorder()
    rec.config("theirs", machine=machine)
    rec.pool("gpu", blocks=8, block_size=2, digest=bits.SCHEME)
    for number, name in enumerate(names):
        tokens, own = [number + 1, 7], block + number
        rec.request(name, tokens=tokens)
        rec.step()
        rec.lookup(name, hits={"gpu": hit})
        rec.alloc("gpu", blocks=[own], holder=name)
        written = digests if number else digests and (C, C + A)
        rec.write("gpu", name, 0, blocks=[own], length=2, digests=written)
        rec.read("gpu", name, 0, blocks=[own], length=2, digests=written)
        if reply:
            rec.append(name, tokens=[reply])
        rec.store(f"node-{own}", "gpu", block=own, tokens=tokens, request=name)
        rec.finish(name)
    if preempt:
        rec.preempt(names[0])
    rec.evict(f"node-{block + victim}", "gpu")
    rec.decide("all", "length", decided)
    return rec.trace


def test_names_and_block_numbers_are_not_decisions():
    result = kvscope.compare(log(), log(("y", "x"), block=5))
    assert (result.verdict, result.decisions, result.matched) == ("same", None, {"x": "y", "y": "x"})


def test_unmatched_requests_are_named():
    result = kvscope.compare(log(), log(("x", "y", "z")))
    assert result.unmatched == {"a": [], "b": ["z"]}
    assert '1 request of b that the other lacks: "z"' in str(result)
    assert kvscope.compare(log(), kvscope.Recorder()).verdict == "not comparable"


@pytest.mark.parametrize(
    ("change", "kind", "op"),
    [
        ({"hit": 1}, "hit", "lookup"),
        ({"victim": 1}, "eviction", "evict"),
        ({"preempt": True}, "preemption", "preempt"),
        ({"decided": 2}, "decide", "decide"),
    ],
)
def test_each_kind_of_decision(change, kind, op):
    result = kvscope.compare(log(), log(**change))
    first = result.decisions
    assert (first.kind, result.b[first.b.index].op, result.verdict) == (kind, op, "same")
    assert first.a.index == first.b.index
    assert kvscope.compare(log(digests=None), log(digests=None, **change)).verdict == "unknown"


@pytest.mark.parametrize(
    ("digest", "words"),
    [(0, "all zeros"), (B + A * 8 + 1, "NaN"), (B + 2, "heads permuted"), (C, 'position 0 of "x" in a')],
)
def test_digests_that_rounding_cannot_give(digest, words):
    result = kvscope.compare(log(machine="one"), log(machine="another", digests=(A, digest)))
    assert result.verdict == "corruption"
    assert words in result.reason
    assert (result.bytes.request, result.bytes.position, result.b[result.bytes.b.index].op) == (
        "y",
        1,
        "write",
    )


@pytest.mark.parametrize(
    ("machines", "verdict"), [("mm", "corruption"), ("mn", "unknown"), ((None, None), "unknown")]
)
def test_other_bytes_from_equal_work_are_corruption_only_on_one_machine(machines, verdict):
    result = kvscope.compare(log(machine=machines[0]), log(machine=machines[1], digests=(A, 99 << 40)))
    assert (result.verdict, result.advice is None) == (verdict, verdict == "corruption")


def test_tokens_alone_do_not_say_why_they_differ():
    result = kvscope.compare(log(digests=None), log(digests=None, reply=8))
    assert (result.verdict, result.tokens.request, result.tokens.position) == ("unknown", "x", 2)
    assert "no bytes were compared" in kvscope.compare(log(digests=None), log(digests=None)).reason


def test_replies_that_were_not_recorded_are_not_called_equal():
    result = kvscope.compare(log(), log(reply=None))
    assert result.reason == "the decisions and digests are equal; no tokens were compared."
    result = kvscope.compare(log(reply=None, digests=None), log(reply=None, digests=None, hit=1))
    assert (result.verdict, "equal" in result.reason) == ("unknown", False)


def test_a_draft_that_is_rolled_back_is_not_compared():
    def drafting(draft):
        rec = kvscope.Recorder()
        rec.pool("gpu", blocks=1, block_size=4)
        rec.request("x", tokens=[1])
        rec.alloc("gpu", blocks=[0], holder="x")
        rec.append("x", tokens=[draft])
        rec.write("gpu", "x", 0, slots=[0, 1], digests=["first", f"draft {draft}"])
        rec.rollback("x", length=1)
        rec.append("x", tokens=[5])
        return rec

    assert kvscope.compare(drafting(2), drafting(3)).verdict == "same"


def test_the_command(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("a.jsonl", "b.kvtrace", "missing")]
    log().save(paths[0])
    log(digests=(A, 0)).save(paths[1])
    assert main(["compare", paths[0], paths[0]]) == 0
    assert capsys.readouterr().out.startswith("same: ")
    assert main(["compare", *paths[:2], "--json"]) == 1
    data = json.loads(capsys.readouterr().out)
    assert (data["verdict"], data["bytes"]["position"], data["tokens"]) == ("corruption", 1, None)
    assert main(["compare", *paths[1:]]) == 2
    assert "missing" in capsys.readouterr().err
    program = "import sys, kvscope.cli as c; c.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, "compare", *paths[:2]], check=True, capture_output=True)
    with pytest.raises(TypeError, match="b is 3"):
        kvscope.compare(paths[0], 3)


def test_exports_of_one_log_under_two_keys_are_not_called_different(tmp_path):
    path = write_log(tmp_path / "t", [*run(2, digests=[1, 2]), {"op": "end"}])
    keys = b"one key of 16 bytes", b"one key of 16 bytes", None
    first, same, other = (
        kvscope.export(path, tmp_path / f"{n}.jsonl", key=key) for n, key in enumerate(keys)
    )
    assert [kvscope.compare(first, second).verdict for second in (same, other)] == ["same", "not comparable"]
