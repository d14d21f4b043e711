"""The ranks' trace files, which must outlive a process that is killed."""

import threading
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from kvscope.analysis.words import quoted
from kvscope.log import events
from kvscope.log.files import StrPath
from kvscope.log.reading import read_log
from kvscope.log.store import EventLog
from kvscope.log.streaming import StreamedLog
from kvscope.trace import Trace, TraceError, load
from kvscope.trace.merge import merge


def log_path(folder: StrPath, rank: int) -> Path:
    return Path(folder, f"rank-{rank}.kvtrace")


def departure(rank: int) -> str:
    """The message that a closed connection amounts to. It puts a crash before the errors that it causes."""
    return f"rank {rank} is gone"


class RankLog:
    """A copy on disk of a rank's trace, brought up to date before anything that may block."""

    def __init__(self, folder: StrPath, rank: int, trace: Trace) -> None:
        path = log_path(folder, rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._file = StreamedLog(path)
        except FileExistsError:
            raise FileExistsError(f"{path} holds an earlier run; give logs= a new folder") from None
        self._rank = rank
        self._source = trace.log
        self._lock = threading.RLock()
        self._copied = 0

    def flush(self) -> None:
        with self._lock:
            for event in self._source.between(self._copied, len(self._source)):
                self._file.append(replace(event, rank=self._rank))
                self._copied += 1
            self._file.flush()

    def seal(self, message: str) -> None:
        """End the file with an error, from a thread that is about to end the process."""
        self._lock.acquire()
        self.flush()
        _append_crash(self._file, self._rank, message)
        self._file.flush()


def note_death(folder: StrPath, rank: int, message: str) -> None:
    """Add the error that a dead rank could not record."""
    with suppress(FileNotFoundError, TraceError):  # it died before its first event
        log = read_log(log_path(folder, rank))
        _append_crash(log, rank, message)
        log.save(log_path(folder, rank), force=True)


def merge_logs(folder: StrPath, stages: int) -> Trace:
    """The ranks' traces as one. It is incomplete if a rank's file is lost."""
    traces, lost = [], []
    for rank in range(stages):
        try:
            traces.append(load(log_path(folder, rank)))
        except (OSError, TraceError) as error:
            lost.append(f"the log of rank {rank} could not be read ({quoted(str(error), 10_000)})")
    merged = merge(traces) if traces else Trace(EventLog())
    merged.log.notes += lost
    return merged


def _append_crash(log: EventLog, rank: int, message: str) -> None:
    last = log[-1]
    log.append(events.Error(message, rank=rank, t=last.t, step=last.step))
    log.append(events.Record(departure(rank), rank=rank, t=last.t, step=last.step))
