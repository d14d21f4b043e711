"""Event logs as people have them: each reads like the clean file, or a message names the cause and line."""

import bz2
import gzip
import json
import lzma
import random
import subprocess
import sys

import pytest
from small_runs import run
from xopen import xopen

from kvscope.log import events, jsonl
from kvscope.trace import TraceError, load

PREFIX = "\x1b[0;36m(EngineCore pid=4242)\x1b[0;0m INFO 01-02 15:04:05 [log.py:7] "
OTHER_OUTPUT = [
    "INFO 01-02 15:04:05 non-default args: {'block_size': 16, 'seed': 0}",
    'Received {"prompt": "hi", "stream": true}',
    '{"level": "info", "msg": "ready"}',
    "Loading: 50%|#####     | 1/2\rLoading: 100%|##########| 2/2",
]


def text(lines, prefix=""):
    return "".join(f"{prefix}{json.dumps(line)}\n" for line in lines).encode()


@pytest.fixture
def correct(lines):
    return [*lines[:-1], {"op": "sync", "stream": "in"}, lines[-1]]


@pytest.fixture(params=["gz", "zst", "bz2", "xz"])
def compress(request, tmp_path):
    def compress(data):
        with xopen(tmp_path / "packed", "wb", threads=0, format=request.param) as file:
            file.write(data)
        return (tmp_path / "packed").read_bytes()

    return compress


def test_compressed_files_are_known_by_their_content(lines, write, saved, compress):
    for clean in (write(lines), saved):
        trace = load(write(compress(clean.read_bytes()), "no-extension"))
        assert (list(trace), trace.log.notes) == (list(load(clean)), [])


@pytest.mark.parametrize("name", ["saved.jsonl", "saved.kvtrace"])
def test_a_truncated_compressed_file_is_never_clean(correct, write, tmp_path, compress, name):
    load(write([*correct, *[{"op": "step", "step": n} for n in range(400)]])).save(tmp_path / name)
    data = compress((tmp_path / name).read_bytes())
    assert load(write(data)).check().verdict == "clean"
    for size in [*range(8, len(data), 37), *range(len(data) - 12, len(data))]:
        try:
            said = load(write(data[:size])).log.notes[0]
        except TraceError as error:
            said = str(error)
        assert "cut off" in said


def test_damaged_compressed_data_is_named(lines, write):
    for data in (module.compress(text(lines)) for module in (gzip, bz2, lzma)):
        with pytest.raises(TraceError, match="compressed data is damaged"):
            load(write(data[:60] + bytes([data[60] ^ 1]) + data[61:]))


