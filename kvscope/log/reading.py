"""Reading a trace file or an event log into an `EventLog`."""

import os

from kvscope.log import chunks, jsonl
from kvscope.log.budget import Budget
from kvscope.log.chunks import TraceError
from kvscope.log.files import StrPath
from kvscope.log.store import EventLog
from kvscope.log.validation import Validator

TEXT_RATIO = 8
"""About how much larger a log is as text."""


def read_log(path: StrPath) -> EventLog:
    """Read and validate a trace or an event log. It is copied, so it may change or go afterwards."""
    log = EventLog()
    try:
        with open(path, "rb") as file:
            if file.peek(1)[:1] == chunks.MAGIC[:1]:
                log.read_chunks(file)
            else:
                # Its size as a trace file is known only for what has been read.
                guess = os.fstat(file.fileno()).st_size // TEXT_RATIO
                validator = Validator(Budget(lambda: max(guess, log.size)))
                log.lines = jsonl.read(file, validator, log.seal, log.notes)
        if not len(log):
            raise TraceError("the file is cut off in its first event" if log.notes else "the file is empty")
    except TraceError as error:
        raise TraceError(f"{os.fspath(path)}: {error}") from None
    return log
