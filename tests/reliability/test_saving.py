"""An interrupt or a full disk, at any point, loses nothing and spoils no file."""

import errno
import os
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from itertools import count

import pytest
from reliability.interrupting import at_line

import kvscope
from kvscope.log import events, store

resource = pytest.importorskip("resource")
FORMS = ["run.jsonl", "run.kvtrace"]


@contextmanager
def room_for(size):
    """Writes past `size` fail part of the way through, as they do on a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def notes(number):
    return [events.Note("noise", os.urandom(16).hex()) for _ in range(number)]


@pytest.fixture
def trace():
    rec = kvscope.Recorder()
    for _ in range(2):
        rec.flush()
        rec.emit(*notes(50))
    return rec.trace


@pytest.mark.parametrize("name", FORMS)
def test_an_interrupted_save_leaves_the_old_file_or_the_new(trace, tmp_path, name):
    path, outcomes = tmp_path / name, set()
    for line in count():
        path.write_text("old")
        with suppress(KeyboardInterrupt), at_line(line) as pressed:
            trace.save(path, force=True)
        outcomes.add(kept := path.read_bytes() == b"old")
        assert kept or list(kvscope.load(path)) == list(trace)
        if not pressed:
            break
    assert outcomes == {True, False}
    assert len(list(tmp_path.iterdir())) <= 2  # the interrupt may have hit the very removal of a draft


@pytest.mark.parametrize("name", [*FORMS, "run.md"])
def test_a_full_disk_leaves_the_old_file_and_names_it(trace, tmp_path, name):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(OSError, match=name) as caught, room_for(20):
        kvscope.export(trace, path, prompts=True, force=True)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]


def test_saving_keeps_a_file_private_and_replaces_only_files(trace, tmp_path):
    (path := tmp_path / ("n" * 250)).touch(0o600)
    trace.save(path, force=True)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    for other in pipe, tmp_path:
        with pytest.raises(OSError, match="not a regular file"):
            trace.save(other)
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", [*FORMS, None])
def test_a_recording_outlives_a_full_disk(tmp_path, monkeypatch, name):
    monkeypatch.setattr(store, "SPILL_BYTES", 4000 if name is None else 1 << 20)
    rec, given = kvscope.Recorder(name and tmp_path / name), notes(300)
    rec.emit(*given[:100])
    rec.flush()
    rec.emit(*given[100:200])
    with room_for(1000 if name is None else (tmp_path / name).stat().st_size + 100):
        with pytest.raises(OSError, match="too large"):
            rec.flush()
        assert list(rec.trace) == given[:200]
    rec.emit(*given[200:])
    rec.flush()
    assert list(kvscope.load(tmp_path / name) if name else rec.trace) == given


@pytest.mark.parametrize("name", FORMS)
def test_an_interrupted_flush_drops_and_repeats_nothing(tmp_path, name):
    rec, given = kvscope.Recorder(tmp_path / name), []
    for line in count():
        given += notes(2)
        rec.emit(*given[-2:])
        with suppress(KeyboardInterrupt), at_line(line) as pressed:
            rec.flush()
        rec.flush()
        if not pressed:
            break
    assert list(kvscope.load(tmp_path / name)) == list(rec.trace) == given


def test_a_flush_from_another_thread_drops_nothing():
    rec, given, interval = kvscope.Recorder(), notes(20_000), sys.getswitchinterval()
    writer = threading.Thread(target=lambda: [rec.emit(event) for event in given])
    sys.setswitchinterval(1e-5)
    try:
        writer.start()
        while writer.is_alive():
            rec.flush()
    finally:
        sys.setswitchinterval(interval)
    assert list(rec.trace) == given
