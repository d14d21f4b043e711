"""Sees one thread's torch operations and Triton launches, for all the watches that are open on it."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import torch

from kvscope.adapters.watch import kernels, operations
from kvscope.adapters.watch.bystanders import OTHER_THREAD, Bystander, follow_new_threads, run_operator
from kvscope.adapters.watch.carried import Carried
from kvscope.adapters.watch.cells import Region
from kvscope.adapters.watch.cpu import CpuDevice
from kvscope.adapters.watch.cuda import CudaDevice
from kvscope.adapters.watch.journal import Journal, Order
from kvscope.adapters.watch.modes import Methods, Operators
from kvscope.adapters.watch.operations import TO_HOST, Call, Schema, Touch, Work, schema_of, tensors_in
from kvscope.adapters.watch.selections import Selection
from kvscope.analysis.words import quoted
from kvscope.trace.source import caller

__kvscope_plumbing__ = True


class Tap:
    def __init__(self, cuda: bool, seed: int) -> None:
        self.journals: list[Journal] = []
        self.device: Any = CudaDevice(self) if cuda else CpuDevice(self, seed)
        self.stack = ExitStack()
        self.carried = Carried()
        self._thread = threading.get_ident()
        self._muted = False
        self._held: list[Order] | None = None  # the syncs inside the operation that is running
        self._within = lru_cache(4096)(self._find)

    def install(self) -> None:
        with ExitStack() as stack:
            self.device.install(stack)
            for kind in kernels.triton_classes():
                stack.enter_context(patch.object(kind, "run", self._launcher(kind.run)))  # type: ignore[attr-defined]
            # Fused code would hide its accesses.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(follow_new_threads(self))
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
            return self._regions(tensor)

    def incomplete(self, sentence: str, pools: Iterable[Region] | None = None) -> None:
        """Record a gap: in every open watch or, given `pools`, in those that have one of them."""
        for journal in self.journals if pools is None else self.watching(pools):
            journal.recording.incomplete(sentence)

    def watching(self, regions: Iterable[Region]) -> list[Journal]:
        """The journals of the watches that have any of this memory."""
        wanted = set(map(id, regions))
        return [journal for journal in self.journals if wanted & set(map(id, journal.accesses.regions))]

    def order(self, op: str, stream: Hashable | None = None, event: Hashable | None = None) -> None:
        if self.muted:
            return
        order = Order(op, stream, event, self.at())
        if self._held is not None and self.here:
            self._held.append(order)
        else:
            self._tell([order])
            if op != "record":  # that may come from deep inside torch's allocator, where less is safer
                self._drain()

    def log(self, work: Work, stream: Hashable | None) -> None:
        for journal in self.journals:
            journal.work(work, stream)

    def take_snapshots(self, work: Work) -> None:
        for touch in work.all:
            touch.snapshots = [None if i is None else self.device.snapshot(i) for i in touch.indices]

    def settle(self) -> None:
        """Stop waiting for a read to become a copy, and emit all that is ready."""
        self.carried.release()
        self._drain()

    def operate(self, mode: Operators, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = schema_of(function)
        if self._muted or not (schema.writes or schema.composite):
            return function(*args, **kwargs)
        call = self._call(function, args, kwargs, schema, zip(schema.names, args, strict=False))
        carrying = bool(self.carried.cargo) and self.carried.holds(call.tensors)
        if schema.composite and (call.pools or carrying):  # inference mode hands these over whole
            with mode:
                return function.decompose(*args, **kwargs)
        if call.pools or (not schema.builtin and kernels.declaration_of(function.overloadpacket)):
            return self._access(call, function.overloadpacket)
        result = function(*args, **kwargs) if schema.builtin else run_operator(self, call)
        if carrying:
            self.carried.follow(call, result)
        self.device.passed(call, result)
        return result

    def look(self, tensor: torch.Tensor) -> None:
        """The host reads a tensor without any torch operation."""
        with self.aside():
            self.carried.release()
            call = self._call(None, (), {}, schema_of(torch.ops.aten.clone.default), [("self", tensor)])
            work = Work(self.at(), [Touch(False, Selection.of(tensor))], anonymous=True)
            self.log(work, self.device.stream_of(call))

    def _call(self, function: Any, args: Any, kwargs: Any, schema: Schema | None, named: Any) -> Call:
        bound = dict(named, **kwargs)
        tensors = tensors_in(bound.values())
        pools = {id(tensor): regions for tensor in tensors if (regions := self._regions(tensor))}
        return Call(function, args, kwargs, schema, bound, tensors, pools)

    def _launcher(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.here and not kwargs.get("warmup"):
                Bystander(self, OTHER_THREAD).saw([*args, *kwargs.values()])
            if self._muted or not self.here or kwargs.get("warmup"):
                return run(kernel, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                call = self._call(
                    run, (kernel, *args), kwargs, None, zip(kernel.arg_names, args, strict=False)
                )
                self.carried.forget(call.tensors)
            if call.pools or kernels.declaration_of(kernel.fn):
                return self._access(call, kernel.fn)
            with self.quiet():
                return call.run()

        return launch

    def _access(self, call: Call, key: Any) -> Any:
        work, stream, carried = Work(self.at()), None, self.carried
        with self.aside():
            stream = self.device.stream_of(call)
            work = self._plan(call, key, work.at)
            if self.device.capturing is not None and stream is not None:
                self.device.capture(work)
                work = Work(work.at)
            if stream is not None and call.gathers_on_host:
                stream = self._read_on_host(work, stream)
            self.take_snapshots(work)
            if carried.cargo:
                carried.join(call, work, stream)
                carried.overwrite(work)
                carried.forget(call.written)
        carried.release()
        outer, held = self._held, list[Order]()
        self._held, self._muted = held, call.schema is None  # Triton's interpreter copies whole pools about
        try:
            result = self.device.run(call, stream)
            carried.lift(call, work, result)
        except BaseException:
            work = Work(work.at)
            raise
        finally:
            self._held, self._muted = outer, False
            # A copy syncs after it has moved its bytes. Other operations do so first, to get their indices.
            if call.name in TO_HOST or call.name in ("copy_", "_to_copy"):
                self.log(work, stream)
                self._tell(held)
            else:
                self._tell(held)
                self.log(work, stream)
            self._drain()
        self.device.passed(call, result)
        return result

    def _read_on_host(self, work: Work, stream: Hashable) -> Hashable | None:
        """Record that the host reads a copy's source now. Returns the stream for what is left of `work`."""
        if not work.moves:  # its target is no pool
            return None
        work.staged = True
        self.log(Work(work.at, [source for source, _ in work.moves], anonymous=True), None)
        return stream

    def _plan(self, call: Call, key: Any, at: str) -> Work:
        given = [region for regions in call.pools.values() for region in regions]
        if declaration := kernels.declaration_of(key):
            names = {name for journal in self.journals for name in journal.accesses.pools}
            work, left = kernels.plan(declaration, call.bound, call.regions, names, at)
            if not left:
                return work
            unseen = f"a pool as {', '.join(map(quoted, left))}, which is not declared"
        elif call.schema and (call.schema.builtin or not kernels.may_index(call.bound)):
            return operations.plan(call.schema, call.bound, call.regions, at)
        else:
            work, unseen = Work(at), ", ".join(sorted({quoted(region.pool) for region in given}))
        title = f'operator "{key}"' if call.schema else f'Triton kernel "{key.__name__}"'
        advice = "Declare its slots with kvscope.watch.kernel."
        self.incomplete(f"The {title} ({at}) is given {unseen}. {advice}", given)
        self.carried.cargo.clear()
        return work

    def _tell(self, orders: list[Order]) -> None:
        for order in orders:
            self.carried.syncs += order.op in ("sync", "poll")
            for journal in self.journals:
                journal.order(order)

    def _drain(self) -> None:
        if self.here and self.device.capturing is None:  # asking after an event would void a capture
            for journal in self.journals:
                journal.drain()

    def _regions(self, tensor: torch.Tensor) -> list[Region]:
        try:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
        except RuntimeError:  # sparse, or a wrapper with no memory of its own
            return []
        return self._within(start, start + storage.nbytes()) and self._within(*Selection.of(tensor).span)

    def _find(self, start: int, stop: int) -> list[Region]:
        return [region for journal in self.journals for region in journal.accesses.find(start, stop)]
