"""Keeping only a recording's last steps. Another process cuts them out, so that the engine does not wait."""

import os
import subprocess
import sys
from glob import escape
from pathlib import Path

from kvscope.log.reading import read_log
from kvscope.log.store import EventLog
from kvscope.log.streaming import StreamedLog
from kvscope.trace.cutting import cut, span

LEAST_BYTES = 1 << 20
"""A file grows by this much at least between two cuts, since each starts a process."""


class Trimmer:
    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._draft = path.with_name(f".{path.name}.{os.getpid()}.trimmed")
        self._steps = steps
        self._first = 0  # the oldest step in the file
        self._due = LEAST_BYTES
        self._job: tuple[subprocess.Popen[bytes], int, int] | None = None

    def tend(self, log: EventLog, step: int) -> EventLog:
        """Call it between steps, before `step` begins. Returns the log to go on in."""
        if self._job is None:
            if step - self._first >= 2 * self._steps and log.size >= self._due:
                log.flush()
                first = step - self._steps
                command = [
                    sys.executable,
                    "-Pm",
                    __name__,
                    *map(str, (self._path, self._draft, len(log), first)),
                ]
                # In a session of its own, so that Ctrl-C stays the engine's business.
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
                self._job = process, log.size, first
            return log
        process, taken, first = self._job
        if process.poll() is None:
            return log
        self._job = None
        if process.returncode:
            raise RuntimeError(f"the process that drops old steps ended with status {process.returncode}")
        return self._swap(log, taken, first)

    def finish(self, log: EventLog, step: int) -> EventLog:
        """Leave exactly the last steps, of which `step` is the latest."""
        if self._job:
            self._job[0].kill()
            self._job[0].wait()
        self._draft.unlink(missing_ok=True)
        first = step + 1 - self._steps
        if first <= self._first:
            return log
        log.flush()
        _trim(log, self._draft, len(log), first)
        return self._swap(log, log.size, first)

    def _swap(self, log: EventLog, taken: int, first: int) -> EventLog:
        log.flush()
        # Chunks stand alone, so those that came meanwhile are copied as bytes.
        with self._path.open("rb") as old, self._draft.open("ab") as new:
            old.seek(taken)
            new.write(old.read())
        trimmed = StreamedLog.resume(self._draft)
        trimmed.on_failure = getattr(log, "on_failure", None)
        self._draft.replace(self._path)
        self._first, self._due = first, trimmed.size + max(trimmed.size, LEAST_BYTES)
        return trimmed


def discard_drafts(path: Path) -> None:
    """Remove what a process left beside `path`, if it was killed in the middle of a cut."""
    for draft in path.parent.glob(f".{escape(path.name)}.*.trimmed"):
        draft.unlink(missing_ok=True)


def _trim(log: EventLog, draft: Path, stop: int, first: int) -> None:
    cut(log, span(log, first, None)[0], stop, StreamedLog(draft), growing=True)


if __name__ == "__main__":
    recorded = read_log(sys.argv[1])
    recorded.notes.clear()  # it looks cut off, since the engine is still writing to it
    _trim(recorded, Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
