"""One verdict, alike from every interface. What was not seen is never called clean."""

import json
from pathlib import Path

import pytest
from checks.logs import events
from small_runs import POOL, run, served, write_log

import kvscope
from kvscope.adapters.recording import Recording
from kvscope.cli import main
from kvscope.log import events as ev
from kvscope.testing import assert_clean

DATA = Path(__file__).parents[1] / "data"
STATUS = {"clean": 0, "findings": 1, "incomplete": 3}


@pytest.fixture
def verdict(capsys, tmp_path):
    """The first line of `check`, once the other interfaces have been seen to agree with it."""

    def of(*paths):
        capsys.readouterr()
        status = main(["check", *map(str, paths)])
        line = capsys.readouterr().out.splitlines()[0]
        word = line.partition(":")[0]
        assert STATUS[word] == status == main(["check", "--json", *map(str, paths)])
        assert json.loads(capsys.readouterr().out)["verdict"] == word
        trace = kvscope.merge(paths) if paths[1:] else kvscope.load(*paths)
        assert (trace.check().verdict, trace.check().headline) == (word, line)
        if word == "clean":
            assert_clean(trace)
        else:
            with pytest.raises(AssertionError, match=f"^{word}: "):
                assert_clean(trace)
        for suffix in ".md", ".html", ".pftrace":
            assert f"{word}: ".encode() in kvscope.export(trace, tmp_path / f"export{suffix}").read_bytes()
        shared = kvscope.export(trace, tmp_path / "export.kvtrace", force=True)
        assert kvscope.load(shared).check().verdict == word
        return line

    return of


def test_the_first_line_says_what_was_covered(verdict, tmp_path):
    seen = write_log(tmp_path / "seen", [*run(2, stream="compute", digests=[1, 2]), {"op": "end"}])
    assert verdict(seen) == "clean: checked bounds, contents, order, bytes and leaks"
    assert (
        verdict(write_log(tmp_path / "a", run(2, inferred=True))) == "clean: scheduler only; workers not seen"
    )
    assert verdict(write_log(tmp_path / "b", run(2, wrong=1))).startswith("findings: 1 (unwritten-read); ")


def test_hits_on_content_of_unknown_origin_are_counted_once(verdict, tmp_path):
    lines = [line | {"op": "adopt"} if line["op"] == "alloc" else line for line in run(1, wrong=0)]
    lines.insert(4, lines[4])
    assert verdict(write_log(tmp_path / "t", lines)).endswith("unchecked hits on 2 tokens of unknown origin")
    assert main(["check", str(tmp_path / "t"), "--require", "contents"]) == 3


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([POOL], "no read, write or copy was seen"),
        (
            [*run(1), {"op": "error", "message": "Out of memory. Sorry"}],
            'the engine raised "Out of memory. Sorry"; ',
        ),
        ([*run(1), {"op": "note", "what": "incomplete", "value": "State is not followed."}], "state is not"),
    ],
)
def test_a_run_that_was_not_seen_whole(verdict, tmp_path, lines, cause):
    assert verdict(write_log(tmp_path / "t", lines)).startswith(f"incomplete: {cause}")


def test_a_recording_whose_hook_failed_or_whose_program_raised(verdict, tmp_path):
    with Recording(tmp_path / "hook") as recording:
        recording.emit(*events(run(1)))
        with recording.guard():
            raise AttributeError
    assert verdict(tmp_path / "hook").startswith("incomplete: recording stopped early")
    recording = Recording(tmp_path / "raised")
    recording.emit(*events(run(1)))
    with pytest.raises(MemoryError), recording:
        raise MemoryError
    assert verdict(tmp_path / "raised").startswith('incomplete: the engine raised "MemoryError')


