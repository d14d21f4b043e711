"""An append-only sequence of events that keeps only its newest chunk in memory."""

import os
import shutil
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from tempfile import SpooledTemporaryFile
from typing import IO, Self

from kvscope.log import chunks
from kvscope.log.chunks import Chunk
from kvscope.log.events import Event

CHUNK_EVENTS = 4096
SPILL_BYTES = 1 << 22

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its folder does not exist")
    draft = target.with_name(f".{target.name}.{token_hex(4)}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class EventLog:
    """Events by index. Full chunks go to `path` if there is one, else to a temporary file."""

    def __init__(self, path: StrPath | None = None) -> None:
        # "x": a recording must never replace an earlier one.
        self._file: IO[bytes] = SpooledTemporaryFile(SPILL_BYTES) if path is None else open(path, "x+b")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(chunks.HEADER)
        self._file.flush()
        self._chunks: list[Chunk] = []
        self._tail: list[Event] = []
        self._sealed = 0
        self._end = len(chunks.HEADER)
        self._decoded: tuple[Chunk | None, list[Event]] = (None, [])
        self._lock = threading.RLock()  # Jupyter may serve a view from another thread
        self.notes: list[str] = []
        """What a reader should know about this log, such as that its end was cut off."""

    @classmethod
    def open(cls, path: StrPath) -> Self:
        """Read a trace file. It is copied, so it may change or go afterwards."""
        log = cls()
        log._file.seek(0)
        log._file.truncate()
        with open(path, "rb") as file:
            shutil.copyfileobj(file, log._file)
        size = log._file.tell()
        for chunk in chunks.scan(log._file):
            log._add(chunk)
        if log._end < size:
            log.notes.append(f"the file is cut off after event {len(log)}; all before that was read")
        return log

    def append(self, event: Event) -> None:
        self._tail.append(event)
        if len(self._tail) >= CHUNK_EVENTS:
            self.flush()

    def flush(self) -> None:
        """Write out the events in memory. A crash loses nothing before this point."""
        with self._lock:
            if self._tail:
                frame = chunks.pack(self._tail)
                self._file.seek(self._end)
                self._file.write(frame)
                self._file.flush()
                self._add(Chunk(self._end, len(frame), self._sealed, len(self._tail)))
                self._decoded, self._tail = (self._chunks[-1], self._tail), []

    def save(self, path: StrPath) -> None:
        with self._lock, replacing(path) as file:
            file.write(chunks.HEADER)
            for chunk in self._chunks:
                file.write(self._frame(chunk))
            if self._tail:
                file.write(chunks.pack(self._tail))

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

    def _add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._sealed += chunk.events
        self._end += chunk.size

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
