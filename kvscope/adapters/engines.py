"""What the vLLM and SGLang adapters have in common."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from hashlib import sha256
from typing import Any

from kvscope.adapters.hooks import wrap
from kvscope.adapters.recording import Recording, logger
from kvscope.log import events as ev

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


def listen(
    recording: Recording,
    owner: Any,
    method: str,
    before: Callable[..., Any] | None = None,
    after: Callable[..., object] | None = None,
) -> None:
    """`recording.hook`, for a method whose errors go back to a client while the engine goes on."""
    recording.on_close(wrap(owner, method, before, after, recording, counts=lambda *_: False))


def record_errors(
    recording: Recording, owner: Any, method: str, ours: Callable[..., bool] = lambda *args: True
) -> None:
    """Record what a method raises. An interrupt or an exit there only stops the engine."""

    def counts(error: BaseException, *args: Any) -> bool:
        return isinstance(error, Exception) and ours(*args)

    recording.on_close(wrap(owner, method, None, None, recording, counts))


class Weights:
    """Notices when requests run on a cache that still holds KV of weights that have been replaced.

    That is a gap and not a finding: the new weights may equal the old, and some trainers want it so.
    """

    def __init__(self, recording: Recording, holds_kv: Callable[[], bool]) -> None:
        self.recording, self._holds_kv = recording, holds_kv
        self.used: set[Hashable] = set()  # the adapters that have run since the last flush
        self.stale: set[Hashable] = set()  # those that have changed since, with None for the model itself

    def changed(self, adapter: Hashable = None) -> None:
        if (adapter is None or adapter in self.used) and self._holds_kv():
            self.stale.add(adapter)

    def flushed(self) -> None:
        self.used.clear()
        self.stale.clear()

    def runs(self, adapter: Hashable = None) -> None:
        self.used.add(adapter)
        if None in self.stale or adapter in self.stale:
            whose = "The model's" if None in self.stale else "An adapter's"
            self.recording.incomplete(
                f"{whose} weights changed and the cache was not flushed. "
                "Hits on KV of the old weights were not told from sound ones."
            )


def credit(pool: str, size: int, request: str, blocks: dict[int, int], stop: int) -> list[ev.Event]:
    """Log adopted blocks as if a request had written them, so that later readers are checked against it.

    `blocks` are by their entry in the request's table, and hold its positions below `stop`.
    """
    if not blocks:
        return []
    writes: list[ev.Write] = []
    for entry, block in blocks.items():
        if entry - 1 not in blocks:
            run: list[int] = []
            writes.append(ev.Write(pool, request, entry * size, length=0, blocks=run, inferred=True))
        run.append(block)
        writes[-1].length = min((entry + 1) * size, stop) - writes[-1].start
    numbers = list(blocks.values())
    return [ev.Hold(pool, numbers, request), *writes, ev.Release(pool, numbers, request)]


def digest(tensor: Any) -> str:
    """Of a tensor on the host."""
    import torch

    raw = tensor.detach().contiguous().view(torch.uint8).numpy()
    return f"{sha256(raw).hexdigest()[:16]} {tensor.dtype}"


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
