"""The CUDA path. Without a GPU, stand-ins fire the callbacks of torch's real GPU trace as CUDA would."""

from contextlib import contextmanager
from itertools import count

import pytest
import torch
from torch.cuda import _gpu_trace as trace
from torch.utils._python_dispatch import TorchDispatchMode

import kvscope
from kvscope.adapters.watch import cuda

AXES = "block token dim"
REGISTRIES = [registry for registry in vars(trace).values() if hasattr(registry, "callback_list")]


class Gpu(TorchDispatchMode):
    """Work is done at once, but an event says so only after the host has blocked."""

    def __init__(gpu):
        super().__init__()
        gpu.blocked, gpu.captured, gpu.syncing, handles = 0, None, (), count()

        class Stream:
            def __init__(self):
                self.cuda_stream = next(handles)

            def record_event(self):
                event = Event()
                trace.EventRecordCallbacks.fire_callbacks(event.cuda_event, self.cuda_stream)
                return event

            def wait_event(self, event):
                trace.EventWaitCallbacks.fire_callbacks(event.cuda_event, self.cuda_stream)

            def synchronize(self):
                trace.StreamSynchronizationCallbacks.fire_callbacks(self.cuda_stream)
                gpu.blocked += 1

            def query(self):
                return gpu.blocked > 0

        class Event:
            def __init__(self):
                self.cuda_event, self.since = next(handles), gpu.blocked

            def synchronize(self):
                trace.EventSynchronizationCallbacks.fire_callbacks(self.cuda_event)
                gpu.blocked += 1

            def query(self):
                assert gpu.captured is None
                return gpu.blocked > self.since

        class CUDAGraph:
            def capture_begin(self):
                gpu.captured = self.calls = []

            def capture_end(self):
                gpu.captured = None

            def replay(self):
                with torch.utils._python_dispatch._disable_current_modes():
                    for func, args, kwargs, result in self.calls:
                        fresh = func(*args, **kwargs)
                        if not func._schema.returns[0].alias_info:
                            result.copy_(fresh)

        gpu.Stream, gpu.Event, gpu.CUDAGraph, gpu.current = Stream, Event, CUDAGraph, Stream()

    def current_stream(self, device=None):
        return self.current

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    def synchronize(self):
        trace.DeviceSynchronizationCallbacks.fire_callbacks()
        self.blocked += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in self.syncing:
            self.current.synchronize()
        skipped = self.captured is not None and func._schema.is_mutable
        result = args[0] if skipped else func(*args, **kwargs or {})
        if self.captured is not None:
            self.captured.append((func, args, kwargs or {}, result))
        return result


