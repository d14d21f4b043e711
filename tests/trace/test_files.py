"""Reading and writing event logs and trace files."""

import json
import os
import random
import struct
import threading
import zlib

import msgspec
import pytest

from kvscope.log import chunks, events, jsonl, store
from kvscope.trace import Recorder, TraceError, load

FORMS = ["run.jsonl", "run.kvtrace"]


def frame(lines):
    body = zlib.compress(msgspec.msgpack.encode(lines))
    return struct.pack("<II", len(body), len(lines)) + body


@pytest.mark.parametrize("name", FORMS)
def test_a_long_trace_survives_saving_and_is_known_by_its_content(rec, tmp_path, name):
    rec.request("a", [1, 2**64 - 1], identity={"lora": {"rank": [8, None]}}, spans=[(1, "cat.png")])
    for number in range(2 * store.CHUNK_EVENTS):
        rec.emit(events.Write("gpu", "a", number, [number], digests=[2**64 - 1], rank=1))
    rec.trace.save(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(b'{"op":"pool"' if name == FORMS[0] else chunks.MAGIC)
    (tmp_path / name).rename(tmp_path / "no-extension")
    assert list(load(tmp_path / "no-extension")) == list(rec.trace)


def test_a_saved_log_spells_out_the_fields_that_the_contract_requires(rec, tmp_path):
    rec.write("gpu", slots=[0], request=None, start=0)
    rec.trace.save(tmp_path / "run.jsonl")
    line = json.loads((tmp_path / "run.jsonl").read_text().splitlines()[-1])
    assert (line["request"], line["start"]) == (None, 0)


@pytest.mark.parametrize("name", FORMS)
def test_a_failed_save_leaves_the_old_file(rec, tmp_path, name):
    (tmp_path / name).write_text("old")
    rec.emit(events.Decide("g", "what", object()))
    with pytest.raises(TypeError):
        rec.trace.save(tmp_path / name, force=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


def test_large_events_are_split_into_chunks_that_can_be_read(rec, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "SPLIT_BYTES", 2_000)
    monkeypatch.setattr(chunks, "MAX_CHUNK_BYTES", 4_000)
    for _ in range(30):
        rec.read("gpu", slots=range(300))
    before = list(rec.trace)
    rec.flush()
    rec.trace.save(tmp_path / "run")
    assert list(load(tmp_path / "run")) == list(rec.trace) == before
    assert list(rec.trace.log.backwards(20)) == list(enumerate(before))[20::-1]


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "\n \t\r\n"),
        lambda text: text.rstrip(),
        lambda text: text + "  ",
        lambda text: text.replace('{"op"', '{"mine": {"op": [1e3]}, "op"'),
        lambda text: "".join(
            json.dumps(json.loads(line), sort_keys=True) + "\n" for line in text.splitlines()
        ),
    ],
)
def test_other_spellings_read_like_the_clean_log(lines, write, respell):
    clean = write(lines)
    trace = load(write(respell(clean.read_bytes().decode()).encode(), "other.jsonl"))
    assert (list(trace), trace.log.notes) == (list(load(clean)), [])


def test_events_know_their_lines_across_batches(lines, write, monkeypatch):
    monkeypatch.setattr(jsonl, "BATCH_BYTES", 50)
    rng = random.Random(0)
    text = "".join("\n" * rng.randrange(3) + json.dumps(line) + "\n" for line in lines)
    log = load(write(text.encode())).log
    expected = [f"line {number}" for number, line in enumerate(text.splitlines(), 1) if line]
    assert [log.line(index) for index in range(len(log))] == expected


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_log_can_come_through_a_pipe(lines, write, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[write(lines).read_bytes()], daemon=True).start()
    assert len(load(pipe)) == len(lines)


@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_log_cut_at_any_byte_gives_all_before_it(lines, write, ascii_only):
    data = "".join(json.dumps(line, ensure_ascii=ascii_only) + "\n" for line in lines).encode()
    whole = list(load(write(data)))
    for cut in range(data.index(b"\n"), len(data)):
        trace = load(write(data[:cut]))
        complete = data[: cut + 1].count(b"\n")
        assert list(trace) == whole[:complete]
        if b"\n" in data[cut - 1 : cut + 1]:
            assert not trace.log.notes
        else:
            assert f"line {complete + 1} is cut off" in trace.log.notes[0]


