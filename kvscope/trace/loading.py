"""`kvscope.load`."""

from kvscope.kvevents import captures
from kvscope.log.files import StrPath
from kvscope.log.reading import read_log
from kvscope.trace.trace import Trace


def load(path: StrPath) -> Trace:
    """Open a trace, an event log or a capture of KV events, whatever its name.

    Bad input raises `TraceError`.
    """
    return Trace(captures.read(path) if captures.is_capture(path) else read_log(path))
