"""No command or call replaces a recording unless forced, and a program that ends loses none of one."""

import gzip
import os
import signal
import subprocess
import sys
import time

import pytest
from adapters.test_recording import ENVIRONMENT, START, command, record
from checks.logs import events
from small_runs import run, write_log

import kvscope
from kvscope.adapters.recording import Recording
from kvscope.cli import main

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]), -1))"
RECORDER = """
import os, sys, time, kvscope
from checks.logs import events
from small_runs import run
recorder = kvscope.Recorder(sys.argv[1])
recorder.emit(*events(run(3)))
"""


@pytest.mark.parametrize("name", ["old.kvtrace", "old.jsonl", "old", "old.html"])
def test_a_recording_is_replaced_only_by_force(tmp_path, name, capsys):
    small = write_log(tmp_path / "small", run(1))
    kvscope.load(write_log(tmp_path / "long", run(9))).save(old := tmp_path / name)
    before = old.read_bytes()
    calls = [
        lambda **force: kvscope.export(kvscope.load(old), old, format="trace", steps=(0, 0), **force),
        lambda **force: kvscope.export(small, old, format="markdown", **force),
        lambda **force: kvscope.load(small).save(old, **force),
        lambda **force: kvscope.Recorder(old, **force),
        lambda **force: Recording(old, **force).close(),
    ]
    for call in calls:
        with pytest.raises(FileExistsError, match="force"):
            call()
        assert old.read_bytes() == before
        call(force=True)
        assert old.read_bytes() != before
        old.write_bytes(before)
    arguments = ["export", str(small), "-o", str(old), "--format", "trace"]
    assert (main(arguments), old.read_bytes()) == (2, before)
    assert "--force" in capsys.readouterr().err
    assert (main([*arguments, "--force"]), len(kvscope.load(old)) < 20) == (0, True)


def test_a_trace_may_replace_its_own_last_save_and_a_page_another_page(tmp_path):
    recorder = kvscope.Recorder()
    for event in events(run(1)):
        recorder.emit(event)
        recorder.trace.save(tmp_path / "t")
        kvscope.export(recorder, tmp_path / "t.md")
    assert len(kvscope.load(tmp_path / "t")) == len(recorder.trace)
    write_log(tmp_path / "t", run(2))
    with pytest.raises(FileExistsError):
        recorder.trace.save(tmp_path / "t")


@pytest.mark.parametrize("name", ["live.kvtrace", "live.jsonl"])
def test_the_file_being_recorded_is_not_saved_onto(tmp_path, name):
    with Recording(path := tmp_path / name) as recording:
        recording.emit(*events(run(1)))
        with pytest.raises(FileExistsError):
            recording.trace.save(path)
        recording.step()
    assert len(kvscope.load(path)) == len(recording.trace)


def test_the_second_of_two_records_is_refused_before_either_has_an_event(tmp_path):
    script = "print(flush=True)\nsys.stdin.read()\nserve()"
    with subprocess.Popen(command(tmp_path / "t", script), stdin=subprocess.PIPE, **PIPES) as first:
        first.stdout.readline()
        second = record(tmp_path / "t", "serve(numbers=[0])")
        first.communicate(timeout=60)
    assert (first.returncode, second.returncode, "may be a recording" in second.stderr) == (0, 2, True)
    assert kvscope.load(tmp_path / "t").check().summary["requests"] == 5
    assert record(tmp_path / "t", "serve(numbers=[0])", "--force").returncode == 0
    assert kvscope.load(tmp_path / "t").check().summary["requests"] == 1


def test_a_script_that_just_exits_leaves_a_whole_recording(tmp_path):
    script = """
from kvscope.log import events as ev
recording = attach(toy := Toy(), Order.parse(os.environ["KVSCOPE_RECORD"]).start())
recording.on_close(lambda: recording.emit(ev.Alloc("p", [1], "pin"), ev.End()))
toy.serve(0)
"""
    # Whichever of these is imported first has its exit handler run last.
    for n, first in enumerate(("import multiprocessing.util", "import weakref; weakref.finalize(sys, int)")):
        line = command(tmp_path / f"{n}", script)
        line[-1] = f"import sys\n{first}\n{line[-1]}"
        assert "Traceback" not in subprocess.run(line, **PIPES).stderr
        assert [finding.kind for finding in kvscope.load(tmp_path / f"{n}").findings] == ["leak"]


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("", "clean"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "clean"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "clean"),
        ("os.abort()", "incomplete"),
        ("raise RuntimeError", "incomplete"),
    ],
)
def test_a_server_that_was_stopped_is_clean_and_one_that_crashed_is_not(tmp_path, ending, verdict):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    record(tmp_path / "t", f"{no_core}\nserve()\ntime.sleep(1.2)\n{ending}")
    assert kvscope.load(tmp_path / "t").check().verdict == verdict


