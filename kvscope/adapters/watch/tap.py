"""Sees one thread's torch operations and Triton launches, for all the watches that are open on it."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import torch

from kvscope.adapters.watch import kernels, operations
from kvscope.adapters.watch.carried import Carried
from kvscope.adapters.watch.cells import Region
from kvscope.adapters.watch.cpu import CpuDevice
from kvscope.adapters.watch.cuda import CudaDevice
from kvscope.adapters.watch.journal import Journal, Order
from kvscope.adapters.watch.modes import Methods, Operators
from kvscope.adapters.watch.operations import LIFTS, TO_HOST, Schema, Touch, Work, schema_of, tensors_in
from kvscope.adapters.watch.selections import Selection
from kvscope.trace.source import caller

__kvscope_plumbing__ = True


@dataclass
class Call:
    """A torch operation or, without a schema, a Triton launch."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    schema: Schema | None
    bound: dict[str, Any]
    tensors: list[torch.Tensor]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Tap:
    def __init__(self, cuda: bool, seed: int) -> None:
        self.journals: list[Journal] = []
        self.device: Any = CudaDevice(self) if cuda else CpuDevice(self, seed)
        self.stack = ExitStack()
        self._thread = threading.get_ident()
        self._muted = False
        self._held: list[Order] | None = None  # the syncs inside the operation that is running
        self._carried: Carried | None = None
        self._within = lru_cache(4096)(self._find)

    def install(self) -> None:
        with ExitStack() as stack:
            self.device.install(stack)
            for kind in kernels.triton_classes():
                stack.enter_context(patch.object(kind, "run", self._launcher(kind.run)))  # type: ignore[attr-defined]
            stack.enter_context(
                torch.compiler.set_stance("force_eager")
            )  # fused code would hide its accesses
            stack.enter_context(Methods(self))
            stack.enter_context(Operators(self))
            self.stack = stack.pop_all()

    def serve(self, journals: list[Journal]) -> None:
        self.journals = journals
        self._within.cache_clear()

    @property
    def here(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def muted(self) -> bool:
        return self._muted and self.here

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """What runs inside is not the user's."""
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Our own work: if it fails, the recording stops and the user's program goes on."""
        with self.quiet():
            try:
                yield
            except Exception:
                for journal in self.journals:
                    with journal.recording.guard():
                        raise

    def at(self) -> str:
        return caller(("torch", "triton", "contextlib"))

    def regions(self, tensor: torch.Tensor) -> list[Region]:
        """The pools' memory that lies within a tensor's reach."""
        with torch._C.DisableTorchFunction():
            try:
                storage = tensor.untyped_storage()
                start = storage.data_ptr()
            except RuntimeError:  # sparse, or a wrapper with no memory of its own
                return []
            return self._within(start, start + storage.nbytes()) and self._within(*Selection.of(tensor).span)

    def unobserved(self, sentence: str) -> None:
        for journal in self.journals:
            journal.unobserved(sentence)

    def order(self, op: str, stream: Hashable | None = None, event: Hashable | None = None) -> None:
        if self.muted:
            return
        order = Order(op, stream, event, self.at())
        if self._held is not None and self.here:
            self._held.append(order)
        else:
            self._announce([order])

    def log(self, work: Work, stream: Hashable | None) -> None:
        for journal in self.journals:
            journal.work(work, stream)

    def take_snapshots(self, work: Work) -> None:
        for touch in work.all:
            touch.snapshots = [None if i is None else self.device.snapshot(i) for i in touch.indices]

    def settle(self) -> None:
        """Stop waiting for a read to become a copy, and emit all that is ready."""
        self._drop()
        self._drain()

    def operate(self, mode: Operators, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = schema_of(function)
        if self._muted or not (schema.writes or schema.composite):
            return function(*args, **kwargs)
        bound = dict(zip(schema.names, args, strict=False)) | kwargs
        call = Call(function, args, kwargs, schema, bound, list(tensors_in(bound.values())))
        pooled = any(map(self.regions, call.tensors))
        if schema.composite and (pooled or self._carried):  # inference mode hands these over whole
            with mode:
                return function.decompose(*args, **kwargs)
        if pooled:
            return self._access(call, function.overloadpacket, f"operator {function.overloadpacket}")
        result = call.run()
        if carried := self._carried:
            if schema.name in ("clone", "_to_copy") and carried.holds(args[0]):
                carried.tensor = result
            elif function._schema.is_mutable and any(map(carried.shares, call.tensors)):
                self.settle()
        self.device.passed(call, result)
        return result

    def look(self, tensor: torch.Tensor) -> None:
        """The host reads a tensor without any torch operation."""
        with self.aside():
            self._drop()
            stream = self.device.stream_of(
                Call(None, (), {}, schema_of(torch.ops.aten.clone.default), {}, [tensor])
            )
            self.log(Work(self.at(), [Touch(False, Selection.of(tensor))], anonymous=True), stream)

    def _launcher(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if self._muted or not self.here or kwargs.get("warmup"):
                return run(kernel, *args, **kwargs)
            bound = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            call = Call(run, (kernel, *args), kwargs, None, bound, list(tensors_in(bound.values())))
            if not (kernels.declaration_of(kernel.fn) or any(map(self.regions, call.tensors))):
                self.settle()
                with self.quiet():
                    return call.run()
            return self._access(call, kernel.fn, f"Triton kernel {kernel.fn.__name__}")

        return launch

    def _access(self, call: Call, key: Any, title: str) -> Any:
        work, stream, name = Work(self.at()), None, call.schema.name if call.schema else ""
        with self.aside():
            stream = self.device.stream_of(call)
            work = self._plan(call, key, title, work.at)
            if self.device.capturing is not None and stream is not None:
                self.device.capture(work)
                work = Work(work.at)
            self.take_snapshots(work)
            if self._carried and call.schema:
                self._carried.join(work, call.schema, call.bound, stream)
        self._drop()
        outer, held = self._held, list[Order]()
        self._held, self._muted = held, call.schema is None  # Triton's interpreter copies whole pools about
        try:
            result = self.device.run(call, stream)
        except BaseException:
            work = Work(work.at)
            raise
        finally:
            self._held, self._muted = outer, False
            # A copy syncs after it has moved its bytes. Other operations do so first, to get their indices.
            early = name not in TO_HOST and name not in ("copy_", "_to_copy")
            self._announce(held if early else [])
            self.log(work, stream)
            if name in LIFTS and len(work.touches) == 1 and not work.touches[0].writes:
                work.open, self._carried = True, Carried(work, stream, result)
            self._announce([] if early else held)
        self.device.passed(call, result)
        return result

    def _plan(self, call: Call, key: Any, title: str, at: str) -> Work:
        if declaration := kernels.declaration_of(key):
            names = {name for journal in self.journals for name in journal.accesses.pools}
            work, left = kernels.plan(declaration, call.bound, self.regions, names, at)
            if left:
                self.unobserved(
                    f"The {title} ({at}) is given a pool as {', '.join(left)}, which is not declared."
                )
            return work
        if call.schema and (call.schema.builtin or not kernels.may_index(call.bound)):
            return operations.plan(call.schema, call.bound, self.regions, at)
        pools = ", ".join(sorted({region.pool for tensor in call.tensors for region in self.regions(tensor)}))
        self.unobserved(f"The {title} ({at}) is given {pools}. Declare its slots with kvscope.watch.kernel.")
        return Work(at)

    def _announce(self, orders: list[Order]) -> None:
        for order in orders:
            if (carried := self._carried) and order.op in ("sync", "poll"):
                carried.synced = True
            else:
                self._drop()
            for journal in self.journals:
                journal.order(order)
        # A record may come from deep inside torch's allocator, where nothing more should be done.
        if not orders or orders[-1].op != "record":
            self._drain()

    def _drop(self) -> None:
        if carried := self._carried:
            carried.read.open, self._carried = False, None

    def _drain(self) -> None:
        if self.here and self.device.capturing is None:  # asking after an event would void a capture
            for journal in self.journals:
                journal.drain()

    def _find(self, start: int, stop: int) -> list[Region]:
        return [region for journal in self.journals for region in journal.accesses.within(start, stop)]
