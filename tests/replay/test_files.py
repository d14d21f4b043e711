import gzip
import json
import os
import subprocess
import sys
from codecs import BOM_UTF8

import pytest
from replay.oracles import lru, synthetic, write

import kvscope
from kvscope import replay
from kvscope.cli import main

GOOD = b'{"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [1, 2]}'


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "requests.jsonl", synthetic(0))


def read(path, data, **options):
    path.write_bytes(data)
    return replay.read(path, **options)


def test_a_file_as_people_save_it_reads_like_a_clean_one(path):
    expected = replay.run(path, device_blocks=9).hit_rate
    lines = [json.dumps(row | {"user": {"a": [1]}}).encode() for row in synthetic(0)]
    workload = read(path, BOM_UTF8 + b"\r\n \r\n".join(lines))
    assert (replay.run(workload, device_blocks=9).hit_rate, workload.notes) == (expected, [])
    assert workload.prompts[1].line == 3


@pytest.mark.parametrize("end", [b"", b"\r\n\n"])
def test_a_last_line_may_be_cut_anywhere(path, end):
    for cut in range(1, len(GOOD)):
        workload = read(path, GOOD + b"\n" + GOOD[:cut] + end, block_size=512)
        assert (len(workload.prompts), workload.notes) == (1, ["Line 2 is cut off, and was left out."]), cut


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:30] + b"\n" + GOOD, "cut off, and more lines follow"),
        (GOOD + GOOD, "not one JSON object"),
        (b"[1, 2]", "not a request"),
        (GOOD.decode().encode("utf-16-le"), "not text in UTF-8"),
        (b'{"hash_ids": []}', "lacks the field `input_length`"),
        (GOOD.replace(b"600", b'"600"'), "`input_length`: expected `int`, got `str`"),
        (GOOD.replace(b"600", b"-1"), "`input_length`: expected `int` >= 0"),
        (GOOD.replace(b"[1, 2]", b"null"), "`hash_ids`: expected `array`, got `null`"),
        (GOOD.replace(b"2]", b"true]"), r"`hash_ids\[1\]`: expected `int \| str`, got `bool`"),
        (GOOD.replace(b"600", b"32"), "32 tokens make 1 block of 512, but it has 2 hash ids"),
        (GOOD.replace(b"600", b"2048"), "set the block size"),
    ],
)
def test_a_bad_line_is_named(path, line, message):
    with pytest.raises(ValueError, match=f"requests.jsonl: line 3: .*{message}"):
        read(path, GOOD + b"\n\n" + line + b"\n", block_size=512)


@pytest.mark.parametrize(("data", "message"), [(b"\n", "no requests"), (b"\n" + GOOD[:9], "cut off")])
def test_a_file_with_no_request_is_refused(path, data, message):
    with pytest.raises(ValueError, match=message):
        read(path, data)


def test_oddities_are_noted(path):
    odd = GOOD.replace(b"[1, 2]", b"[2, 1]").replace(b": 0,", b": -1,")
    result = replay.run(read(path, GOOD + b"\n" + odd))
    assert result.hit_tokens == 0
    assert "not prefix-chained, first on line 2" in result.notes[0]
    assert "Timestamps go back, first on line 2" in result.notes[1]


def test_block_size_and_limit(path):
    line = b'{"input_length": 40, "hash_ids": [1, 2]}\n'  # its partial block has no id
    result = replay.run(read(path, line * 2 + b"rubbish", block_size=16, limit=2))
    assert (result.requests, result.hit_tokens) == (2, 32)


def lines(rows, form="{}\n"):
    return "".join(form.format(json.dumps(row)) for row in rows).encode()


@pytest.mark.parametrize(
    "respell",
    [
        lambda rows: gzip.compress(lines(rows)),
        lambda rows: json.dumps(rows).encode(),
        lambda rows: json.dumps(rows, indent=2).encode(),
        lambda rows: json.dumps({"requests": rows}).encode(),
        lambda rows: lines(rows, "INFO tick\n\x1b[0;36m(APIServer pid=7)\x1b[0m {}\n"),
        lambda rows: lines(json.loads(json.dumps(rows), parse_int=float)),
        lambda rows: lines(row | {"hash_ids": list(map(hex, row["hash_ids"]))} for row in rows),
        lambda rows: lines(row | {"timestamp": "2026-01-01T00:00:00"} for row in rows),
    ],
)
def test_other_forms_give_the_same_hits(path, respell):
    expected = replay.run(path, device_blocks=9).hit_tokens
    result = replay.run(read(path, respell(synthetic(0))), device_blocks=9, record=True)
    assert (result.hit_tokens, result.trace.findings) == (expected, [])
    assert result.trace.check().summary["requests"] == 60


def test_the_command_reads_stdin(path):
    command = [sys.executable, "-m", "kvscope", "replay", "-", "--json"]
    done = subprocess.run(command, input=gzip.compress(path.read_bytes()), capture_output=True, check=True)
    result = json.loads(done.stdout)
    assert (result["file"], result["hit_tokens"]) == ("stdin", replay.run(path).hit_tokens)


def test_a_compressed_file_that_lacks_its_end_is_noted(path):
    assert "is cut off" in read(path, gzip.compress(path.read_bytes())[:-4]).notes[0]


