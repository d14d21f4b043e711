"""`kvscope.load`."""

from kvscope.kvevents import captures
from kvscope.log import reading
from kvscope.log.files import StrPath
from kvscope.log.inputs import open_input
from kvscope.trace.trace import Trace


def load(path: StrPath) -> Trace:
    """Open a trace, an event log or a capture of KV events, whatever its name.

    It may be compressed, and "-" is stdin. Bad input raises `TraceError`.
    """
    with open_input(path) as file:
        return Trace(captures.read(file) if captures.is_capture(file.head) else reading.read(file))