@pytest.fixture
def gpu(monkeypatch):
    import torch._dynamo  # it looks at torch.cuda's classes when it is imported

    gpu = Gpu()
    for name in "Stream", "Event", "CUDAGraph", "current_stream", "stream", "synchronize":
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    monkeypatch.setattr(torch._C, "_activate_gpu_trace", lambda: None)
    monkeypatch.setattr(cuda, "on_gpu", lambda tensor: tensor.dtype != torch.float16)
    monkeypatch.setattr(cuda, "pinned", lambda size: torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(cuda, "_CHUNK_BYTES", 32)
    before = [list(registry.callback_list) for registry in REGISTRIES], gpu.Event.query, gpu.CUDAGraph.replay
    with gpu:
        yield gpu
    assert before == (
        [registry.callback_list for registry in REGISTRIES],
        gpu.Event.query,
        gpu.CUDAGraph.replay,
    )


def kinds(w):
    assert w.stopped == "closed"
    return [finding.kind for finding in w.trace.findings]


def test_indices_are_fetched_without_blocking_and_events_keep_their_order(gpu):
    pool, index = torch.zeros(8, 2, 3), torch.tensor([1, 2, 3, 4, 5])
    with kvscope.watch(pool, AXES) as w:
        with w.stream(side := w.Stream(name="side")):
            pool[index] = 1
            index.fill_(7)
        w.current_stream().wait_event(side.record_event())
        pool[index[:1]].sum()
        w.alloc("kv", index[:1], "a")
        assert gpu.blocked == 0
        assert not list(w.trace.events("write", "record", "wait", "read"))
        w.synchronize()
        assert list(w.trace.events("alloc"))
    events = [event for _, event in w.trace.events("write", "record", "wait", "read", "alloc", "sync")]
    assert [event.op for event in events] == ["write", "record", "wait", "read", "alloc", "sync", "sync"]
    assert (events[0].slots, events[0].stream, events[3].slots) == ([*range(2, 12)], "side", [14, 15])
    assert all(event.at.startswith("test_cuda.py:") for event in events)


@pytest.mark.parametrize(
    ("order", "found"),
    [
        (lambda gpu, side, event: None, ["race"]),
        (lambda gpu, side, event: gpu.current.wait_event(event), []),
        (lambda gpu, side, event: gpu.Stream().wait_event(event), ["race"]),
        (lambda gpu, side, event: event.synchronize(), []),
        (lambda gpu, side, event: side.synchronize(), []),
        (lambda gpu, side, event: gpu.current.synchronize(), ["race"]),
        (lambda gpu, side, event: gpu.synchronize(), []),
        (lambda gpu, side, event: event.query() or side.query(), ["race"]),
        (lambda gpu, side, event: gpu.current.synchronize() or event.query(), []),
        (lambda gpu, side, event: gpu.current.synchronize() or side.query(), []),
    ],
)
def test_waits_syncs_and_polls(gpu, order, found):
    pool = torch.zeros(8, 2, 3)
    with kvscope.watch(pool, AXES) as w:
        with w.stream(side := w.Stream()):
            pool[torch.tensor([3])] = 1
        order(gpu, side, side.record_event())
        pool[3].sum()
    assert kinds(w) == found


@pytest.mark.parametrize(("op", "found"), [("copy_", []), ("index_put_", ["race"])])
def test_a_sync_inside_a_copy_follows_it_and_one_that_fetches_indices_does_not(gpu, op, found):
    pool, host = torch.zeros(8, 2, 3), torch.zeros(8, 2, 3, dtype=torch.float16)
    with kvscope.watch({"gpu": pool, "pinned": host}, AXES) as w:
        with w.stream(w.Stream()):
            gpu.syncing = [getattr(torch.ops.aten, op)]
            pool[1 if op == "copy_" else [1]] = host[2] if op == "copy_" else 1
            gpu.syncing = ()
        pool[1].sum()
        host[2].zero_()
    assert kinds(w) == found
    assert [event.stream for _, event in w.trace.events("write")][-1] is None


def replay_twice(w, pool, capture):
    index, graph = torch.tensor([1], device=pool.device), torch.cuda.CUDAGraph()
    pool[index + 6].sum()  # its index is still on its way when the capture begins
    with capture(graph):
        pool.index_fill_(0, index, 1)
        index.add_(1)
    assert not list(w.trace.events("write"))
    with w.stream(w.Stream()):
        graph.replay()
        graph.replay()
    pool[2].sum()


def check_replays(w):
    assert [event.slots for _, event in w.trace.events("write")] == [[2, 3], [4, 5]]
    assert kinds(w) == ["race"]


def test_a_graph_is_recorded_at_each_replay(gpu):
    @contextmanager
    def capture(graph):
        graph.capture_begin()
        yield
        graph.capture_end()

    pool, old = torch.zeros(8, 2, 3), gpu.CUDAGraph()
    with capture(old):
        pool.zero_()
    with kvscope.watch(pool, AXES) as w:
        old.replay()
        replay_twice(w, pool, capture)
    check_replays(w)
    assert any("captured outside the block" in gap for gap in w.trace.check().gaps)


def test_a_verb_cannot_read_a_gpu_tensor_in_a_capture(gpu):
    blocks, graph = torch.tensor([1]), gpu.CUDAGraph()
    with kvscope.watch(torch.zeros(8, 2, 3), AXES) as w:
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="while a graph is captured"):
            w.alloc("kv", blocks, "a")
        graph.capture_end()
    assert kinds(w) == []


@pytest.mark.gpu
def test_a_real_graph():
    pool = torch.zeros(8, 2, 3, device="cuda")
    with kvscope.watch(pool, AXES) as w:
        replay_twice(w, pool, torch.cuda.graph)
    check_replays(w)


@pytest.mark.gpu
def test_a_real_stream_is_never_waited_for():
    pool, index = torch.zeros(8, 2, 3, device="cuda"), torch.tensor([3], device="cuda")
    for _ in range(2):  # the first round loads the kernels, which blocks
        with kvscope.watch(pool, AXES) as w:
            w.synchronize()
            with w.stream(side := w.Stream()):
                torch.cuda._sleep(2_000_000_000)
                pool.index_fill_(0, index, 1)
            pool[index].sum()
            busy = not side.query()
    assert busy
    assert kinds(w) == ["race"]


def scatter(cache, slots):
    pass


def test_a_compiled_launch_is_seen_and_its_warmup_is_not(gpu, monkeypatch):
    kind, launches = pytest.importorskip("triton").JITFunction, []
    monkeypatch.setattr(kind, "run", lambda _, cache, slots, **options: launches.append(slots))
    kernel, pool = kind(scatter), torch.zeros(8, 2, 3)
    kvscope.watch.kernel(kernel, writes="slots")
    with kvscope.watch(pool, AXES) as w:
        kernel.run(pool, torch.tensor([0]), grid=(1,), warmup=True)
        with w.stream(w.Stream()):
            kernel[(1,)](pool, slots=torch.tensor([7], dtype=torch.int32))
        pool[3].sum()
    assert [event.slots for _, event in w.trace.events("write")] == [[7]]
    assert (kinds(w), len(launches)) == (["race"], 2)
