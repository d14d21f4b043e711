"""Recording, loading and asking about traces. Needs no torch."""

from kvscope.log.chunks import TraceError
from kvscope.trace.recorder import Recorder
from kvscope.trace.trace import Trace, load

__all__ = ["Recorder", "Trace", "TraceError", "load"]