@pytest.mark.parametrize(("number", "verdict"), [(signal.SIGTERM, "clean"), (signal.SIGKILL, "incomplete")])
@pytest.mark.parametrize("name", ["t", "t.jsonl"])
def test_a_busy_server_loses_its_last_events_which_only_a_stop_excuses(tmp_path, name, number, verdict):
    script = f"""
attach(toy := Toy(), recording := Order.parse(os.environ["KVSCOPE_RECORD"]).start())
toy.serve(0), recording.flush(), toy.serve(1)
os.kill(os.getpid(), {number:d})
"""
    record(tmp_path / name, script)
    assert kvscope.load(tmp_path / name).check().verdict == verdict


@pytest.mark.parametrize("name", ["t.kvtrace", "t.jsonl"])
def test_an_idle_recorder_has_written_all_before_it_is_killed(tmp_path, name):
    script = f"{RECORDER}\nprint(flush=True)\ntime.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / name], **PIPES) as process:
        process.stdout.readline()
        time.sleep(2)
        process.terminate()
    trace = kvscope.load(tmp_path / name)
    assert (len(trace), trace.check().verdict) == (len(run(3)), "clean")


def test_a_text_recording_on_a_full_disk_does_not_look_whole(tmp_path):
    script = """
import resource
attach(toy := Toy(), recording := Order.parse(os.environ["KVSCOPE_RECORD"]).start())
toy.serve(0), recording.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(path), -1))
toy.serve(1)
"""
    record(path := tmp_path / "t.jsonl", f"path = {str(path)!r}{script}")
    assert kvscope.load(path).check().verdict == "incomplete"


def test_sigterm_in_an_export_leaves_no_draft(tmp_path):
    script = """
import os, signal, sys, kvscope
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGTERM)
kvscope.export(sys.argv[1], sys.argv[1] + ".md")
"""
    done = subprocess.run([sys.executable, "-c", script, write_log(tmp_path / "t", run(1))], **PIPES)
    assert (done.returncode, os.listdir(tmp_path)) == (-signal.SIGTERM, ["t"])


@pytest.mark.parametrize("name", ["t.kvtrace", "t.jsonl"])
@pytest.mark.parametrize(
    ("rest", "verdict"),
    [
        ("os.fork() or sys.exit(time.sleep(0.5))\nrecorder.step(), recorder.flush(), os.wait()", "clean"),
        ("raise MemoryError", "incomplete"),
        ("recorder.end()\nraise MemoryError", "clean"),
        ("recorder.flush(), recorder.step(), os.kill(os.getpid(), 9)", "incomplete"),
        (f"recorder.flush()\n{FULL_DISK}\nrecorder.step()", "incomplete"),
    ],
    ids=["fork", "exception", "exception after the end", "killed", "full disk"],
)
def test_however_a_recorders_program_ends(tmp_path, name, rest, verdict):
    subprocess.run([sys.executable, "-c", RECORDER + rest, tmp_path / name], **PIPES)
    assert kvscope.load(tmp_path / name).check().verdict == verdict


def test_an_exception_outside_every_hook_ends_a_recording_with_an_error(tmp_path):
    script = """
from kvscope.adapters.recording import Recording
attach(toy := Toy(), Recording(sys.argv[1])), toy.serve(0)
raise MemoryError
"""
    subprocess.run([sys.executable, "-c", START + script, tmp_path / "t"], **PIPES)
    assert kvscope.load(tmp_path / "t").check().gaps == [
        'The engine raised "MemoryError (its text is withheld)".'
    ]


def test_force_keeps_the_old_recording_if_nothing_is_recorded(tmp_path):
    before = write_log(old := tmp_path / "old", run(1)).read_bytes()
    for program in "no-such-program", "true":
        assert (main(["record", "--force", "-o", str(old), "--", program]), old.read_bytes()) == (2, before)


def test_a_compressed_log_under_a_reports_name_is_a_recording(tmp_path):
    (tmp_path / "t.md").write_bytes(gzip.compress(write_log(tmp_path / "t", run(1)).read_bytes()))
    with pytest.raises(FileExistsError):
        kvscope.export(tmp_path / "t", tmp_path / "t.md")


def test_a_servers_output_under_a_reports_name_is_a_recording(tmp_path):
    (tmp_path / "t.md").write_text("INFO starting\n" + write_log(tmp_path / "t", run(1)).read_text())
    with pytest.raises(FileExistsError):
        kvscope.export(tmp_path / "t", tmp_path / "t.md")
