"""The questions, on logs that leave things out: anonymous and partial accesses, filled pools and cuts."""

import pytest

import kvscope
from kvscope.layouts import Layout


@pytest.fixture
def rec():
    rec = kvscope.Recorder()
    for pool in "gpu", "cpu":
        rec.pool(pool, blocks=4, block_size=2, heads=[0, 1], width=8)
    rec.request("a", [7, 8])
    rec.request("b", [9, 9])
    for holder in "ab":
        (rec.alloc if holder == "a" else rec.hold)("gpu", [0], holder)
    rec.write("gpu", "a", 0, [0, 1])
    return rec


def test_an_anonymous_write_is_unknown_and_not_padding(rec):
    rec.write("gpu", slots=[0], anonymous=True)
    rec.read("gpu", "a", 0, [0, 1])
    answer = rec.trace.why("a", 0)
    assert (answer.verdict, rec.trace.findings) == ("unknown", [])
    assert "no known request" in str(answer)
    rec.write("gpu", "a", 0, [0])
    assert "padding" not in str(answer) + str(rec.trace.why("a", 0))


def test_a_write_to_one_head_leaves_the_others(rec):
    rec.write("gpu", "b", 0, [0], heads=[1])
    rec.read("gpu", "a", 0, [0, 1])
    assert [rec.trace.why("a", 0, head=head).verdict for head in (0, 1)] == ["own", "foreign"]
    assert rec.trace.why("b", 0).verdict == "own"  # by default, the first head that it touched
    with pytest.raises(ValueError, match="no KV for position 0 in head 0"):
        rec.trace.why("b", 0, head=0)


@pytest.mark.parametrize(("dims", "verdict"), [([(0, 4)], "own"), ([(4, 8)], "unwritten")])
def test_a_copy_of_the_keys_brings_no_values(rec, dims, verdict):
    rec.alloc("cpu", [1], "a")
    rec.copy("gpu", [0, 1], "cpu", [2, 3], dims=[(0, 4)])
    rec.read("cpu", "a", 0, [2, 3], dims=dims)
    assert rec.trace.why("a", 1).verdict == verdict
    assert bool(rec.trace.findings) == (verdict != "own")


def test_a_copy_of_some_dims_moves_that_share_of_the_bytes():
    rec = kvscope.Recorder()
    sizes = {"block": 4, "kv": 2, "token": 2, "head": 1, "dim": 4}
    axes = [{"name": name, "size": size, "stride": 2} for name, size in sizes.items()]
    rec.pool("gpu", 4, 2, width=8, layout={"name": "x", "dtype": "float16", "itemsize": 2, "axes": axes})
    assert isinstance(rec.trace[0].layout, Layout)
    for dims in None, [(0, 3), (2, 4)]:
        rec.step()
        rec.copy("gpu", [0, 1], "gpu", [2, 3], dims=dims)
    assert rec.trace.to_xarray().transfer_bytes.values.tolist() == [[32], [16]]


def test_a_filled_pool_holds_what_is_not_known(rec):
    rec.pool("old", 4, 2, heads=[0, 1], width=8, filled=True)
    rec.copy("old", [2], "gpu", [1])
    rec.read("gpu", "a", 0, [0, 1])
    rec.read("old", "b", 0, [4])
    assert [rec.trace.why(*place).verdict for place in (("a", 1), ("b", 0))] == ["unknown"] * 2
    assert "filled before the log began" in str(rec.trace.holders("old", 2))
    rec.alloc("old", [2], "b")
    assert rec.trace.findings == []
    rec.read("old", "b", 0, [4])
    assert rec.trace.why("b", 0).verdict == "unwritten"


def test_a_pool_without_numbers_has_no_holders_to_give(rec):
    rec.pool("GPU", 0, 16, numbered=False)
    with pytest.raises(ValueError, match="gives no block numbers"):
        rec.trace.holders("GPU", 0)


def test_the_opening_of_a_cut_is_not_told_as_history(rec, tmp_path):
    for _ in range(3):
        rec.step()
        rec.read("gpu", "a", 0, [0, 1])
    rec.request("c", [1, 2])
    rec.lookup("c")
    trace = kvscope.load(kvscope.export(rec.trace, tmp_path / "cut.kvtrace", steps=(2, 2), prompts=True))
    answer = trace.why("a", 1)
    assert answer.verdict == "own"
    assert "how it got there was cut" in str(answer)
    assert "writes" not in str(answer)
    assert (trace.why_miss("a").cause, trace.why_miss("a").hit) == ("unknown", None)
    assert "earlier steps were cut" in str(trace.why_miss("c"))


def test_a_trace_tells_what_it_ignores(rec):
    rec.trace.ignore("leak", "race@a.py:1")
    assert rec.trace.ignored == ("leak", "race@a.py:1")
    with pytest.raises(AttributeError):
        rec.trace.ignored = ()


@pytest.mark.parametrize("name", ["copy.jsonl", "copy.kvtrace"])
def test_a_copy_of_a_cut_off_file_does_not_pass_for_whole(lines, write, tmp_path, name):
    trace = kvscope.load(write(write(lines).read_bytes()[:-9]))
    trace.save(tmp_path / name)
    assert "cut off" in trace.check().not_observed[0]
    assert kvscope.load(tmp_path / name).check().not_observed == trace.check().not_observed


def test_drift_after_a_cut_claims_nothing_of_what_was_cut(rec):
    rec.cut(decided={"g": 81})
    rec.cut(decided={"g": 81}, rank=1)
    rec.hold("gpu", [0], "before the cut")
    rec.release("gpu", [0], "before the cut")
    rec.step()
    for rank, value in (0, 1), (1, 1), (0, 2), (1, 3):
        rec.decide("g", "batch", value, rank=rank)
    assert rec.trace.findings[0].details == [
        "They agreed on the 1 decision before it.",
        "Earlier decisions were cut, so they may have parted sooner.",
    ]