def test_a_trace_cut_at_any_byte_gives_its_whole_chunks(lines, write):
    first, second = chunks.HEADER + frame(lines[:5]), frame(lines[5:])
    for cut in range(1, len(second)):
        trace = load(write(first + second[:cut]))
        assert len(trace) == 5
        assert "cut off" in trace.log.notes[0]
        assert "cut off" in repr(trace)


ACCESS = {"op": "read", "pool": "gpu", "request": "ré", "start": 0}
COPY = {"op": "copy", "src": "cpu", "src_slots": [0], "dst": "gpu", "dst_slots": [0]}
POOL = {"op": "pool", "pool": "new", "blocks": 1, "block_size": 1}
DEEP = json.loads("[" * 40 + "]" * 40)

BAD_MEANING = [
    (ACCESS | {"slots": [0], "pool": "gpu0"}, "unknown pool 'gpu0' (did you mean 'gpu'?)"),
    (ACCESS | {"slots": [0], "request": "bob"}, "unknown request 'bob'"),
    (ACCESS | {"slots": [0], "layers": [3]}, "pool 'gpu' has no layer 3"),
    ({"op": "finish", "request": "bob"}, "unknown request"),
    ({"op": "release", "pool": "disk", "blocks": [], "holder": "x"}, "unknown pool"),
    ({"op": "lookup", "request": "ré", "hits": {"disk": 1}}, "unknown pool"),
    (COPY | {"dst": "disk"}, "unknown pool 'disk'"),
    (COPY | {"src_heads": [1]}, "pool 'cpu' has no head 1"),
    (COPY | {"dst_heads": [1]}, "pool 'gpu' has no head 1"),
    (POOL | {"pool": "gpu"}, "declared twice"),
    (POOL | {"layers": [1, 1]}, "a layer twice"),
    ({"op": "request", "request": "ré", "tokens": []}, "declared twice"),
    ({"op": "decide", "group": "g", "what": "w", "value": DEEP}, "nested more than 32"),
    ({"op": "config", "source": "x", "log_version": 2}, "upgrade kvscope"),
]
BAD_SHAPE = [
    (ACCESS | {"slots": "0,1"}, "`slots`: expected `array | null`, got `str`"),
    (ACCESS | {"slots": [0, True]}, "`slots[1]`: expected `int`, got `bool`"),
    (ACCESS, "needs `slots`"),
    (ACCESS | {"blocks": [0], "length": 10**12}, "`length`"),
    (ACCESS | {"slots": [0], "start": 10**12}, "`start`"),
    (ACCESS | {"slots": [0], "start": -1}, "`start`"),
    ({"op": "table", "pool": "gpu", "request": "ré", "start": 10**12, "blocks": [0]}, "`start`"),
    (POOL | {"blocks": 10**12}, "`blocks`"),
    (POOL | {"block_size": 10**12}, "`block_size`"),
    (POOL | {"block_size": 0}, "`block_size`"),
    ({"op": "alloc", "pool": "gpu", "blocks": [0]}, "`holder`"),
]
BAD_TEXT = [
    ({"op": "wirte"}, "unknown op 'wirte' (did you mean 'write'?)"),
    ({"pool": "gpu"}, "no `op`"),
    ([1, 2], "one JSON object a line"),
    ({"op": "append", "request": "ré", "tokens": [2**64]}, "64 bits"),
    (ACCESS | {"slots": [2**63]}, "`slots[0]`"),
    ({"op": "step", "t": float("nan")}, "not one JSON object"),
]


