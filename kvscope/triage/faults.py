"""Making a live engine's bugs show. A correct engine gives the same replies with or without these."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

import msgspec
import torch

from kvscope.engine.assembly import make_backend
from kvscope.engine.engine import Engine
from kvscope.engine.settings import Settings, parse
from kvscope.engine.streams import COMPUTE, STREAMS


class Stuck(BaseException):
    """`time_limit` ran out. Like a Ctrl-C, it gets past the `except Exception` of a loop that retries."""


def poison(engine: Engine) -> None:
    """Fill every free block with NaN, so that a kernel that reads one unrecorded spoils a reply.

    Copies in flight finish first. The trace records none of this.
    """
    parts = engine.parts
    _drain(engine)
    with torch.inference_mode(), parts.streams.backend.on(COMPUTE):
        for name, pages in parts.cache.pages.items():
            for half in pages.halves:
                half[:, list(parts.tiers.pools[name].free)] = torch.nan
    _drain(engine)


def reorder(engine: Engine, **order: int | str | None) -> None:
    """Give the streams of an engine that is already built another `seed` or `delay`."""
    if unknown := order.keys() - {"seed", "delay"}:
        raise TypeError(f"reorder takes seed and delay, and not {min(unknown)}")
    settings = parse(Settings, msgspec.structs.asdict(engine.settings) | order)
    streams = engine.parts.streams
    if engine.steps:  # the new queues know nothing of earlier events
        for stream in STREAMS:
            streams.sync(stream)
    streams.backend = make_backend(engine.device, settings, engine.recorder, engine.parts.cache.pages)


@contextmanager
def time_limit(seconds: float) -> Iterator[Callable[[], None]]:
    """Raise `Stuck` in a block that takes longer. It ends a loop in Python, and not a call that blocks.

    It gives a function that starts the time anew.
    """
    thread, done, started = ctypes.c_ulong(threading.get_ident()), threading.Event(), [monotonic()]

    def watch() -> None:
        while (left := started[0] + seconds - monotonic()) > 0:
            if done.wait(left):
                return
        # A signal would work only in the main thread, and not on Windows.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Stuck))

    def renew() -> None:
        started[0] = monotonic()

    watcher = threading.Thread(target=watch, name="kvscope-time-limit", daemon=True)
    watcher.start()
    try:
        yield renew
    finally:
        done.set()
        watcher.join()


def _drain(engine: Engine) -> None:
    backend = engine.parts.streams.backend
    for stream in STREAMS:
        backend.synchronize(backend.record(stream))