def test_a_bomb_is_refused_before_it_is_parsed(write, monkeypatch):
    monkeypatch.setenv("KVSCOPE_BUDGET", "0.01")
    with pytest.raises(TraceError, match="unpacks to more than the 3 MiB"):
        load(write(gzip.compress(b'{"op":"bad"}\n' * 1_000_000)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_stdin(lines, pack):
    def check(data):
        command = [sys.executable, "-m", "kvscope", "check", "-"]
        return subprocess.run(command, input=pack(data), capture_output=True)

    assert check(text(lines)).returncode == 1
    assert b"stdin: line 2: unknown op" in check(text([lines[0], {"op": "?"}])).stderr


def test_plain_files_need_no_xopen(lines, write, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "xopen", None)
    assert len(load(saved)) > len(load(write(lines, "misnamed.gz"))) == len(lines)
    with pytest.raises(TraceError, match="pip install xopen"):
        load(write(gzip.compress(text(lines))))


@pytest.mark.parametrize(
    "respell",
    [
        lambda lines: json.dumps(lines).encode(),
        lambda lines: json.dumps(lines, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda lines: "\n".join(json.dumps(line, indent=2) for line in lines).encode(),
        lambda lines: text(lines, PREFIX),
        lambda lines: text(lines, "[rank0] {main} "),
        lambda lines: text(json.loads(json.dumps(lines), parse_int=float)),
    ],
)
def test_other_forms_read_like_the_clean_log(lines, write, respell):
    trace = load(write(respell(lines), "other"))
    assert (list(trace), trace.log.notes, trace.log.remarks) == (list(load(write(lines))), [], [])
    assert [finding.kind for finding in trace.findings] == ["race"]


def test_numbers_serve_as_names(write):
    def log(name):
        return [
            {"op": "pool", "pool": name(0), "blocks": 4, "block_size": 2},
            {"op": "request", "request": name(7), "tokens": [1.0], "spans": [[0.0, 1.0]]},
            {"op": "alloc", "pool": name(0), "blocks": [0], "holder": name(7)},
            {"op": "record", "event": name(2**70), "stream": name(0)},
            {"op": "preempt", "request": "7", "by": name(8)},
        ]

    assert list(load(write(log(int)))) == list(load(write(log(str))))
    assert repr(load(write(log(int)))[1].spans) == "[(0, 1.0)]"


@pytest.mark.parametrize("token", [1.5, 1e17])
def test_a_float_that_is_no_exact_integer_is_refused(write, token):
    with pytest.raises(TraceError, match=r"line 1: request: `tokens\[1\]`: expected `int`, got `float`"):
        load(write([{"op": "request", "request": 1, "tokens": [1.0, token]}]))


def test_other_output_is_passed_over_and_counted(correct, write):
    noise = "\n".join(OTHER_OUTPUT).encode() + b"\n"
    trace = load(write(noise + text(correct[:2], PREFIX) + noise + text(correct[2:], PREFIX)))
    report = trace.check()
    assert (report.verdict, trace.log.line(2)) == ("clean", "line 11")
    assert "8 lines of other output were passed over, from line 1 on." in report.not_observed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"op": "sync", "str{"op": "end"}', "not one JSON object"),
        ('eam": "in"}', "piece of a JSON object"),
        ('3, 4]}{"op": "end"}', "piece of a JSON object"),
        ('{"op": "sync", "stream"', "cut off, and more lines follow"),
        ('{"op": "end", "t": NaN}', "no NaN"),
        ("{'op': 'end'}", "json.dumps"),
        ('# {"op": "end"}', "commented out"),
        ('{"type": "sync", "stream": "in"}', "no `op`"),
        ('{"log": "{\\"op\\": \\"end\\"}"}', "no `op`"),
        ("\0\0\0", "zero bytes"),
    ],
)
def test_a_line_that_may_be_an_event_is_never_passed_over(lines, write, line, cause):
    with pytest.raises(TraceError, match=f"line 4: .*{cause}"):
        load(write(b"INFO up\n" + text(lines[:2], PREFIX) + line.encode() + b"\n" + text(lines[2:], PREFIX)))


def test_output_that_tears_a_line_anywhere_loses_no_event_in_silence(correct, write):
    data = text(correct, "(pid=1) ")
    whole = list(load(write(data)))
    for place in range(len(data)):
        try:
            trace = load(write(data[:place] + b"INFO tick\n" + data[place:]))
        except TraceError:
            continue
        assert list(trace) == whole or trace.log.notes, place


@pytest.mark.parametrize(
    "form", [lambda lines: text(lines, PREFIX), lambda lines: json.dumps(lines).encode()]
)
def test_a_cut_within_a_line_is_a_gap(correct, write, form):
    data = form(correct)
    for size in range(data.index(b"}") + 2, len(data) - 1):
        if b"\n" not in data[size - 1 : size + 1]:
            assert "cut off" in load(write(data[:size])).log.notes[0], size


def test_an_error_in_an_array_names_its_place(lines, write):
    bad = [*lines[:2], {"op": "finish", "request": "bob"}]
    with pytest.raises(TraceError, match="line 1, object 3: unknown request"):
        load(write(json.dumps(bad).encode()))
    with pytest.raises(TraceError, match="line 15: unknown request"):
        load(write(json.dumps(bad, indent=1).encode()))


@pytest.mark.parametrize(
    ("line", "name", "meant"),
    [
        *[(5, name, "layers") for name in ("layer", "Layers", "layer_idx", "layerIds", "layres")],
        *[(9, name, "stream") for name in ("stream_id", "STREAM", "streams", "cuda_stream", "steam")],
        *[(3, name, "identity") for name in ("identities", "cache_salt", "lora_path", "extra_key")],
    ],
)
@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_a_misspelt_field_is_a_gap(correct, write, line, name, meant, prefix):
    correct[line - 1][name] = correct[line - 1].pop(meant, [0])
    report = load(write(text(correct, prefix))).check()
    assert report.verdict == "incomplete"
    assert f'"{name}" on line {line} is unknown, and probably means `{meant}`' in report.gaps[0]


def test_fields_of_ones_own_are_named_and_leave_the_verdict(correct, write):
    own = ["thread", "msg", "pid", "level", "ts", "time", "tid", "stage", "country"]
    correct = [line | dict.fromkeys(own, 1) for line in correct]
    correct[-1]["stream_id"] = 7  # beside `stream`
    report = load(write(correct)).check()
    assert report.verdict == "clean"
    assert any(all(f'"{name}"' in line for name in [*own, "stream_id"]) for line in report.not_observed)


@pytest.mark.parametrize("batch_bytes", [50, 1 << 19])
def test_a_saved_log_that_is_cut_between_lines_is_a_gap(correct, write, tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(jsonl, "BATCH_BYTES", batch_bytes)
    load(write(correct)).save(tmp_path / "saved.jsonl")
    saved = (tmp_path / "saved.jsonl").read_bytes().splitlines(keepends=True)
    for kept in range(1, len(saved)):
        assert "cut off" in load(write(b"".join(saved[:kept]))).check().gaps[0]
    for kept in (saved, saved[:4] + saved[5:]):
        log = load(write(b"".join(kept))).log
        assert (log.notes, log.remarks) == ([], [])


def test_only_the_first_and_last_lines_are_marked(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        batches = [[events.Error("}\n")] * rng.randrange(3) for _ in range(3)]
        with (tmp_path / "log").open("wb") as file:
            jsonl.write(file, batches)
        marks = [json.loads(line).get(jsonl.MORE) for line in (tmp_path / "log").read_bytes().splitlines()]
        size = sum(map(len, batches))
        assert marks == ([True, *[None] * (size - 2), False] if size > 1 else [None] * size)


@pytest.mark.parametrize(
    "extra", [{"num_blocks": 1}, {"row_id": 3}, {"stream_id": None}, {"num_kv_heads": 8}]
)
def test_a_field_that_could_change_nothing_is_no_gap(write, extra):
    assert load(write([line | extra for line in run(1)])).check().verdict == "clean"


@pytest.mark.parametrize("last", [b"Finished server process", b"INFO args: {'model': 'x', 'pool': 'mean'}\n"])
def test_a_servers_last_words_are_no_cut_and_no_event(write, last):
    assert load(write(text(run(1), "") + last)).check().verdict == "clean"
