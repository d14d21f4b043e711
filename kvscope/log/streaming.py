"""A log that reaches its file as it grows. The file always shows whether it lacks any event."""

import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import IO, Self

from kvscope.log import chunks, jsonl
from kvscope.log.events import Event
from kvscope.log.files import StrPath, create, write_at
from kvscope.log.store import EventLog

FLUSH_SECONDS, IDLE_SECONDS = 1.0, 0.1

# While events wait in memory, a text file ends with the start of their line, and so reads as cut off.
_LINE_START, _LINE_END = b"{", b"}\n"

_open: "weakref.WeakSet[StreamedLog]" = weakref.WeakSet()


class StreamedLog(EventLog):
    """`path` gets each event within a second: as text if its name ends in .jsonl."""

    _output: IO[bytes] | None  # None once it may no longer be written

    def __init__(self, path: StrPath, force: bool = False) -> None:
        super().__init__()
        self._start(create(path, force), jsonl.is_named(path))

    @classmethod
    def resume(cls, path: StrPath) -> Self:
        """Go on writing a trace file of our own making."""
        log = cls.__new__(cls)
        EventLog.__init__(log)
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
        for chunk in chunks.scan(file):
            log._take(chunk)
        log._start(file, text=False)
        return log

    def extend(self, events: Sequence[Event]) -> None:
        with self._lock:
            if events and not self._tail:
                self._flush_soon()
            super().extend(events)

    def flush(self) -> None:
        """Write out the events in memory. A crash loses nothing before this point."""
        with self._lock:
            if self._output is None:
                return
            try:
                super().flush()
                self._write_out()
            except OSError:
                self._mark_cut()
                raise

    def break_off(self, note: str) -> None:
        with self._lock:
            self._mark_cut()
            self._output = None
            super().break_off(note)

    def _start(self, file: IO[bytes], text: bool) -> None:
        self._output = self._own(file)
        self._text = text
        self._printed = (0, 0)  # the events in a text file, and its size
        self._flusher_runs = False
        self.on_failure: Callable[[Exception], object] | None = None
        """Told of an error in a flush that no caller asked for. Its events stay for the next flush."""
        if not text:
            self._file = file
            self._write_out()
        _open.add(self)

    def _write_out(self) -> None:
        assert self._output is not None
        printed, size = self._printed
        if not self._text:
            write_at(self._output, 0, chunks.preamble(self._end))
        elif printed < self._sealed:  # all that it lacks, should an earlier try have failed
            lines = jsonl.encode(list(self.between(printed, self._sealed)))
            mended = _LINE_END if size else b""  # `_mark_cut` may have removed it
            write_at(self._output, size - len(mended), mended + lines)
            self._printed = (self._sealed, size + len(lines))

    def _mark_cut(self) -> None:
        """In a way that needs no room on the disk."""
        with suppress(OSError):
            if self._output and self._text:
                self._output.truncate(max(self._printed[1] - len(_LINE_END), 0))
            elif self._output:
                write_at(self._output, 0, chunks.preamble(self._end + chunks.MAX_CHUNK_BYTES))

    def _flush_soon(self) -> None:
        if self._output is None:
            logging.getLogger("kvscope").warning("kvscope: these events are not written to the trace's file")
            return
        try:
            if not self._text:
                write_at(self._output, 0, chunks.preamble(self._end + 1))
            elif self._printed[0] == self._sealed:
                write_at(self._output, self._printed[1], _LINE_START)
        except OSError:  # the flush will fail too, and say so
            self._mark_cut()
        if not self._flusher_runs:
            with suppress(RuntimeError):  # no thread starts while Python exits, and all is flushed then
                threading.Thread(target=self._flush_when_due, name="kvscope-flush", daemon=True).start()
                self._flusher_runs = True

    def _flush_when_due(self) -> None:
        """Once no more events come, or else within a second."""
        seen, deadline = -1, monotonic() + FLUSH_SECONDS - IDLE_SECONDS
        while seen != len(self) and monotonic() < deadline:
            seen = len(self)
            sleep(IDLE_SECONDS)
        try:
            with self._lock:
                self._flusher_runs = False
                self.flush()
        except Exception as error:
            if self.on_failure:
                self.on_failure(error)


def mark_stopped(path: StrPath) -> None:
    """Its writer was stopped on purpose, so the events that it had not flushed yet make no gap."""
    with open(path, "r+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        if chunks.stated_size(file) == size + 1:
            write_at(file, 0, chunks.preamble(size))
        elif jsonl.is_named(path) and size > len(_LINE_END):
            file.seek(-len(_LINE_END + _LINE_START), os.SEEK_END)
            if file.read() == _LINE_END + _LINE_START:
                file.truncate(size - len(_LINE_START))


def fatal_error() -> Exception | None:
    """For an exit handler: the exception that is ending the program, if one is."""
    if hasattr(sys, "ps1"):  # a prompt or a notebook survives its errors
        return None
    # A child of multiprocessing runs its handlers while the exception is still passing.
    error = sys.exception() or getattr(sys, "last_value", None)
    return error if isinstance(error, Exception) else None


def _after_fork() -> None:
    """A child shares its parent's files, and must write nothing to them. It may find their locks held."""
    for log in _open:
        log._output, log._lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
