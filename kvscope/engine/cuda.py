"""Streams on a GPU: CUDA's own streams, events and graphs."""

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from kvscope.engine.streams import COMPUTE, STREAMS, Timer
from kvscope.kernels.launch import Thunk

DELAY_CYCLES = 400_000_000  # about 0.2 s: far longer than the host takes to issue a step
_TORCH_STREAMS = 32  # torch hands out this many in turn, so two engines can be given the same one

# A graph addresses its stream's cuBLAS workspace, which torch frees along with any graph of that stream.
# So only one live engine may capture on a stream.
_capturers: weakref.WeakValueDictionary[torch.cuda.Stream, "CudaStreams"] = weakref.WeakValueDictionary()


class CudaStreams:
    clock = "cuda"

    def __init__(self, device: torch.device, delay: str | None, now: Callable[[], float], pools: Any) -> None:
        for _ in range(_TORCH_STREAMS):
            self._streams = {name: torch.cuda.Stream(device) for name in STREAMS}
            if _capturers.setdefault(self._streams[COMPUTE], self) is self:
                break
        self._delay = delay
        self._graph_memory = torch.cuda.graph_pool_handle()
        # Weights and pools were filled on the caller's stream, which ours do not wait for.
        torch.cuda.synchronize(device)
        origin = self._stamp(COMPUTE)
        origin.synchronize()
        self._origin = origin, now()
        weakref.finalize(self, _drain, list(self._streams.values()), pools)

    def on(self, stream: str) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._streams[stream])

    def run(self, stream: str, thunks: Sequence[Thunk]) -> Timer:
        with self.on(stream):
            if stream == self._delay:
                torch.cuda._sleep(DELAY_CYCLES)
            start = self._stamp(stream)
            for thunk in thunks:
                thunk()
            end = self._stamp(stream)
        origin, origin_time = self._origin

        def interval() -> tuple[float, float] | None:
            if not end.query():
                return None
            began = origin_time + origin.elapsed_time(start) / 1e3
            # CUDA gives float32 milliseconds: from an origin an hour old, they would come in steps of 0.25.
            if began > self._origin[1] + 1:
                self._origin = start, began
            return began, began + start.elapsed_time(end) / 1e3

        return interval

    def capture(self, stream: str, thunks: Sequence[Thunk]) -> Sequence[Thunk]:
        if _capturers.setdefault(self._streams[stream], self) is not self:
            return thunks
        # Not `torch.cuda.graph`: it synchronises the device, which would hide races.
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # collecting an old engine calls CUDA, which would void the capture
        try:
            with self.on(stream):
                graph.capture_begin(pool=self._graph_memory, capture_error_mode="thread_local")
                try:
                    for thunk in thunks:
                        thunk()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return [graph.replay]

    def record(self, stream: str) -> torch.cuda.Event:
        return self._streams[stream].record_event()

    def wait(self, stream: str, handle: torch.cuda.Event) -> None:
        self._streams[stream].wait_event(handle)

    def idle(self) -> None:
        pass  # a GPU needs no help to make progress

    def query(self, handle: torch.cuda.Event) -> bool:
        return handle.query()

    def synchronize(self, handle: torch.cuda.Event) -> None:
        handle.synchronize()

    def _stamp(self, stream: str) -> torch.cuda.Event:
        return self._streams[stream].record_event(torch.cuda.Event(enable_timing=True))


def _drain(streams: list[torch.cuda.Stream], pools: Any) -> None:
    """Holding `pools` until now keeps their memory from being reused under a copy in flight."""
    for stream in streams:
        stream.synchronize()