def test_agent_sessions_have_their_own_block_size_and_ids(path):
    subagent = {"type": "subagent", "requests": [{"t": 0.0, "in": 260, "hash_ids": [1, 2, 3, 4]}]}
    session = {"block_size": 64, "requests": [{"t": 1.0, "in": 140, "hash_ids": [1, 2]}, subagent]}
    result = replay.run(read(path, json.dumps(session, indent=1).encode()), record=True)
    assert (result.block_size, result.hit_tokens, result.input_tokens) == (64, 128, 400)
    assert result.trace.why_miss("request 2").hit == 2
    for scope, hits in (("local", 128 + 128), ("global", 128 + 128 + 256)):
        assert replay.run(read(path, lines([session | {"hash_id_scope": scope}] * 2))).hit_tokens == hits
    with pytest.raises(ValueError, match="line 1: its `block_size` is 64, not 60"):
        replay.read(path, block_size=60)


def test_a_block_size_is_inferred_only_where_one_fits(path):
    rows = [{"input_length": 38, "hash_ids": [0, 1, 2]}, {"input_length": 50, "hash_ids": [0, 1, 3, 4]}]
    result = replay.run(read(path, lines(rows)))
    assert (result.block_size, result.hit_tokens, result.input_tokens) == (16, 32, 88)
    assert "taken to be 16" in result.notes[0]
    with pytest.raises(ValueError, match="fit blocks of 16 and 32 tokens alike: set the block size"):
        read(path, lines([{"input_length": 40, "hash_ids": [1, 2]}]))
    assert "512, though other sizes fit too" in read(path, GOOD).notes[0]


@pytest.mark.parametrize(
    "data", [b"TIMESTAMP,ContextTokens\n2026-01-01 00:00:00.0,500\n", b"a,b\n1,2", b'{"input_length": 5}\n']
)
def test_lengths_alone_are_refused(path, data):
    with pytest.raises(ValueError, match="no prefix information"):
        read(path, data)


@pytest.mark.parametrize(("flag", "name"), [("-o", "run.kvtrace"), ("--plot", "run.html")])
def test_a_recording_is_replaced_only_by_force(path, capsys, flag, name):
    target, recording = path.with_name(name), b'{"op":"end"}\n'
    target.write_bytes(recording)
    for source in (path, path.with_name("not read before the refusal")):
        assert main(["replay", str(source), flag, str(target)]) == 2
        assert ("--force" in capsys.readouterr().err, target.read_bytes()) == (True, recording)
    assert main(["replay", str(path), flag, str(target), "--force", "--limit", "2"]) == 0
    assert target.read_bytes() != recording


def test_the_command_prints_only_json_and_loads_no_torch(path):
    code = "import sys, kvscope.cli; sys.exit(kvscope.cli.main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "replay", path, "--device-blocks", "20", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert (result["hit_tokens"], done.stderr) == (sum(lru(synthetic(0), 20)), "")
    assert result["hit_rate"] == result["hit_tokens"] / result["input_tokens"]
    assert "over all prompt tokens" in result["definition"]


def test_a_terminal_gets_a_progress_bar_on_stderr(path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["replay", str(path)]) == 0
    out, err = capsys.readouterr()
    assert "/60" in err
    assert out.startswith("requests.jsonl: 60 requests")


def test_the_command_saves_a_trace_and_a_chart(path, tmp_path, capsys):
    trace, page = tmp_path / "run.kvtrace", tmp_path / "chart.html"
    options = ["--device-blocks", "20", "--sweep", "30,9", "-o", str(trace), "--plot", str(page), "--json"]
    assert main(["replay", str(path), *options]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [point["device_blocks"] for point in result["sweep"]] == [9, 20, 30, None]
    assert result["hit_rate"] == result["sweep"][1]["hit_rate"]
    assert kvscope.load(trace).check().summary["requests"] == 60
    assert "<script src" not in page.read_text(encoding="utf-8")
    assert "Hit rate against capacity" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "requests.jsonl"], "would overwrite the request trace"),
        (["-o", "a.html", "--plot", "a.html"], "would overwrite the file of -o"),
        (["-o", "missing/run.kvtrace"], "folder does not exist"),
        (["-o", "."], "not a regular file"),
        (["--plot", "chart.png"], "should end in .html"),
        (["--block-size", "16"], "line "),
    ],
)
def test_a_refused_command_changes_nothing(path, capsys, monkeypatch, options, message):
    monkeypatch.chdir(path.parent)
    before = path.read_bytes()
    assert main(["replay", str(path), *options]) == 2
    out, err = capsys.readouterr()
    assert (out, path.read_bytes(), os.listdir()) == ("", before, [path.name])
    assert message in err


@pytest.mark.skipif("KVSCOPE_MOONCAKE_TRACE" not in os.environ, reason="set KVSCOPE_MOONCAKE_TRACE")
def test_the_conversation_trace_of_mooncake(capsys):
    # From a simulation that shares no code with kvscope.
    expected = {1000: 0.0454, 10_000: 0.2157, 30_000: 0.3322, 50_000: 0.3615, 100_000: 0.3708, None: 0.3736}
    sizes = ",".join(str(size) for size in expected if size)
    assert main(["replay", os.environ["KVSCOPE_MOONCAKE_TRACE"], "--sweep", sizes, "--json"]) == 0
    points = json.loads(capsys.readouterr().out)["sweep"]
    assert {p["device_blocks"]: p["hit_rate"] for p in points} == pytest.approx(expected, abs=0.0001)
