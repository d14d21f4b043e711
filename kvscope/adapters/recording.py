"""Recording inside someone else's program: private by default, streamed to disk, and never in its way."""

import logging
import os
import threading
import weakref
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from multiprocessing.util import Finalize
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from traceback import extract_tb
from typing import Any, Self

from kvscope import live
from kvscope.adapters.hooks import wrap
from kvscope.adapters.trimming import Trimmer
from kvscope.log import events as ev
from kvscope.log import jsonl
from kvscope.log.files import StrPath, check_target
from kvscope.log.streaming import StreamedLog, fatal_error
from kvscope.trace import Recorder, Trace
from kvscope.trace.private import Key, Labeller

__kvscope_plumbing__ = True

PLAIN_NAMES = 100_000
"""Past this many requests, every name gets a number: that keeps them apart with no memory of them."""

_INTERRUPTS = KeyboardInterrupt, SystemExit, GeneratorExit, CancelledError
"""These are the program's. All else is our fault, even a Rust panic, which is no Exception."""

logger = logging.getLogger("kvscope")
_open: "weakref.WeakSet[Recording]" = weakref.WeakSet()


def check_options(path: StrPath | None, last_steps: int | None, force: bool = False) -> None:
    if last_steps is not None and not (isinstance(last_steps, int) and last_steps > 0):
        raise ValueError(f"the number of last steps must be a whole number above 0, not {last_steps!r}")
    if path is None:
        return
    if last_steps is not None and jsonl.is_named(path):
        raise ValueError("only a trace file can keep just the last steps: use a name not ending in .jsonl")
    check_target(path, force)


