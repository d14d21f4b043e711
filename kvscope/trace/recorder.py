"""Recording. A recorder stamps events and appends them; all thinking is left to analysis."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterable
from time import perf_counter
from traceback import format_exception_only
from typing import TYPE_CHECKING, Any, Self

import msgspec

from kvscope import live
from kvscope.log import jsonl
from kvscope.log.chunks import TraceError
from kvscope.log.events import OPS, Error, Event, Step
from kvscope.log.files import StrPath
from kvscope.log.store import EventLog
from kvscope.log.streaming import StreamedLog, fatal_error
from kvscope.log.validation import Validator
from kvscope.trace.source import caller
from kvscope.trace.trace import Trace

__kvscope_plumbing__ = True


def _plain(value: Any) -> object:
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    if isinstance(value, Iterable):
        return dict(value) if hasattr(value, "keys") else list(value)
    raise TypeError(f"a {type(value).__name__} cannot be recorded; give a number, a string or a list")


_as_line = msgspec.json.Encoder(enc_hook=_plain).encode


class Recorder:
    """Builds a trace, with one method for each op of the event log:

        with kvscope.Recorder() as rec:
            rec.pool("gpu", blocks=4, block_size=2)
            rec.request("a", tokens=[7, 8])
            rec.alloc("gpu", blocks=[1], holder="a")
            rec.write("gpu", slots=[2, 3], request="a", start=0, stream="compute")
        print(rec.trace.check())

    With `path`, events reach that new file within a second: as text if its name ends in .jsonl.
    `force` lets it replace a file.
    """

    def __init__(self, path: StrPath | None = None, *, force: bool = False) -> None:
        self._log = EventLog() if path is None else StreamedLog(path, force)
        self._origin = perf_counter()
        self._validator = Validator()
        self._validated = 0
        self._lock = threading.RLock()
        self.trace = Trace(self._log)
        self.current_step: int | None = None
        self._left = False  # its `with` block
        if path is not None:
            weakref.finalize(self, _finish, self._log, weakref.ref(self))  # also when the interpreter exits

    def now(self) -> float:
        """Seconds since recording began."""
        return perf_counter() - self._origin

    def emit(self, *events: Event) -> None:
        """Append events, unchecked, with the time, step and calling line. They must not change later."""
        t, step, at = self.now(), self.current_step, caller()
        for event in events:
            event.t = t
            event.step = step
            if event.at is None:
                event.at = at
        self._log.extend(events)

    def flush(self) -> None:
        """Write out the events in memory. A crash loses nothing before this point."""
        with self._lock:
            self._log.flush()

    def continue_in(self, log: EventLog) -> None:
        """Append to another log from now on, and make `trace` that log's."""
        if log is not self._log:
            self._log, self.trace = log, Trace(log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, Exception):
                self.error(_describe(error))
        finally:
            self._left = True
            self.flush()

    def _add(self, kind: type[Event], args: tuple[Any, ...], fields: dict[str, Any]) -> None:
        # Going by way of a log line copies the values, and holds them to the same rules as a file's.
        try:
            line = _as_line(kind(*args, **fields))
        except (ValueError, RecursionError) as error:
            raise TraceError(str(error)) from None
        event = jsonl.parse(line)
        with self._lock:
            for emitted in self._log.between(self._validated, len(self._log)):
                self._validator.learn(emitted)
            self._validator.admit(event)
            if isinstance(event, Step):
                following = 0 if self.current_step is None else self.current_step + 1
                self.current_step = following if event.step is None else event.step
            event.t = self.now() if event.t is None else event.t
            event.step = self.current_step if event.step is None else event.step
            event.at = event.at or caller()
            self._log.append(event)
            self._validated = len(self._log)
        live.announce(self)

    if TYPE_CHECKING:

        def __getattr__(self, op: str) -> Callable[..., None]: ...


def _describe(error: Exception) -> str:
    return "".join(format_exception_only(error)).strip().encode(errors="backslashreplace").decode()[:10_000]


def _finish(log: EventLog, reference: "weakref.ref[Recorder]") -> None:
    """If the recorder is still alive, the program is exiting, and may be dying in the middle of its run."""
    recorder, error = reference(), fatal_error()
    if recorder and error and not recorder._left and len(log) and log[-1].op not in ("end", "error"):
        log.append(Error(_describe(error), rank=log[-1].rank, step=recorder.current_step))
    log.flush()


def _verb(op: str, kind: type[Event]) -> Callable[..., None]:
    signature = inspect.signature(kind)

    def verb(self: Recorder, /, *args: Any, **fields: Any) -> None:
        try:
            self._add(kind, args, fields)
        except (TypeError, TraceError) as error:
            cause = str(error).removeprefix(f"{op}: ")
            if isinstance(error, TypeError):
                cause += f" (its fields are {', '.join(signature.parameters)})"
            raise type(error)(f"Recorder.{op}: {cause}") from None

    bare = [field.replace(annotation=field.empty) for field in signature.parameters.values()]
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    verb.__signature__ = inspect.Signature([this, *bare])  # type: ignore[attr-defined]
    verb.__name__, verb.__qualname__ = op, f"Recorder.{op}"
    verb.__doc__ = f"Record one `{op}` line. {kind.__doc__ or ''}".strip()
    return verb


for _op, _kind in OPS.items():
    setattr(Recorder, _op, _verb(_op, _kind))
