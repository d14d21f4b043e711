"""Recording, loading and asking about traces. Needs no torch."""

from kvscope.log.chunks import TraceError
from kvscope.trace.loading import load
from kvscope.trace.recorder import Recorder
from kvscope.trace.trace import Trace

__all__ = ["Recorder", "Trace", "TraceError", "load"]
