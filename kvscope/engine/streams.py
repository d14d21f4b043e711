"""Streams and events, recorded as they are used. A backend runs them: `cuda.py` or `queues.py`."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch

from kvscope.kernels.launch import Thunk
from kvscope.log import events
from kvscope.trace import Recorder

__kvscope_plumbing__ = True

COMPUTE, OFFLOAD, ONBOARD = STREAMS = ("compute", "offload", "onboard")

Timer = Callable[[], tuple[float, float] | None]
"""When a launch started and ended, or None if it has not. Asking orders nothing."""


class Backend(Protocol):
    clock: str

    def on(self, stream: str) -> AbstractContextManager[Any]:
        """The scope in which to allocate tensors for work on `stream`."""

    def run(self, stream: str, thunks: Sequence[Thunk]) -> Timer: ...

    def capture(self, stream: str, thunks: Sequence[Thunk]) -> Sequence[Thunk]:
        """Turn thunks that have been launched once into a graph, and return what replays it."""

    def record(self, stream: str) -> Any: ...

    def wait(self, stream: str, handle: Any) -> None: ...

    def idle(self) -> None:
        """The host is busy elsewhere for a moment."""

    def query(self, handle: Any) -> bool: ...

    def synchronize(self, handle: Any) -> None: ...


class Event(NamedTuple):
    stream: str
    number: int  # counts a stream's events from 1
    handle: Any

    @property
    def name(self) -> str:
        return f"{self.stream}#{self.number}"


class Streams:
    def __init__(self, backend: Backend, device: torch.device, recorder: Recorder) -> None:
        self.backend = backend
        self.device = device
        self.recorder = recorder
        self.script: set[tuple[int | None, str | None]] | None = None
        """To repeat a run: the step and event of each poll that succeeded. No other poll will."""
        self._unseen: dict[str, deque[Event]] = {stream: deque() for stream in STREAMS}
        self._recorded = dict.fromkeys(STREAMS, 0)
        self._timers: dict[str, deque[tuple[int, Timer]]] = {stream: deque() for stream in STREAMS}
        self._launches = count()

    def new_launch(self) -> int:
        """A name for a launch, so that its accesses can be recorded before it is made."""
        return next(self._launches)

    def launch(self, stream: str, thunks: Sequence[Thunk], launch: int | None = None) -> None:
        timer = self.backend.run(stream, thunks)
        if launch is not None:
            self._timers[stream].append((launch, timer))

    def record(self, stream: str) -> Event:
        self._recorded[stream] += 1
        event = Event(stream, self._recorded[stream], self.backend.record(stream))
        self._unseen[stream].append(event)
        self.recorder.emit(events.Record(event.name, stream))
        return event

    def wait(self, stream: str, event: Event) -> None:
        self.recorder.emit(events.Wait(event.name, stream))
        self.backend.wait(stream, event.handle)

    def pending(self, event: Event) -> bool:
        """Whether the host has yet to see `event` done."""
        unseen = self._unseen[event.stream]
        return bool(unseen) and unseen[0].number <= event.number

    def poll(self) -> None:
        """Note which events have finished, without blocking."""
        self.backend.idle()
        for unseen in self._unseen.values():
            done = next(filter(self._is_done, reversed(unseen)), None)
            if done:
                self.backend.synchronize(done.handle)  # at once, unless a script runs ahead of the device
                self.recorder.emit(events.Sync(done.name, poll=True))
                while self.pending(done):
                    unseen.popleft()

    def sync(self, stream: str) -> None:
        """Block until all that was issued on `stream` has run."""
        self.backend.synchronize(self.backend.record(stream))
        self.recorder.emit(events.Sync(stream=stream))
        self._unseen[stream].clear()
        for timers in self._timers.values():
            while timers and (interval := timers[0][1]()):
                self.recorder.emit(events.Timing(timers.popleft()[0], *interval))

    def upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Numbers as a device tensor, without blocking. Call it within `backend.on`."""
        staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=self.device.type == "cuda")
        return staged.to(self.device, non_blocking=True)

    def staging(self, size: int) -> torch.Tensor:
        """A host buffer of integers that a stream can copy to or from without blocking."""
        return torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=self.device.type == "cuda")

    def _is_done(self, event: Event) -> bool:
        if self.script is None:
            return self.backend.query(event.handle)
        return (self.recorder.current_step, event.name) in self.script
