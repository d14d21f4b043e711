"""The CUDA backend's control flow, with CPU queues standing in for the few CUDA calls that it makes."""

import gc
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine.audit import Audit
from windows.hybrid import run_hybrid
from workloads import run_workload

from kvscope.engine import cuda
from kvscope.engine.queues import CpuQueues
from kvscope.engine.streams import STREAMS, Streams


class FakeGpu:
    """Kernels go to the current stream, or into the graph being captured. They run only when waited for."""

    def __init__(self):
        self.now = perf_counter
        self.queues = CpuQueues(0, None, perf_counter)
        self.streams = cycle([FakeStream(self, name) for name in STREAMS])
        self.current = self.capturing = None
        self.replays = self.device_syncs = self.sleeps = 0

    def kernel(self, thunk):
        if self.capturing is None:
            self.queues.run(self.current.name, [thunk])
        else:
            self.capturing.append(thunk)

    # The rest is what the backend finds in place of `torch.cuda`.

    def Stream(self, device):
        return next(self.streams)

    def Event(self, enable_timing=False):
        return FakeEvent(self)

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def synchronize(self, device):
        self.device_syncs += 1

    def graph_pool_handle(self):
        return (0, 1)

    def _sleep(self, cycles):
        self.sleeps += 1

    def CUDAGraph(self):
        kernels = []

        def capture_begin(pool, capture_error_mode):
            assert not gc.isenabled()
            self.capturing = kernels

        def capture_end():
            self.capturing = None

        def replay():
            self.replays += 1
            self.queues.run(self.current.name, kernels)

        return SimpleNamespace(capture_begin=capture_begin, capture_end=capture_end, replay=replay)


class FakeStream:
    def __init__(self, gpu, name):
        self.gpu, self.name = gpu, name

    def record_event(self, event=None):
        assert self.gpu.capturing is None
        event = event or FakeEvent(self.gpu)
        self.gpu.queues.run(self.name, [lambda: setattr(event, "time", self.gpu.now())])
        event.place = self.gpu.queues.record(self.name)
        return event

    def wait_event(self, event):
        self.gpu.queues.wait(self.name, event.place)

    def synchronize(self):
        self.record_event().synchronize()


class FakeEvent:
    def __init__(self, gpu):
        self.gpu = gpu

    def query(self):
        return self.gpu.queues.query(self.place)

    def synchronize(self):
        self.gpu.queues.synchronize(self.place)

    def elapsed_time(self, end):
        return float(np.float32((end.time - self.time) * 1e3))


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeGpu()
    monkeypatch.setattr(cuda, "torch", SimpleNamespace(cuda=fake))
    return fake


def backend(gpu):
    return cuda.CudaStreams(torch.device("cpu"), None, gpu.now, None)


@pytest.mark.parametrize("run", [run_workload, run_hybrid])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_engine_runs_on_the_backend(gpu, seed, run):
    def as_kernels(thunks):
        return [t if getattr(t, "__name__", "") == "replay" else partial(gpu.kernel, t) for t in thunks]

    class Backend(cuda.CudaStreams):
        def run(self, stream, thunks):
            return super().run(stream, as_kernels(thunks))

        def capture(self, stream, thunks):
            return super().capture(stream, as_kernels(thunks))

    class OnFakeGpu(Streams):
        def __init__(self, _, device, recorder):
            super().__init__(Backend(device, "onboard", recorder.now, None), device, recorder)

        def upload(self, *args):
            assert gpu.current, "memory from outside a stream's scope may be reused under its kernels"
            return super().upload(*args)

    audit = Audit()
    engine, requests = run(seed, on_step=audit, parts=[OnFakeGpu], graphs=True)
    audit.finish(engine, requests)
    assert gpu.replays > 0
    assert gpu.device_syncs == 1
    assert gpu.sleeps == sum(copy.stream == "onboard" for _, copy in engine.trace.events("copy"))
    timings = [timing for _, timing in engine.trace.events("timing")]
    assert len(timings) == engine.steps + len(list(engine.trace.events("copy")))


def test_a_failed_capture_is_ended(gpu):
    with pytest.raises(ZeroDivisionError):
        backend(gpu).capture("compute", [lambda: 1 / 0])
    assert (gpu.capturing, gpu.current, gc.isenabled()) == (None, None, True)


def test_only_one_live_engine_captures_on_a_stream(gpu):
    first, second = backend(gpu), backend(gpu)
    thunks = [list, list]
    assert len(first.capture("compute", thunks)) == 1
    assert second.capture("compute", thunks) == thunks
    del first
    assert len(second.capture("compute", thunks)) == 1


def test_dropping_the_backend_waits_for_its_copies(gpu):
    streams, done = backend(gpu), []
    timer = streams.run("offload", [partial(gpu.kernel, lambda: done.append(True))])
    assert (timer(), done) == (None, [])
    del streams, timer
    assert done == [True]


def test_times_stay_precise_after_a_day(gpu):
    clock = [0.0]
    gpu.now = lambda: clock[0]
    streams, starts = backend(gpu), []
    for clock[0] in (86400.0, 86400.00002):
        timer = streams.run("compute", [])
        streams.synchronize(streams.record("compute"))
        starts.append(timer()[0])
    assert starts[1] - starts[0] == pytest.approx(2e-5, rel=0.01)
