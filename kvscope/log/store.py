"""An append-only sequence of events that keeps only its newest chunk in memory."""

import os
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import chain
from tempfile import TemporaryFile
from typing import IO

from kvscope.log import chunks, jsonl
from kvscope.log.budget import Budget, OverBudgetError
from kvscope.log.chunks import Chunk, TraceError
from kvscope.log.events import INCOMPLETE, UNOBSERVED, Event, Note
from kvscope.log.files import StrPath, replacing, write_at
from kvscope.log.validation import Validator

CHUNK_EVENTS = 4096
SPILL_BYTES = 1 << 22


class EventLog:
    """Events by index. Full chunks are compressed, and go to a temporary file once they take much room."""

    def __init__(self) -> None:
        self._file: IO[bytes] = BytesIO()
        self._store(0, chunks.preamble(chunks.PREAMBLE_BYTES))
        self._saves: set[object] = set()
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

    def break_off(self, note: str) -> None:
        """The disk can take no more, so no more events will come."""
        self.notes.append(note)

    def append(self, event: Event) -> None:
        self.extend((event,))

    def extend(self, events: Sequence[Event]) -> None:
        with self._lock:
            self._tail += events
            if len(self._tail) >= CHUNK_EVENTS:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._tail:
                self.seal(self._tail)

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
