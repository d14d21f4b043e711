"""The recording core, on a toy engine. tests/engines has the real ones."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from adapters.toy import Toy, attach

import kvscope
from kvscope.adapters import trimming
from kvscope.adapters.recording import Recording
from kvscope.cli import main

ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
START = """
import os, signal, sys, time
from adapters.toy import Toy, attach
from kvscope.adapters.servers import Order

def serve(rank=0, numbers=range(5)):
    toy, recording = Toy(), Order.parse(os.environ["KVSCOPE_RECORD"]).start()
    recording.rank = rank
    attach(toy, recording)
    for number in numbers:
        toy.serve(number)
"""


def command(path, script, *options):
    return [
        sys.executable,
        "-m",
        "kvscope",
        "record",
        "-o",
        path,
        *options,
        "--",
        sys.executable,
        "-c",
        START + script,
    ]


def record(*arguments):
    return subprocess.run(command(*arguments), env=ENVIRONMENT, capture_output=True, text=True, timeout=120)


def test_a_recording_is_private_unless_asked_and_leaves_no_trace_on_the_engine(tmp_path):
    threads = threading.active_count()
    for prompts in (False, True):
        toy, path = Toy(), tmp_path / f"{prompts}.jsonl"
        with attach(toy, Recording(path, prompts=prompts), wrong_at=2):
            assert [toy.serve(n) for n in range(3)] == [0, 2, 4]
        assert vars(toy) == {}
        assert [word in path.read_text() for word in ("987654321", "bob")] == [prompts] * 2
        (finding,) = kvscope.load(path).findings
        assert (finding.kind, finding.request) == ("foreign-read", "r#3")
        assert "differ in salt." in str(finding)
    time.sleep(0.3)
    assert threading.active_count() <= threads


def test_a_failing_hook_stops_the_recording_and_not_the_engine(caplog):
    toy = Toy()
    recording = attach(toy, Recording())
    toy.serve(0)
    recording.hook(toy, "serve", before=lambda number: {}["zanzibar"])
    assert [toy.serve(1), toy.serve(2)] == [2, 4]
    assert len(caplog.records) == 1
    assert "KeyError" in recording.stopped
    report = recording.trace.check()
    assert report.summary["requests"] == 1
    assert "Recording stopped early (KeyError at test_recording.py" in str(report)
    assert "zanzibar" not in str(report)


def test_the_engines_own_error_passes_through_and_is_recorded_by_type():
    toy = Toy()
    recording = attach(toy, Recording(prompts=True))
    with pytest.raises(KeyError, match="zanzibar"):
        toy.serve(-1)
    assert (recording.trace[-1].message, recording.stopped) == ("KeyError", None)


def test_each_of_the_engines_errors_is_recorded_once_however_many_hooks_it_passes():
    toy = Toy()
    recordings = [attach(toy, Recording()) for _ in range(2)]
    recordings[0].hook(toy, "serve")
    for _ in range(20):
        with suppress(KeyError):  # nothing keeps it, so the next one is likely to get its address
            toy.serve(-1)
    assert [sum(event.op == "error" for event in one.trace) for one in recordings] == [20, 20]


def test_an_event_that_cannot_be_stored_loses_nothing_flushed(tmp_path):
    toy = Toy()
    with attach(toy, Recording(tmp_path / "t")) as recording:
        toy.serve(0)
        time.sleep(0.5)
        recording.emit(kvscope.log.events.Note("bad", object(), public=True))
    assert "TypeError" in recording.stopped
    report = kvscope.load(tmp_path / "t").check()
    assert report.summary["requests"] == 1
    assert "Recording stopped early (TypeError" in str(report)


def test_a_panic_in_a_hook_is_ours_and_an_interrupt_is_the_programs():
    class Panic(BaseException):
        pass

    def serve(kind):
        def before(number):
            raise kind

        Recording().hook(toy := Toy(), "serve", before=before)
        return toy.serve(1)

    assert serve(Panic) == 2
    with pytest.raises(KeyboardInterrupt):
        serve(KeyboardInterrupt)


def test_a_full_disk_stops_the_recording_and_the_file_says_so(tmp_path):
    script = """
