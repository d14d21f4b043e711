from random import Random

import pytest

import kvscope
from kvscope.analysis.ordering import Ordering, lane_of
from kvscope.log import events


def rank_with_pool(**request):
    rec = kvscope.Recorder()
    rec.pool("gpu", blocks=4, block_size=2)
    rec.pool("store", blocks=8, block_size=2, tier="storage")
    rec.request("a", **{"tokens": [7, 8]} | request)
    return rec


def hand_off(*, reader_tokens=(7, 8), writer_evicts=False):
    """The reader comes first, so only causality can put the writer's lines before its own."""
    writer, reader = rank_with_pool(), rank_with_pool(tokens=reader_tokens)
    writer.alloc("gpu", [1], "a")
    writer.write("gpu", "a", 0, [2, 3])
    writer.alloc("store", [0], "cache")
    writer.copy("gpu", [2, 3], "store", [0, 1])
    writer.record("put-1")
    if writer_evicts:
        writer.release("store", [0], "cache")
    writer.release("gpu", [1], "a")
    reader.alloc("store", [0], "cache")
    reader.sync("put-1")
    reader.adopt("store", [1], "cache")
    reader.alloc("gpu", [1], "a")
    reader.copy("store", [2, 3], "gpu", [2, 3])
    reader.read("gpu", "a", 0, [2, 3])
    reader.release("gpu", [1], "a")
    for rec in (writer, reader):
        rec.finish("a")
        rec.end()
    return [reader.trace, writer.trace]


def ops(trace, *names):
    return [event for _, event in trace.events(*names)]


@pytest.mark.parametrize("evicts", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "kvtrace"])
def test_a_get_reads_what_another_log_put(tmp_path, evicts, suffix):
    kvscope.merge(hand_off(writer_evicts=evicts)).save(tmp_path / f"merged.{suffix}")
    trace = kvscope.load(tmp_path / f"merged.{suffix}")
    assert trace.findings == []
    assert sorted(pool.pool for pool in ops(trace, "pool")) == ["gpu@0", "gpu@1", "store"]
    assert [event.op for event in ops(trace, "request", "finish", "end", "adopt")] == [
        "request",
        "finish",
        "end",
    ]
    assert len(trace.why("a", 1).hops) == 3  # the get, the put, and the other rank's write


def test_a_wrong_entry_shows_only_in_the_merged_trace():
    logs = hand_off(reader_tokens=[7, 9])
    assert [log.findings for log in logs] == [[], []]
    trace = kvscope.merge(logs)
    assert [event.request for event in ops(trace, "request")] == ["a@0", "a@1"]
    assert [finding.kind for finding in trace.findings] == ["foreign-read"]


def test_a_put_that_is_in_no_log_stays_adopted():
    trace = kvscope.merge([hand_off()[0], rank_with_pool().trace])
    assert len(ops(trace, "adopt")) == 1
    assert trace.findings == []
    assert [end.ranks for end in ops(trace, "end")] == [[0]]


def test_tokens_are_given_once_however_the_ranks_cut_them():
    first, second = rank_with_pool(), rank_with_pool(tokens=[7, 8, 1, 2])
    first.append("a", [1])
    second.append("a", [3])
    lines = ops(kvscope.merge([first.trace, second.trace]), "request", "append")
    assert [line.tokens for line in lines] == [[7, 8], [1], [2], [3]]


def test_a_request_that_is_rolled_back_stays_apart():
    recorders = [rank_with_pool(), rank_with_pool()]
    for rec in recorders:
        rec.alloc("gpu", [0], "a")
        rec.write("gpu", "a", 0, [0, 1])
        rec.read("gpu", "a", 0, [0, 1])
        rec.rollback("a", 1)
        rec.append("a", [9])
    trace = kvscope.merge([rec.trace for rec in recorders])
    assert [line.holder for line in ops(trace, "alloc")] == ["a@0", "a@1"]
    assert trace.findings == []


def random_run(seed):
    """Each rank's log, and the edges between lines, which are told apart by their `at`."""
    random = Random(seed)
    recorders = [kvscope.Recorder() for _ in range(random.randint(2, 4))]
    before, last, queues = {}, {}, {}
    for number in range(80):
        rank, other = random.sample(range(len(recorders)), 2)
        rec, line = recorders[rank], f"line:{number}"
        stamp = {"at": line, "t": random.random()}  # times that say nothing
        causes = [last[rank]] if rank in last else []
        if queues.get((other, rank)) and random.random() < 0.7:
            name, sent = queues[other, rank].pop(0)
            rec.sync(name, **stamp)
            causes.append(sent)
        elif random.random() < 0.7:
            name = f"{rank} to {other}" + f", message {number}" * (seed % 2)
            rec.record(name, **stamp)
            queues.setdefault((rank, other), []).append((name, line))
        else:
            rec.step()
            rec.record("same name on every rank", "compute", **stamp)
        before[line] = {line}.union(*(before[cause] for cause in causes))
        last[rank] = line
    return [rec.trace for rec in recorders], before


def test_the_merged_order_is_exactly_that_of_the_messages(full):
    for seed in range(400 if full else 40):
        logs, before = random_run(seed)
        ordering, seen = Ordering(), {}
        for index, event in kvscope.merge(logs).events("record", "sync"):
            ordering.apply(index, event)
            seen[event.at] = (index, lane_of(None, event.rank))
            clock = ordering.host(event.rank)
            known = {line for line, (at, lane) in seen.items() if clock.get(lane, -1) >= at}
            assert known == before[event.at], seed
        assert seen.keys() == before.keys()


def test_ranks_go_step_by_step_and_keep_their_own_numbers():
    logs = []
    for rank in (5, 2):
        logs.append(kvscope.Recorder())
        for _ in range(3):
            logs[-1].step(rank=rank)
    merged = kvscope.merge([rec.trace for rec in logs])
    assert [(line.step, line.rank) for line in merged] == [(step, r) for step in range(3) for r in (2, 5)]


def test_a_log_that_is_cut_off_is_merged_up_to_the_cut(tmp_path):
    reader, writer = hand_off()
    path = tmp_path / "writer.jsonl"
    writer.save(path)
    text = path.read_text()
    path.write_text(text[: text.index("put-1")])
    trace = kvscope.merge([reader, path])
    assert trace.findings == []
    assert trace.log.notes[0].startswith("rank 1: ")
    assert [len(line.ranks) for line in trace if isinstance(line, events.End)] == [1]


def test_bad_input_is_named():
    first, second, third = (kvscope.Recorder() for _ in range(3))
    first.sync("y")
    first.record("x")
    second.sync("x")
    second.record("y")
    third.record("y")
    with pytest.raises(kvscope.TraceError, match="rank 0 for 'y', rank 1 for 'x'"):
        kvscope.merge([first.trace, second.trace])
    with pytest.raises(kvscope.TraceError, match="which 2 other ranks record"):
        kvscope.merge([first.trace, second.trace, third.trace])
    with pytest.raises(kvscope.TraceError, match="log 0 holds 2 ranks"):
        kvscope.merge([kvscope.merge(hand_off()), third.trace])
    with pytest.raises(TypeError, match="a list of traces"):
        kvscope.merge("one.jsonl")
    with pytest.raises(ValueError, match="no logs"):
        kvscope.merge([])