@pytest.mark.parametrize(("line", "cause"), BAD_MEANING + BAD_SHAPE + BAD_TEXT)
def test_a_bad_line_is_named_with_its_cause(lines, write, line, cause):
    path = write(b"\n" + write([*lines, line, {"op": "end"}]).read_bytes())
    with pytest.raises(TraceError) as caught:
        load(path)
    assert str(caught.value).startswith(f"{path}: line 10: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(("line", "cause"), BAD_MEANING + BAD_SHAPE)
def test_trace_files_and_the_recorder_refuse_the_same(lines, write, line, cause):
    with pytest.raises(TraceError, match="event 8"):
        load(write(chunks.HEADER + frame(lines) + frame([line])))
    rec = Recorder()

    def record(op, **fields):
        getattr(rec, op)(**fields)

    for good in lines:
        record(**good)
    with pytest.raises((TraceError, TypeError)) as caught:
        record(**line)
    assert cause.strip("`") in str(caught.value)
    assert len(rec.trace) == len(lines)


def test_what_the_contract_calls_a_finding_is_read(lines, write):
    faults = [
        ACCESS | {"slots": [-1, -7, 10**12], "count": 1},
        ACCESS | {"blocks": [99], "length": 7},
        COPY | {"dst_slots": [0, 1, 99], "src_heads": []},
        {"op": "release", "pool": "gpu", "blocks": [-3, 2], "holder": "nobody"},
        {"op": "wait", "stream": "s", "event": "never recorded"},
    ]
    assert len(load(write(lines + faults))) == len(lines + faults)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n\n", "empty"),
        (chunks.HEADER, "empty"),
        (b'{"op":"po', "cut off in its first event"),
        (b"\x89PNG\r\n\x1a\n" + bytes(20), "not a kvscope trace"),
        (b"name,value\n1,2\n", "line 1: this is neither"),
        ('{"op":"end"}\n'.encode("utf-16"), "UTF-8"),
        (b'{"op":"error","message":"caf\xe9"}\n', "line 1: it is not one JSON object in UTF-8"),
        (b'{"op":"end"}\n{"op":"end"} and more', "line 2"),
        (b'{"op":"end"\n{"op":"end"}\n', "line 1"),
        (b'{"op":"end","x":' + b"[" * 100_000 + b"]" * 100_000 + b"}\n", "nested too deeply"),
        (chunks.MAGIC + struct.pack("<I", 2), "version 2"),
        (chunks.HEADER + b"\xff" + frame([{"op": "end"}])[1:], "damaged"),
        (chunks.HEADER + frame([{"op": "end"}])[:-1] + b"\0", "damaged"),
        (chunks.HEADER + frame([{"op": "decide", "group": "g", "what": "w", "value": b"x"}]), "not a JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_trace_gets_one_clear_error(write, content, cause):
    with pytest.raises(TraceError, match=cause):
        load(write(content))


def test_endless_lines_and_chunks_are_refused(write):
    with pytest.raises(TraceError, match="line 2: it is longer than 16 MiB"):
        load(write(b'{"op":"end"}\n{"op":"error","message":"' + b"x" * 2 * jsonl.MAX_LINE_BYTES))
    bomb = zlib.compress(bytes(chunks.MAX_CHUNK_BYTES + 1), 1)
    with pytest.raises(TraceError, match="larger than"):
        load(write(chunks.HEADER + struct.pack("<II", len(bomb), 1) + bomb))


@pytest.mark.parametrize(
    ("one", "other"), [(2**127, 2**127 + 1), (5, 5 + 2**64), (-(2**70), 2**70), (1.5, 2.5), ("ab", "cd")]
)
@pytest.mark.parametrize("same", [True, False])
def test_hashes_of_any_width_are_compared(lines, write, one, other, same):
    other = one if same else other
    requests = [
        {"op": "request", "request": "a", "tokens": [7], "identity": {"lora": [one]}, "spans": [[0, one]]},
        {"op": "request", "request": "b", "tokens": [7], "identity": {"lora": [other]}, "spans": [[0, one]]},
    ]
    access = {"pool": "cpu", "slots": [0], "request": "a", "start": 0}
    log = [
        *lines[:2],
        *requests,
        {"op": "alloc", "pool": "cpu", "blocks": [0], "holder": "a"},
        {"op": "write", **access, "digests": [one]},
        {"op": "read", **access, "digests": [other]},
        {"op": "read", **access, "request": "b"},
        {"op": "decide", "group": "tp", "what": "key", "value": one},
        {"op": "decide", "group": "tp", "what": "key", "value": other, "rank": 1},
    ]
    kinds = [finding.kind for finding in load(write(log)).findings]
    assert kinds == ([] if same else ["corrupt-bytes", "foreign-read", "rank-divergence"])


def test_null_means_the_default(lines, write):
    unset = dict.fromkeys(["rank", "identity", "spans", "sink", "layers", "heads", "tier", "start"])
    lines.append({"op": "decide", "group": "tp", "what": "victim", "value": None})
    assert list(load(write([unset | line for line in lines]))) == list(load(write(lines, "clean.jsonl")))