import resource
toy, recording = Toy(), Order.parse(os.environ["KVSCOPE_RECORD"]).start()
attach(toy, recording)
toy.serve(0)
while os.path.getsize(sys.argv[0]) < 100: time.sleep(0.05)
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[0]) + 100, -1))
print(sum(map(toy.serve, range(1, 2000))), recording.stopped)
"""
    done = record(tmp_path / "t", f"sys.argv[0] = {str(tmp_path / 't')!r}{script}")
    assert (done.returncode, done.stdout.split()[:3]) == (0, ["3998000", "stopped:", "OSError"])
    assert "The file is cut off" in str(kvscope.load(tmp_path / "t").check())


def test_a_later_patch_to_the_class_takes_effect_and_a_later_rank_is_refused(monkeypatch):
    recording = attach(toy := Toy(), Recording())
    monkeypatch.setattr(Toy, "serve", lambda self, number: "patched")
    assert (toy.serve(0), recording.trace[-1].op) == ("patched", "decide")
    with pytest.raises(ValueError, match="once there are events"):
        recording.rank = 1


def test_an_untested_version_is_named(caplog):
    recording = Recording()
    recording.begin("vLLM", {"version": "9.9"}, tested=["0.36.0"])
    for text in (caplog.text, str(recording.trace.check())):
        assert "This is vLLM 9.9, and kvscope was tested with 0.36.0" in text


def test_the_last_steps_stay_bounded_and_still_show_a_wrong_hit_on_old_content(tmp_path, monkeypatch):
    monkeypatch.setattr(trimming, "LEAST_BYTES", 1)
    toy, path = Toy(), tmp_path / "t.kvtrace"
    with attach(toy, Recording(path, last_steps=10), wrong_at=1_000_000) as recording:
        traces, number = [recording.trace], 0
        while len(traces) < 3:
            toy.serve(number)
            number += 1
            time.sleep(0.005)
            traces += [recording.trace] * (recording.trace is not traces[-1])
        steps = [event.step for _, event in recording.trace.events("step")]
        assert steps == list(range(steps[0], number))
        assert steps[0] > 10
        toy.serve(1_000_000)
    trace = kvscope.load(path)
    assert [event.step for _, event in trace.events("step")] == list(range(number - 9, number + 1))
    assert [finding.kind for finding in trace.findings] == ["foreign-read"]
    assert os.listdir(tmp_path) == ["t.kvtrace"]


@pytest.mark.parametrize(("second", "found"), [("range(5)", []), ("[0, 1, 9, 3, 4]", ["rank-divergence"])])
def test_record_joins_the_processes_of_a_server(tmp_path, second, found):
    script = f"""
from multiprocessing import get_context
ranks = [get_context("fork").Process(target=serve, args=args) for args in ((1, {second}), (0,))]
[rank.start() for rank in ranks], [rank.join() for rank in ranks]
sys.exit(7)
"""
    assert record(tmp_path / "t.kvtrace", script).returncode == 7
    assert os.listdir(tmp_path) == ["t.kvtrace"]
    trace = kvscope.load(tmp_path / "t.kvtrace")
    assert [finding.kind for finding in trace.findings] == found
    assert len({config.key for _, config in trace.events("config")}) == 1
    assert trace.check().summary["decisions"] == 10


def test_a_forked_child_writes_nothing_to_its_parents_file(tmp_path):
    assert record(tmp_path / "t", "serve()\nif os.fork(): os.wait()").returncode == 0
    assert kvscope.load(tmp_path / "t").check().summary["requests"] == 5


def test_a_forked_child_leaves_its_parents_last_steps_alone(tmp_path):
    script = """
from kvscope.adapters.recording import Recording
recording = attach(toy := Toy(), Recording(last_steps=2))
os.fork() or sys.exit()
os.wait(), list(map(toy.serve, range(5))), recording.close()
print(recording.stopped, len(list(recording.trace.events("step"))))
"""
    done = subprocess.run(
        [sys.executable, "-c", START + script],
        env={**ENVIRONMENT, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr, os.listdir(tmp_path)) == ("closed 2\n", "", [])


def test_kill_9_loses_nothing_before_the_last_flush(tmp_path):
    (tmp_path / ".t.123.trimmed").touch()  # as if it dies in the middle of a cut
    done = record(tmp_path / "t", "serve()\ntime.sleep(1.5)\nos.kill(os.getpid(), signal.SIGKILL)")
    assert (done.returncode, os.listdir(tmp_path)) == (128 + signal.SIGKILL, ["t"])
    assert kvscope.load(tmp_path / "t").check().summary["requests"] == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_server(tmp_path, number):
    script = f"signal.signal({number:d}, lambda *_: sys.exit(3))\nserve()\nprint(flush=True)\ntime.sleep(100)"
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command(tmp_path / "t", script), env=ENVIRONMENT, **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 3
    assert kvscope.load(tmp_path / "t").check().summary["requests"] == 5


def test_recording_imports_neither_torch_nor_the_notebook_stack(tmp_path):
    modules = record(tmp_path / "t", "serve()\nprint(*sys.modules)").stdout.split()
    assert "kvscope.adapters.recording" in modules
    assert not {"torch", "IPython", "ipywidgets", "anywidget", "plotly", "xarray"} & set(modules)


def test_bad_input(tmp_path, capsys):
    (old := tmp_path / "old").write_text("precious")
    for arguments, cause in [
        (["-o", old, "--", "true"], "may be a recording"),
        (["-o", tmp_path / "no/t", "--", "true"], "its folder does not exist"),
        (["-o", tmp_path / "t", "--", "true"], "nothing was recorded"),
        (["-o", tmp_path / "t", "--", "no-such-program"], "no-such-program: No such file"),
        (["-o", tmp_path / "t.jsonl", "--last-steps", "3", "--", "true"], "only a trace file"),
    ]:
        assert main(["record", *map(str, arguments)]) == 2
        assert cause in capsys.readouterr().err
    assert (os.listdir(tmp_path), old.read_text()) == (["old"], "precious")
    with pytest.raises(TypeError, match="not Toy"):
        kvscope.attach(Toy())
