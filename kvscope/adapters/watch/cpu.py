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
from torch.utils._pytree import tree_map_only

from kvscope.adapters.watch.operations import TO_HOST, snapshot_now, tensors_in, thinned
from kvscope.adapters.watch.streams import Event, Stream, local
from kvscope.engine.queues import CpuQueues, Place

if TYPE_CHECKING:
    from kvscope.adapters.watch.tap import Call, Tap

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

    def on_device(self, tensor: torch.Tensor) -> bool:
        if regions := self.tap.regions(tensor):
            return not regions[0].host
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._derived

    def stream_of(self, call: "Call") -> Hashable | None:
        queued = (
            call.schema is None or call.bound.get("non_blocking") or any(map(self.on_device, call.tensors))
        )
        return local.stream if queued else None

    def run(self, call: "Call", stream: Any) -> Any:
        if stream is None:
            return call.run()
        if call.schema is None:
            return self._launch(call, stream)
        written = list(tensors_in(call.bound.get(name) for name, w in call.schema.writes.items() if w))
        if (
            call.schema.builtin
            and len(written) == len(call.function._schema.returns) == 1
            and self.tap.regions(written[0])
            and torch.Tag.nondeterministic_seeded not in call.function.tags
        ):
            with self.tap.quiet():
                self._defer(call, written[0], stream)
            return written[0]
        # Its result is needed now. Its stream catches up, and the host does not get to know.
        self._reach([self._end(stream)])
        return call.run()

    def passed(self, call: "Call", result: Any) -> None:
        """Follow which tensors would be on the GPU, and sync where torch would."""
        sides = [self.on_device(tensor) for tensor in call.tensors]
        queued = call.bound.get("non_blocking")
        hosted = any(region.host for tensor in call.tensors for region in self.tap.regions(tensor))
        if not (any(sides) or (queued and hosted)):
            return
        self._derived.update(t.untyped_storage() for t in tensors_in([result]) if t.layout is torch.strided)
        name = call.schema.name if call.schema else ""
        if name in TO_HOST or (name == "copy_" and hosted and not queued):
            self.sync(local.stream, None)

    def method(self, name: str, run: Callable[[], Any], tensor: torch.Tensor, kwargs: dict[str, Any]) -> Any:
        """The tensor methods that cross the bus on a GPU, and that do nothing on a CPU."""
        if name == "to":
            result = run()
            hosted = any(region.host for region in self.tap.regions(tensor))
            if hosted and result is tensor and kwargs.get("non_blocking"):
                return torch.empty_like(tensor).copy_(tensor, non_blocking=True)
            return result
        if not self.on_device(tensor):
            return run()
        if name == "cpu":
            result = tensor.clone()
            self._derived.discard(result.untyped_storage())
        self.sync(local.stream, None)
        return result if name == "cpu" else run()

    def _defer(self, call: "Call", target: torch.Tensor, stream: Stream) -> None:
        def hold(tensor: torch.Tensor) -> torch.Tensor:
            return (
                tensor.detach() if self.tap.regions(tensor) else thinned(tensor).clone().expand(tensor.shape)
            )

        # A trial on scratch memory raises a bad index or shape at the user's line.
        scratch = torch.empty_like(target)
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: scratch if t is target else t, (call.args, call.kwargs)
        )
        call.function(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, hold, (call.args, call.kwargs))
        self._enqueue(stream, partial(call.function, *args, **kwargs))

    def _launch(self, call: "Call", stream: Stream) -> Any:
        """A kernel may fill other tensors too, so it runs now. What it changed in the pools lands later."""
        self._reach([self._end(stream)])
        pools = {region.tensor: None for tensor in call.tensors for region in self.tap.regions(tensor)}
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