class Recording:
    """A trace in the making. `close()`, or leaving a `with` block, removes its hooks and flushes it.

    Tokens, hashes and identities become keyed labels, unless `prompts` is true.
    """

    def __init__(
        self,
        path: StrPath | None = None,
        *,
        prompts: bool = False,
        last_steps: int | None = None,
        key: Key = None,
        force: bool = False,
    ) -> None:
        check_options(path, last_steps, force)
        self._rank = 0
        self.stopped: str | None = None
        """Why it no longer records, once it does not."""
        self._labeller = None if prompts else Labeller(key, remember=256)
        self._trimmer = None
        if last_steps is not None:
            if path is None:
                path = Path(mkdtemp(prefix="kvscope-"), "last-steps.kvtrace")
                # It runs after `close`, and never in a forked child.
                Finalize(self, rmtree, (path.parent, True), exitpriority=0)
            self._trimmer = Trimmer(Path(path).absolute(), last_steps)
        self._recorder = Recorder()
        if path is not None:
            log = StreamedLog(path, force)
            log.on_failure = self.fail
            self._recorder.continue_in(log)
        self._lock = threading.RLock()
        self._actions: list[Callable[[], object]] = []
        self._said: set[str] = set()
        self._names: set[str] = set()
        self._numbers = count(2)
        self._closed = False
        self.raised = False
        """Whether the engine has raised. Its requests then never let go, so leaks must not be checked."""
        self._at_exit = None
        _open.add(self)
        if path is not None:
            # Unlike atexit, this also runs when a multiprocessing child ends, and engines live in those.
            self._at_exit = Finalize(None, self._close_at_exit, exitpriority=100)

    @property
    def trace(self) -> Trace:
        """With `last_steps`, this is a new trace after each cut."""
        return self._recorder.trace

    @property
    def rank(self) -> int:
        return self._rank

    @rank.setter
    def rank(self, rank: int) -> None:
        if rank != self._rank and len(self.trace):
            raise ValueError("the rank cannot change once there are events; kvscope.merge numbers traces")
        self._rank = rank

    def __repr__(self) -> str:
        return f"<kvscope.Recording: {len(self.trace):,} events; {self.stopped or 'recording'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # The engine may have raised outside every hook, as a worker does.
        if isinstance(error, Exception) and not self.raised:
            self.engine_raised(error)
        self.close()

    def begin(self, source: str, settings: dict[str, Any], tested: Sequence[str] = ()) -> None:
        """The `config` line. `settings` must hold nothing of any prompt."""
        self.emit(ev.Config(source, settings, public=True))
        version = str(settings.get("version"))
        if tested and version.partition("+")[0] not in tested:
            sentence = (
                f"This is {source} {version}, and kvscope was tested with {', '.join(tested)}. "
                "If its cache works otherwise, findings may be wrong or missing."
            )
            logger.warning("kvscope: %s", sentence)
            self.unobserved(sentence)

    def emit(self, *events: ev.Event) -> None:
        """Append events, unchecked. Give real tokens; they and their lists must not change later."""
        with self._lock:
            if self.stopped:
                return
            if self._labeller:
                self._labeller.hide(events)
            if self.rank:
                for event in events:
                    event.rank = event.rank or self.rank
            self._recorder.emit(*events)

    def step(self, at: str | None = None) -> None:
        """An engine step begins."""
        recorder = self._recorder
        with self._lock:
            if self.stopped:
                return
            step = 0 if recorder.current_step is None else recorder.current_step + 1
            if self._trimmer:
                recorder.continue_in(self._trimmer.tend(recorder.trace.log, step))
            recorder.current_step = step
            self.emit(ev.Step(at=at))
        live.announce(self)

    def unobserved(self, sentence: str) -> None:
        """Add a sentence to the report's list of what was not observed. It leaves the verdict as it is.

        Exports keep the sentence, except for paths and what stands in double quotes.
        """
        self._say(ev.UNOBSERVED, sentence)

    def incomplete(self, sentence: str) -> None:
        """The same for a gap, such as a cache that is not followed. The run cannot be called clean."""
        self._say(ev.INCOMPLETE, sentence)

    def _say(self, what: str, sentence: str) -> None:
        if sentence not in self._said:
            self._said.add(sentence)
            self.emit(ev.Note(what, sentence, public=True))

    def flush(self) -> None:
        """Write out the events in memory now, for an engine that may be killed at any moment."""
        with self._lock, self.guard():
            self._recorder.flush()

    def name(self, engine_id: str) -> str:
        """A name for a new request. Engines use an id again, and a log must not."""
        taken = engine_id in self._names or engine_id == ev.CACHE
        if taken or len(self._names) >= PLAIN_NAMES or "#" in engine_id:
            return f"{engine_id}#{next(self._numbers)}"
        self._names.add(engine_id)
        return engine_id

    def hook(
        self,
        owner: Any,
        method: str,
        *,
        before: Callable[..., Any] | None = None,
        after: Callable[..., object] | None = None,
    ) -> None:
        """Call `before(*args)` and `after(what before returned, result, *args)` around a method."""
        self.on_close(wrap(owner, method, before, after, self))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An exception inside stops the recording, and goes no further."""
        try:
            yield
        except BaseException as error:
            self.fail(error)

    def on_close(self, action: Callable[[], object]) -> None:
        """The last to be added runs first."""
        self._actions.append(action)

    def close(self) -> None:
        while self._actions:
            with self.guard():
                self._actions.pop()()
        with self._lock, self.guard():
            if self._closed:
                return
            self._closed = True
            if self._at_exit:
                self._at_exit.cancel()
            recorder = self._recorder
            recorder.flush()
            if self._trimmer and recorder.current_step is not None:
                recorder.continue_in(self._trimmer.finish(recorder.trace.log, recorder.current_step))
        self.stopped = self.stopped or "closed"
        live.announce(self)

    detach = close

    def engine_raised(self, error: BaseException) -> None:
        """A hooked method raised. The trace gets only the type, since the text may quote a prompt."""
        if not isinstance(error, Exception):
            self._stop("the engine was interrupted in the middle of a change to its cache")
        else:
            self.raised = True
            with self.guard():
                self.emit(ev.Error(type(error).__name__))

    def fail(self, error: BaseException) -> None:
        """Our own code raised: stop recording. Only an interrupt goes on to the program."""
        if isinstance(error, _INTERRUPTS):
            self._stop("it was interrupted")
            raise error
        if not self.stopped:
            # The exception's text may quote a prompt, so the trace gets only its type and place.
            frame = extract_tb(error.__traceback__)[-1]
            self._stop(f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}")
            logger.warning("kvscope: recording stopped, and the program goes on: %r", error, exc_info=error)

    def _stop(self, cause: str) -> None:
        with self._lock:
            sentence = f"Recording stopped early ({cause}). Nothing after that was seen."
            log = self.trace.log
            for _ in range(2):
                try:
                    self.emit(ev.Note(ev.INCOMPLETE, sentence, public=True))
                    self._recorder.flush()
                    break
                except Exception as error:
                    log.drop_tail()
                    if isinstance(error, OSError):  # a full disk; else it was an event that cannot be stored
                        log.break_off(f"recording stopped early ({cause})")
                        break
            self.stopped = self.stopped or f"stopped: {cause}"

    def _close_at_exit(self) -> None:
        self.__exit__(None, fatal_error(), None)

    def _disown(self) -> None:
        self.stopped, self._lock, self._trimmer = "it belongs to the parent process", threading.RLock(), None
        self._closed = True


def _after_fork() -> None:
    """A child has a copy of the engine and its hooks, but the recording is the parent's."""
    for recording in _open:
        recording._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
