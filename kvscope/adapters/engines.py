"""Attaching to an engine: its classes, its version, and the objects that it makes later."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from kvscope.adapters.recording import Recording, logger

__kvscope_plumbing__ = True


def is_a(obj: object, *classes: str) -> bool:
    """By name, since importing a module of an engine can take many seconds."""
    return any(kind.__name__ in classes for kind in type(obj).__mro__)


def version(engine: str) -> str:
    return str(getattr(sys.modules[engine], "__version__", "of unknown version"))


@contextmanager
def hooking(engine: str, tested: Sequence[str]) -> Iterator[None]:
    """An engine whose insides differ fails in any number of ways, and each must name its version."""
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"cannot record {engine} {version(engine)}: it differs from what kvscope was tested with, "
            f"which is {', '.join(tested)} ({type(error).__name__}: {error})"
        ) from error


def record_new(
    kinds: Iterable[Any],
    start: Callable[[], Recording],
    attach: Callable[[Any, Recording], None],
    wanted: Callable[[Any], bool] = lambda obj: True,
) -> None:
    """Record each object of these classes that is made from now on, unless another's constructor makes it."""
    building: list[object] = []

    def record(obj: Any) -> None:
        recording = None
        try:
            if wanted(obj):
                attach(obj, recording := start())
        except Exception as error:
            logger.error("kvscope: the engine goes on unrecorded: %s", error)
            if recording:
                cause = str(error).replace('"', "'")
                recording.incomplete(f'kvscope could not attach to the engine. The cause: "{cause}".')
                recording.stopped = "it could not attach"
                recording.close()

    def patch(kind: Any) -> None:
        construct = kind.__init__

        @wraps(construct)
        def recorded(obj: Any, *args: Any, **kwargs: Any) -> None:
            building.append(obj)
            try:
                construct(obj, *args, **kwargs)
            finally:
                building.pop()
            if not building:
                record(obj)

        kind.__init__ = recorded

    for kind in kinds:
        patch(kind)
