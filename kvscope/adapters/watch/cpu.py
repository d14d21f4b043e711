"""A CPU that behaves as a GPU may: writes to the pools are queued, and land in a seeded order.

Only the pools lag. Every other tensor is always up to date, so code that has its waits computes the same.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from kvscope.adapters.watch.cells import Region
from kvscope.adapters.watch.operations import TO_HOST, Call, copied, snapshot_now, tensors_in
from kvscope.adapters.watch.streams import Event, Stream, local
from kvscope.engine.queues import CpuQueues, Place

if TYPE_CHECKING:
    from kvscope.adapters.watch.tap import Tap

__kvscope_plumbing__ = True

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class CpuDevice:
    capturing = None
    snapshot = staticmethod(snapshot_now)

    def __init__(self, tap: "Tap", seed: int) -> None:
        self.tap = tap
        self._queues = CpuQueues(seed, None, perf_counter)
        self._lanes: dict[Stream, str] = {}
        self._places: WeakKeyDictionary[Event, Place] = WeakKeyDictionary()
        self._derived: WeakSet[torch.UntypedStorage] = WeakSet()  # would be on the GPU, as a pool is

    def install(self, stack: ExitStack) -> None:
        local.device = self
        stack.callback(setattr, local, "device", None)

    def record(self, stream: Stream, event: Event) -> None:
        self._places[event] = self._end(stream)
        self.tap.order("record", stream, event.handle)

    def wait(self, stream: Stream, event: Event) -> None:
        if event in self._places:
            self._queues.wait(self._lane(stream), self._places[event])
        self.tap.order("wait", stream, event.handle)

    def poll(self, stream: Stream | None, event: Event | None) -> bool:
        with self.tap.quiet():
            self._queues.idle()
        done = all(map(self._queues.query, self._awaited(stream, event)))
        if done:
            self.tap.order("poll", stream, event and event.handle)
        return done

    def sync(self, stream: Stream | None, event: Event | None) -> None:
        self._reach(self._awaited(stream, event))
        self.tap.order("sync", stream, event and event.handle)

    def finish(self) -> None:
        self._reach(self._awaited(None, None))

    def on_device(self, tensor: torch.Tensor, regions: list[Region]) -> bool:
        if regions:
            return not regions[0].host
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._derived

    def stream_of(self, call: Call) -> Hashable | None:
        kernel = call.schema is None or not call.pools  # without a pool, it was declared by a pool's name
        queued = kernel or call.bound.get("non_blocking") or self._any_on_device(call)
        return local.stream if queued else None

    def run(self, call: Call, stream: Any) -> Any:
        if stream is None:
            return call.run()
        if call.schema is None:
            return self._launch(call, stream)
        written = call.written
        if (
            call.name
            and len(written) == 1 == len(call.function._schema.returns)
            and call.regions(written[0])
            and torch.Tag.nondeterministic_seeded not in call.function.tags
        ):
            with self.tap.quiet():
                self._defer(call, written[0], stream)
            return written[0]
        # Its result is needed now. Its stream catches up, and the host does not get to know.
        self._reach([self._end(stream)])
        return call.run()

    def passed(self, call: Call, result: Any) -> None:
        """Follow which tensors would be on the GPU, and sync where torch would."""
        queued = call.bound.get("non_blocking")
        hosted = call.pools and any(regions[0].host for regions in call.pools.values())
        if not ((queued and hosted) or self._any_on_device(call)):
            return
        for tensor in tensors_in([result]):
            if tensor.layout is torch.strided:
                self._derived.add(tensor.untyped_storage())
        if call.name in TO_HOST or (call.name == "copy_" and hosted and not queued) or call.scatters_on_host:
            self.sync(local.stream, None)

    def method(self, name: str, run: "partial[Any]", regions: list[Region]) -> Any:
        """The tensor methods that cross the bus on a GPU, and that do nothing on a CPU."""
        tensor, *options = *run.args, *run.keywords.values()
        if name == "to":
            result = run()
            placed = any(isinstance(option, str | torch.device) for option in options)
            if result is tensor and placed and regions and regions[0].host:
                result = torch.ops.aten._to_copy(tensor, non_blocking=True)
                if not any(option is True for option in options):  # non_blocking, by name or not
                    self.sync(local.stream, None)
            return result
        if not self.on_device(tensor, regions):
            return run()
        if name == "cpu":
            result = tensor.clone()
            self._derived.discard(result.untyped_storage())
        self.sync(local.stream, None)
        return result if name == "cpu" else run()

    def _any_on_device(self, call: Call) -> bool:
        return any(self.on_device(tensor, call.regions(tensor)) for tensor in call.tensors)

    def _defer(self, call: Call, target: torch.Tensor, stream: Stream) -> None:
        # A trial on scratch memory raises a bad index or shape at the user's line.
        scratch = torch.empty_like(target)
        _with_tensors(call, lambda tensor: scratch if tensor is target else tensor)()
        late = [target] if call.gathers_on_host else filter(call.regions, call.tensors)
        lagging = set(map(id, late))
        self._enqueue(stream, _with_tensors(call, lambda t: t.detach() if id(t) in lagging else copied(t)))

    def _launch(self, call: Call, stream: Stream) -> Any:
        """A kernel may fill other tensors too, so it runs now. What it changed in the pools lands later."""
        self._reach([self._end(stream)])
        pools = {region.tensor: None for regions in call.pools.values() for region in regions}
        with self.tap.quiet():
            bits = [pool.detach().view(_BITS[pool.element_size()]) for pool in pools]
            before = [pool.clone() for pool in bits]
            result = call.run()
            changes = [(pool != old).nonzero(as_tuple=True) for pool, old in zip(bits, before, strict=True)]
            thunks = [
                partial(p.index_put_, at, p[at]) for p, at in zip(bits, changes, strict=True) if len(at[0])
            ]
            with torch.inference_mode():
                for pool, old in zip(bits, before, strict=True):
                    pool.copy_(old)
            for thunk in thunks:
                self._enqueue(stream, thunk)
        return result

    def _enqueue(self, stream: Stream, thunk: Callable[[], Any]) -> None:
        def land() -> None:
            with torch.inference_mode():  # it may write any tensor, whatever the mode is by then
                thunk()

        self._queues.run(self._lane(stream), [land])
        self._queues.idle()

    def _reach(self, places: list[Place]) -> None:
        with self.tap.quiet():
            for place in places:
                self._queues.synchronize(place)

    def _awaited(self, stream: Stream | None, event: Event | None) -> list[Place]:
        if event:
            return [self._places[event]] if event in self._places else []
        return [self._end(one) for one in ([stream] if stream else list(self._lanes))]

    def _end(self, stream: Stream) -> Place:
        return self._queues.record(self._lane(stream))

    def _lane(self, stream: Stream) -> str:
        if stream not in self._lanes:
            self._lanes[stream] = str(len(self._lanes))
            self._queues.add(self._lanes[stream])
        return self._lanes[stream]


def _with_tensors(call: Call, change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[], Any]:
    kwargs = {name: _changed(value, change) for name, value in call.kwargs.items()}
    return partial(call.function, *_changed(call.args, change), **kwargs)


def _changed(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value