def test_a_file_cut_at_any_byte_is_not_clean(tmp_path):
    with kvscope.Recorder(whole := tmp_path / "whole") as recorder:
        for line in events(run(4, wrong=3)):
            recorder.emit(line)
            recorder.flush()
    verdicts = set()
    for size in range(len(data := whole.read_bytes()) // 4, len(data)):
        (tmp_path / "part").write_bytes(data[:size])
        verdicts.add(kvscope.load(tmp_path / "part").check().verdict)
    assert verdicts == {"incomplete", "findings"}


def test_require(tmp_path, capsys):
    path = str(write_log(tmp_path / "t", run(1, stream="compute")))
    assert main(["check", path, "--require", "order,contents"]) == 0
    capsys.readouterr()
    assert main(["check", path, "--require", "bytes,order", "--require", "leaks"]) == 3
    assert capsys.readouterr().out.startswith("incomplete: required, and not covered: bytes, leaks;")
    assert main(["check", path, "--require", "byte"]) == 2
    assert "did you mean 'bytes'" in capsys.readouterr().err
    with pytest.raises(AssertionError, match="not covered: bytes"):
        assert_clean(kvscope.load(path), require="bytes")


def test_ignoring_a_finding_does_not_hide_a_gap(tmp_path):
    path = write_log(tmp_path / "t", [*run(1, wrong=0), {"op": "error", "message": "KeyError"}])
    assert main(["check", str(path), "--ignore", "unwritten-read"]) == 3


def test_a_finding_outlives_the_steps_that_a_recording_drops(verdict, tmp_path):
    texts = []
    for name, last_steps in ("all", None), ("last", 3):
        with Recording(tmp_path / name, last_steps=last_steps) as recording:
            for event in events(run(10, wrong=2, at="engine.py:7")):
                recording.step() if isinstance(event, ev.Step) else recording.emit(event)
        assert verdict(tmp_path / name).startswith("findings: 1 (unwritten-read)")
        texts += map(str, kvscope.load(tmp_path / name).findings)
    assert texts[0] == texts[1]


@pytest.mark.parametrize("steps", ["0:0", "1:1", "2:2", "3:"])
def test_an_export_of_any_steps_keeps_the_race_and_invents_nothing(tmp_path, steps):
    head, write, read = served("a", 0)[:3], *served("a", 0)[3:5]
    lines = [POOL, *head, write | {"stream": "prefill", "digests": [1, 2]}]
    for step in 1, 2, 3:
        lines += [{"op": "step", "step": step}, read | {"step": step, "stream": "decode", "digests": [1, 9]}]
    whole = write_log(tmp_path / "t", lines)
    for name in "part.kvtrace", "part.md", "part.html":
        options = ["--steps", steps, "--finding", "1", "--prompts"]
        assert main(["export", str(whole), "-o", str(tmp_path / name), *options]) == 0
    (race,) = kvscope.load(whole).findings
    assert list(map(str, kvscope.load(tmp_path / "part.kvtrace").findings)) == [str(race)]
    assert str(race) in (tmp_path / "part.md").read_text()
    assert "findings: 1 (race)" in (tmp_path / "part.html").read_text()


def test_recordings_of_the_last_release_get_the_true_verdict(verdict):
    assert verdict(DATA / "version-1-stopped.kvtrace").startswith("incomplete: recording stopped early")
    assert verdict(DATA / "version-1-last-steps.kvtrace").startswith("findings: 1 (unwritten-read)")


def rank(ranks=(0, 1), value=4, **fields):
    group = f"tp{ranks[0]}"
    decide = {"op": "decide", "group": group, "what": "batch", "value": value}
    lines = [*run(1), {"op": "group", "group": group, "ranks": ranks}, decide, {"op": "end"}]
    return [line | fields for line in lines]


def test_one_rank_alone_or_twice(verdict, tmp_path):
    first, second = (write_log(tmp_path / f"r{n}", rank(rank=n)) for n in (0, 1))
    odd = write_log(tmp_path / "odd", rank(value=5, rank=1))
    assert verdict(first).startswith('incomplete: no log of rank 1 of group "tp0"')
    assert verdict(second, first, first).startswith("clean: ")
    assert verdict(first, tmp_path / "." / "r0", odd).startswith("findings: 1 (rank-divergence)")


def test_ranks_go_by_the_numbers_in_their_names(verdict, tmp_path, capsys):
    paths = [write_log(tmp_path / f"rank{n}", rank([n - n % 3 + k for k in range(3)])) for n in range(12)]
    assert verdict(*sorted(paths, key=str)).startswith("clean: ")
    assert verdict(*paths[9:]).startswith("clean: ")
    nameless = [path.rename(tmp_path / ("z" * n + "a")) for n, path in enumerate(paths)]
    assert main(["check", *map(str, nameless[::-1])]) == 2
    assert "would be rank 0, but it decides in group" in capsys.readouterr().err


def test_ranks_exported_together_or_one_by_one(verdict, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n, value in (0, 4), (1, 4), (2, 5):
        write_log(tmp_path / f"{n}", rank(value=value, rank=min(n, 1)))
        assert main(["export", f"{n}", "-o", f"own{n}.kvtrace"]) == 0
        assert main(["export", f"{n}", "-o", f"shared{n}.kvtrace", "--key", "key"]) == 0
    assert main(["check", "own0.kvtrace", "own1.kvtrace"]) == 2
    assert "not made private with one key" in capsys.readouterr().err
    for other, word in (1, "clean"), (2, "findings"):
        assert verdict("shared0.kvtrace", f"shared{other}.kvtrace").startswith(word)
        assert main(["export", "0", f"{other}", "-o", f"both{other}.kvtrace"]) == 0
        assert verdict(f"both{other}.kvtrace").startswith(word)


def test_a_rank_without_an_end_hides_no_leak_and_shows_none(verdict, tmp_path):
    held = [*run(1), {"op": "alloc", "pool": "gpu", "blocks": [1], "holder": "pin"}]
    stopped = write_log(tmp_path / "stopped", held)
    leaking = write_log(tmp_path / "leaking", [*held, {"op": "end"}])
    assert [finding.pool for finding in kvscope.merge([leaking, stopped]).findings] == ["gpu@0"]
    assert verdict(write_log(tmp_path / "drained", [*run(1), {"op": "end"}]), stopped).startswith("clean: ")


def test_a_misspelt_field_raises_no_false_alarm_and_hides_no_other_finding(verdict, tmp_path):
    head, write = [POOL | {"layers": [0, 1]}, *served("a", 0)[:3]], served("a", 0)[3]
    lines = [*head, *(write | {"stream": f"s{n}", "layer": n} for n in (0, 1))]
    assert verdict(write_log(tmp_path / "t", lines)).startswith('incomplete: the field "layer" on line 5')
    kvscope.load(tmp_path / "t").save(tmp_path / "saved")
    assert verdict(tmp_path / "saved").startswith("incomplete: ")
    assert verdict(write_log(tmp_path / "t", [*lines, {"op": "end"}])).startswith("findings: 1 (leak)")
