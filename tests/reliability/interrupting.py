"""Ctrl-C at a chosen point."""

import linecache
import signal
import sys
from contextlib import contextmanager
from itertools import count


@contextmanager
def at_line(number):
    """Sends a real SIGINT as kvscope's code reaches its n-th line. The list then holds the place."""
    lines, pressed = count(), []

    def trace(frame, event, _):
        if pressed or not frame.f_globals.get("__name__", "").startswith("kvscope."):
            return None
        # The interpreter never looks for signals between a `with` block's last line and its exit.
        if event == "line" and not leaving(frame) and next(lines) == number:
            pressed.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGINT)
        return trace

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(trace)
    try:
        yield pressed
    finally:
        sys.settrace(tracer)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler, pressed


def leaving(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
