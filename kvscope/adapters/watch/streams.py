"""`torch.cuda`'s streams and events, for a CPU. Outside a watch they do nothing, as no work is queued."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from kvscope.adapters.watch.cpu import CpuDevice

__kvscope_plumbing__ = True


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.priority = priority
        self._outer: list[Stream] = []

    def wait_event(self, event: "Event") -> None:
        if local.device:
            local.device.wait(self, event)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return not local.device or local.device.poll(self, None)

    def synchronize(self) -> None:
        if local.device:
            local.device.sync(self, None)

    def __enter__(self) -> Self:
        self._outer.append(local.stream)
        local.stream = self
        return self

    def __exit__(self, *_: object) -> None:
        local.stream = self._outer.pop()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.handle = object()  # stands for it in a trace, and is never another event's

    def record(self, stream: Stream | None = None) -> None:
        if local.device:
            local.device.record(stream or local.stream, self)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or local.stream).wait_event(self)

    def query(self) -> bool:
        return not local.device or local.device.poll(None, self)

    def synchronize(self) -> None:
        if local.device:
            local.device.sync(None, self)


DEFAULT = Stream()


class _Local(threading.local):
    device: "CpuDevice | None" = None
    stream = DEFAULT


local = _Local()


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    with stream or local.stream:
        yield


def current_stream(device: Any = None) -> Stream:
    return local.stream


def default_stream(device: Any = None) -> Stream:
    return DEFAULT


def synchronize(device: Any = None) -> None:
    if local.device:
        local.device.sync(None, None)
