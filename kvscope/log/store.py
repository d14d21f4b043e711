"""An append-only sequence of events that keeps only its newest chunk in memory."""

import os
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import chain
from tempfile import TemporaryFile
from time import monotonic, sleep
from typing import IO, Self

from kvscope.log import chunks, jsonl
from kvscope.log.budget import Budget, OverBudgetError
from kvscope.log.chunks import Chunk, TraceError
from kvscope.log.events import INCOMPLETE, UNOBSERVED, Event, Note
from kvscope.log.files import StrPath, create, replacing, write_at
from kvscope.log.validation import Validator

CHUNK_EVENTS = 4096
SPILL_BYTES = 1 << 22
FLUSH_SECONDS, IDLE_SECONDS = 1.0, 0.1


class EventLog:
    """Events by index. Full chunks go to `path` if there is one, else to a temporary file.

    A `path` gets each event within a second, in the text form if it ends in .jsonl.
    """

    def __init__(self, path: StrPath | None = None, force: bool = False) -> None:
        stream = None if path is None else self._own(create(path, force))
        self._text = stream if path is not None and jsonl.is_named(path) else None
        self._file = BytesIO() if stream is None or self._text else stream
        self._streaming, self._flusher_runs = stream is not None, False
        self.on_failure: Callable[[Exception], object] | None = None
        """Told of an error in a flush that no caller asked for. Its events stay for the next flush."""
        self._store(0, chunks.preamble(chunks.PREAMBLE_BYTES))
        self._saves: set[object] = set()
        self._printed = (0, 0)  # the events in the text file, and its size
        self._chunks: list[Chunk] = []
        self._tail: list[Event] = []
        self._sealed = 0
        self._end = chunks.PREAMBLE_BYTES
        self._decoded: tuple[Chunk | None, list[Event]] = (None, [])
        self.lines: jsonl.LineNumbers | None = None
        self._lock = threading.RLock()  # Jupyter may serve a view from another thread
        self.notes: list[str] = []
        """Gaps that no event tells of, such as that the file was cut off. They make a check incomplete."""
        self.remarks: list[str] = []
        """Sentences for the report that leave the verdict as it is, such as which fields were ignored."""

    @classmethod
    def resume(cls, path: StrPath) -> Self:
        """Go on writing a trace file of our own making."""
        log = cls()
        log._file, log._streaming = log._own(open(path, "r+b", buffering=0)), True  # noqa: SIM115
        for chunk in chunks.scan(log._file):
            log._take(chunk)
        log._state_size(0)
        return log

    @property
    def size(self) -> int:
        """The size of all that has been flushed, as a trace file."""
        return self._end

    @property
    def sentences(self) -> list[str]:
        """`notes`, as a report gives them."""
        return [f"{note[:1].upper()}{note[1:].rstrip('.')}." for note in self.notes]

    def budget(self) -> Budget:
        """What one analysis of this log may cost. It grows with the log."""
        return Budget(lambda: self._end + sum(len(frame) for frame, _ in chunks.pack(self._tail[:])))

    def timed(self, events: Iterable[tuple[int, Event]]) -> Iterator[tuple[int, Event]]:
        """The same numbered events, until the loop over them has used up its budget of time."""
        tick = self.budget().tick
        for pair in events:
            if not pair[0] & 7:
                try:
                    tick()
                except OverBudgetError as error:
                    raise TraceError(f"{self.place(pair[0])}: {error}") from None
            yield pair

    def place(self, index: int) -> str:
        return self.line(index) or f"event {index}"

    def drop_tail(self) -> None:
        """Forget what has not been flushed."""
        self._tail = []

    def disown(self) -> None:
        """Write nothing more to the file. It takes no lock, since a forked child may find that held."""
        self._tail, self._text, self._streaming, self._lock = [], None, False, threading.RLock()

    def break_off(self, note: str) -> None:
        """Give up a file that can take no more, and leave it so that a reader sees that it is cut."""
        with self._lock, suppress(OSError):
            self.notes.append(note)
            try:
                if self._text:
                    self._text.truncate(max(self._printed[1] - len(b"}\n"), 0))
                self._state_size(chunks.MAX_CHUNK_BYTES)
            finally:
                self.disown()

    def append(self, event: Event) -> None:
        self.extend((event,))

    def extend(self, events: Sequence[Event]) -> None:
        with self._lock:
            if self._streaming and events and not self._tail:
                self._flush_soon()
            self._tail += events
            if len(self._tail) >= CHUNK_EVENTS:
                self.flush()

    def flush(self) -> None:
        """Write out the events in memory. A crash loses nothing before this point."""
        with self._lock:
            if self._tail:
                self.seal(self._tail)
            self._state_size(0)
            printed, size = self._printed
            if self._text and printed < self._sealed:  # all that it lacks, should an earlier try have failed
                data = jsonl.encode(list(self.between(printed, self._sealed)))
                write_at(self._text, size, data)
                self._printed = (self._sealed, size + len(data))

    def save(self, path: StrPath, force: bool = False) -> None:
        """Write an event log if the name ends in .jsonl, else a trace file. `notes` become its last lines."""
        # A log only grows, so it loses nothing by replacing its own last save.
        with self._lock, replacing(path, force or _stamp(path) in self._saves) as file:
            said = [(INCOMPLETE, text) for text in self.sentences]
            said += [(UNOBSERVED, text) for text in self.remarks]
            rank = self[-1].rank if len(self) else 0  # or a rank's log would seem to hold a second rank
            tail = [*self._tail, *(Note(what, text, public=True, rank=rank) for what, text in said)]
            if jsonl.is_named(path):
                jsonl.write(file, chain((self._around(chunk.first)[1] for chunk in self._chunks), [tail]))
            else:
                file.seek(chunks.PREAMBLE_BYTES)
                file.writelines(map(self._frame, self._chunks))
                file.writelines(frame for frame, _ in chunks.pack(tail))
                write_at(file, 0, chunks.preamble(max(file.tell(), chunks.PREAMBLE_BYTES)))
        self._saves.add(_stamp(path) or ())

    def __len__(self) -> int:
        with self._lock:
            return self._sealed + len(self._tail)

    def __iter__(self) -> Iterator[Event]:
        return self.between(0, len(self))

    def __getitem__(self, index: int) -> Event:
        size = len(self)
        if not -size <= index < size:
            raise IndexError(f"event {index} is outside this trace of {size} events")
        first, events = self._around(index % size)
        return events[index % size - first]

    def between(self, start: int, stop: int) -> Iterator[Event]:
        """Events `start` up to, not including, `stop`."""
        stop = min(stop, len(self))
        while start < stop:
            first, events = self._around(start)
            part = events[start - first : stop - first]
            start += len(part)
            yield from part

    def backwards(self, last: int) -> Iterator[tuple[int, Event]]:
        """Events from `last` down to the first, each with its index."""
        while last >= 0:
            first, events = self._around(last)
            yield from zip(range(last, first - 1, -1), events[last - first :: -1], strict=True)
            last = first - 1

    def line(self, index: int) -> str | None:
        """Where an event stood, as "line 12", if the log was read from text."""
        return None if self.lines is None else f"line {self.lines[index]}"

    def _own(self, file: IO[bytes]) -> IO[bytes]:
        # Not at exit: a recording that closes then, or a view's thread, still needs the file.
        weakref.finalize(self, file.close).atexit = False
        return file

    def _state_size(self, missing: int) -> None:
        if self._streaming and not self._text:
            write_at(self._file, 0, chunks.preamble(self._end + missing))

    def _flush_soon(self) -> None:
        with suppress(OSError):  # the flush will fail too, and say so
            self._state_size(1)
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

    def _store(self, offset: int, data: bytes) -> None:
        # Not a SpooledTemporaryFile: that loses what it held if the disk is full when it rolls over.
        if isinstance(self._file, BytesIO) and offset + len(data) > SPILL_BYTES:
            file = self._own(TemporaryFile(buffering=0))  # noqa: SIM115
            write_at(file, 0, self._file.getvalue())
            self._file = file
        write_at(self._file, offset, data)

    def read_chunks(self, file: IO[bytes]) -> None:
        self._file, size = BytesIO(), 0
        while data := file.read(SPILL_BYTES):
            self._store(size, data)
            size += len(data)
        validator, inflation = Validator(Budget(lambda: size)), chunks.Inflation(size)
        for chunk in chunks.scan(self._file):
            for index, event in enumerate(chunks.unpack(self._frame(chunk), chunk, inflation), chunk.first):
                try:
                    validator.admit(event)
                except TraceError as error:
                    raise TraceError(f"event {index}: {error}") from None
            self._take(chunk)
        stated = chunks.stated_size(self._file)
        if self._end < size or stated > size + 1:
            self.notes.append(f"the file is cut off; the {len(self):,} events before the cut were read")
        elif stated > size:
            self.notes.append("the recording broke off, or still goes on: the file lacks its last events")

    def _take(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._sealed, self._end = chunk.first + chunk.events, chunk.offset + chunk.size

    def seal(self, events: list[Event]) -> None:
        """Store `events`, which are the tail or else follow an empty one."""
        added: list[Chunk] = []
        sealed, end = self._sealed, self._end
        for frame, count in chunks.pack(events):
            self._store(end, frame)
            added.append(Chunk(end, len(frame), sealed, count))
            sealed, end = sealed + count, end + len(frame)
        if added:
            # No call from here on, so an interrupt cannot leave the log half changed.
            self._chunks += added
            self._sealed, self._end, self._tail = sealed, end, []
            self._decoded = (added[-1], events[-added[-1].events :])

    def _frame(self, chunk: Chunk) -> bytes:
        self._file.seek(chunk.offset)
        return self._file.read(chunk.size)

    def _around(self, index: int) -> tuple[int, list[Event]]:
        with self._lock:
            if index >= self._sealed:
                return self._sealed, self._tail
            chunk = self._chunks[bisect_right(self._chunks, index, key=lambda chunk: chunk.first) - 1]
            if self._decoded[0] != chunk:
                self._decoded = (chunk, chunks.unpack(self._frame(chunk), chunk))
            return chunk.first, self._decoded[1]


def _stamp(path: StrPath) -> tuple[int, ...] | None:
    """What tells a file from any other, and from itself after a change."""
    if not os.path.exists(path):
        return None
    stat = os.stat(path)
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


def mark_stopped(path: StrPath) -> None:
    """Its writer was stopped on purpose, so the events that it had not flushed yet make no gap."""
    with open(path, "r+b", buffering=0) as file:
        if chunks.stated_size(file) == (size := file.seek(0, 2)) + 1:
            write_at(file, 0, chunks.preamble(size))
