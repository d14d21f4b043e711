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
        workload = read(path, GOOD + b"\n" + GOOD[:cut] + end)
        assert (len(workload.prompts), workload.notes) == (1, ["Line 2 is cut off, and was left out."]), cut


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:30] + b"\n" + GOOD, "cut off, and more lines follow"),
        (GOOD + GOOD, "not one JSON object"),
        (b"[1, 2]", "not a request trace"),
        (GOOD.decode().encode("utf-16-le"), "not a request trace"),
        (b'{"hash_ids": []}', "lacks the field `input_length`"),
        (GOOD.replace(b"600", b'"600"'), "`input_length`: expected `int`, got `str`"),
        (GOOD.replace(b"600", b"-1"), "`input_length`: expected `int` >= 0"),
        (GOOD.replace(b"[1, 2]", b"null"), "`hash_ids`: expected `array`, got `null`"),
        (GOOD.replace(b"2]", b"true]"), r"`hash_ids\[1\]`: expected `int`, got `bool`"),
        (GOOD.replace(b"600", b"32"), "32 tokens make 1 block of 512, but it has 2 hash ids"),
        (GOOD.replace(b"600", b"2048"), "set the block size"),
    ],
)
def test_a_bad_line_is_named(path, line, message):
    with pytest.raises(ValueError, match=f"requests.jsonl: line 3: .*{message}"):
        read(path, GOOD + b"\n\n" + line + b"\n")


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
        (["-o", "."], "not a plain file"),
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
