"""Reading a trace file or an event log into an `EventLog`."""

from kvscope.log import chunks, jsonl
from kvscope.log.budget import Budget
from kvscope.log.chunks import TraceError
from kvscope.log.files import StrPath
from kvscope.log.inputs import Input, open_input
from kvscope.log.store import EventLog
from kvscope.log.validation import Validator

TEXT_RATIO = 8
"""About how much larger a log is as text."""


def read_log(path: StrPath) -> EventLog:
    """Read and validate a trace or an event log. It is copied, so it may change or go afterwards."""
    with open_input(path) as file:
        return read(file)


def read(file: Input) -> EventLog:
    if file.cut_off and len(file.head) < len(chunks.HEADER):
        raise TraceError("the file is cut off before its first event")
    log = EventLog()
    if file.head[:1] == chunks.MAGIC[:1]:
        log.read_chunks(file)
        if file.cut_off and not log.notes:  # the compressed data broke off just where a chunk ends
            log.notes.append(f"the file is cut off; the {len(log):,} events before the cut were read")
    else:
        # Its size as a trace file is known only for what has been read.
        validator = Validator(Budget(lambda: max(file.size // TEXT_RATIO, log.size)))
        reader = jsonl.Reader(file)
        log.lines = reader.read(validator, log.seal)
        log.notes += reader.gaps
        log.remarks += reader.remarks
    if not len(log):
        raise TraceError("the file is cut off in its first event" if log.notes else "the file is empty")
    return log
