"""Keeping the garbage collector out of bulk work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected(worthwhile: bool = True) -> Iterator[None]:
    """Analysis makes many small objects that stay. Sweeping them over and over can double its time."""
    pause = worthwhile and gc.isenabled()
    try:
        if pause:
            gc.disable()
        yield
    finally:
        if pause:
            gc.enable()
