"""CUDA's streams, events and graphs, seen through torch's GPU trace. Nothing here blocks the host."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.cuda import _gpu_trace

from kvscope.adapters.watch.operations import Call, Snapshot, Work, copied, snapshot_now, thinned

if TYPE_CHECKING:
    from kvscope.adapters.watch.tap import Tap

__kvscope_plumbing__ = True

_CHUNK_BYTES = 1 << 22


def on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class CudaDevice:
    def __init__(self, tap: "Tap") -> None:
        self.tap = tap
        self.capturing: list[Work] | None = None
        self._graphs: WeakKeyDictionary[Any, list[Work]] = WeakKeyDictionary()
        self._recorded: set[int] = set()
        self._latest: dict[Hashable, Any] = {}  # each stream's last snapshot
        self._query = torch.cuda.Event.query
        # Pinning memory can stall the device. Doing it twice now leaves torch a spare chunk to hand out.
        self._room, _ = pinned(_CHUNK_BYTES), pinned(_CHUNK_BYTES)

    def install(self, stack: ExitStack) -> None:
        torch._C._activate_gpu_trace()
        for registry, callback in (
            (_gpu_trace.EventRecordCallbacks, partial(self._between, "record")),
            (_gpu_trace.EventWaitCallbacks, partial(self._between, "wait")),
            (_gpu_trace.EventSynchronizationCallbacks, partial(self._seen, "sync")),
            (_gpu_trace.StreamSynchronizationCallbacks, partial(self.tap.order, "sync")),
            (_gpu_trace.DeviceSynchronizationCallbacks, partial(self.tap.order, "sync")),
        ):
            registry.add_callback(callback)
            stack.callback(registry.callback_list.remove, callback)
        for owner, method, after in (
            (torch.cuda.Event, "query", self._event_polled),
            (torch.cuda.Stream, "query", self._stream_polled),
            (torch.cuda.CUDAGraph, "replay", self._replay),
        ):
            stack.enter_context(patch.object(owner, method, _followed(getattr(owner, method), after)))
        begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            begin(graph, *args, **kwargs)
            # From here on, asking after any event would void the capture.
            if self.tap.here:
                self.capturing = self._graphs[graph] = []

        def capture_end(graph: Any) -> None:
            try:
                end(graph)
            finally:
                if self.tap.here:
                    self.capturing = None

        for wrapper in capture_begin, capture_end:
            stack.enter_context(patch.object(torch.cuda.CUDAGraph, wrapper.__name__, wrapper))

    def stream_of(self, call: Call) -> Hashable | None:
        device = next((tensor.device for tensor in call.tensors if on_gpu(tensor)), None)
        if device is None:
            device = call.bound.get("device")
            if not isinstance(device, torch.device) or device.type != "cuda":
                # A kernel runs on the current stream, even if it is given only pinned memory.
                return torch.cuda.current_stream().cuda_stream if call.schema is None else None
        return torch.cuda.current_stream(device).cuda_stream

    def snapshot(self, tensor: torch.Tensor) -> Snapshot:
        """Queue a copy to pinned memory, behind the work that computes the tensor."""
        if not on_gpu(tensor):
            return snapshot_now(tensor)
        thin = thinned(tensor)
        taken = -(-thin.nbytes // 16) * 16
        if taken > len(self._room):
            self._room = pinned(max(taken, _CHUNK_BYTES))
        with torch.inference_mode():  # the chunk may have been made in that mode
            copy = self._room[: thin.nbytes].view(thin.dtype).view(thin.shape)
            self._room = self._room[taken:]
            copy.copy_(thin, non_blocking=True)
        stream = torch.cuda.current_stream(tensor.device)
        done = self._latest[stream.cuda_stream] = stream.record_event()
        return Snapshot(np.broadcast_to(copy.numpy(), tensor.shape), partial(self._query, done))

    def capture(self, work: Work) -> None:
        """The graph itself keeps a copy of the indices, as it may change them later in the same replay."""
        assert self.capturing is not None
        for touch in work.all:
            touch.indices = [i if i is None else copied(i) for i in touch.indices]
        self.capturing.append(work)

    def run(self, call: Call, stream: Hashable | None) -> Any:
        return call.run()

    def passed(self, call: Call, result: Any) -> None:
        # CUDA reports its own syncs, but not the one inside a copy to memory that is not pinned.
        if call.scatters_on_host and (stream := self.stream_of(call)) is not None:
            self.tap.order("sync", stream, None)

    def finish(self) -> None:
        for event in self._latest.values():
            event.synchronize()

    def _between(self, op: str, event: int, stream: int) -> None:
        if self.tap.muted:
            return
        if self.capturing is not None and self.tap.here:
            if op == "wait":
                self.tap.incomplete("A CUDA graph forks streams, and races between them could not show.")
        elif op == "record" or event in self._recorded:  # an older record follows nothing that was seen
            self._recorded.add(event)
            self.tap.order(op, stream, event)

    def _seen(self, op: str, event: int) -> None:
        if event in self._recorded:
            self.tap.order(op, None, event)

    def _event_polled(self, event: Any, done: bool) -> None:
        if done:
            self._seen("poll", event.cuda_event)

    def _stream_polled(self, stream: Any, done: bool) -> None:
        if done:
            self.tap.order("poll", stream.cuda_stream)

    def _replay(self, graph: Any, _: object) -> None:
        if not self.tap.here:
            return
        self.tap.carried.cargo.clear()
        if graph not in self._graphs:
            self.tap.incomplete(f"The CUDA graph replayed at {self.tap.at()} was captured outside the block.")
            return
        for work in self._graphs[graph]:
            moves = [(replace(source), replace(target)) for source, target in work.moves]
            again = replace(work, touches=[replace(touch) for touch in work.touches], moves=moves)
            with self.tap.aside():
                self.tap.take_snapshots(again)
                self.tap.log(again, torch.cuda.current_stream().cuda_stream)
        self.tap.settle()


def _followed(method: Callable[..., Any], after: Callable[[Any, Any], object]) -> Callable[..., Any]:
    def followed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        after(self, result)
        return result

    return followed
