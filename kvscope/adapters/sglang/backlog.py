"""SGLang keeps slot numbers on the device. Events wait here, in order, until those have reached the host."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from kvscope.adapters.recording import Recording
from kvscope.log.events import Event
from kvscope.trace.source import caller

__kvscope_plumbing__ = True


def fetch(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The tensor's present values, and the event after which they may be read, if there is one."""
    if tensor.is_cpu:
        return tensor.tolist(), None
    copy = tensor.to("cpu", non_blocking=True)  # into pinned memory, so the host does not wait
    return copy, torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()


class Backlog:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.at: str | None = None
        """The engine's line behind the job that is running."""
        self._jobs: deque[tuple[Callable[..., object], list[tuple[Any, Any]], str | None]] = deque()
        self._step_due = False
        self._lock = threading.RLock()  # storage threads free host pages

    def add(self, job: Callable[..., object], *args: Any) -> None:
        """Run `job` after those before it, with each tensor in `args` as a list."""
        fetched = [fetch(arg) if isinstance(arg, torch.Tensor) else (arg, None) for arg in args]
        at = caller()
        with self._lock:
            if self._step_due:
                self._step_due = False
                self._jobs.append((lambda: self.recording.step(at), [], at))
            self._jobs.append((job, fetched, at))
            self.drain()

    def step(self) -> None:
        """The next job opens a step. An idle scheduler spins, and so must not open any."""
        self._step_due = True

    def drain(self, wait: bool = False) -> None:
        with self._lock:
            while self._jobs:
                job, args, self.at = self._jobs[0]
                for _, copied in args:
                    if copied is not None and not copied.query():
                        if not wait:
                            return
                        copied.synchronize()
                self._jobs.popleft()
                job(*[value if copied is None else value.tolist() for value, copied in args])

    def emit(self, *events: Event) -> None:
        """For jobs only."""
        for event in events:
            event.at = event.at or self.at
        self.recording.emit(*events)
