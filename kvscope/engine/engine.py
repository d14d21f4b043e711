"""The engine's public face, and its step."""

from __future__ import annotations

import os
import platform
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import msgspec
import torch

from kvscope import live
from kvscope.engine.arithmetic import changed_switches
from kvscope.engine.assembly import Parts, resolve_parts
from kvscope.engine.devices import choose_device
from kvscope.engine.intake import Intake, Prompt, as_batch, check_text
from kvscope.engine.interrupts import uninterrupted
from kvscope.engine.models import Llama, Model, load_model
from kvscope.engine.request import Request
from kvscope.engine.settings import Settings, parse
from kvscope.engine.storage import handoff
from kvscope.engine.streams import STREAMS
from kvscope.engine.values import block_values, request_values
from kvscope.log import events
from kvscope.trace import Recorder
from kvscope.trace.breakpoints import Breakpoints

if TYPE_CHECKING:
    import xarray


class Engine:
    """A small inference engine that records all that it does to its KV cache in `trace`.

    `model` is a hub id or a folder; the default is built in. `parts` are subclasses of engine parts, which
    replace them. The other options are the fields of `Settings`; docs/engine.md explains them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device | None = None,
        parts: Iterable[type] = (),
        **options: Any,
    ) -> None:
        if "dtype" in options:
            options["dtype"] = str(options["dtype"]).removeprefix("torch.")
        if isinstance(options.get("storage"), os.PathLike):
            options["storage"] = os.fspath(options["storage"])
        if options.get("storage"):
            options.setdefault("write_policy", "write-through")
        check_text("the model's path", model and str(model))
        check_text("a setting", options)
        self.settings = parse(Settings, {"host_layout": options.get("layout", "NHD"), **options})
        self.device = choose_device(device)
        classes = resolve_parts(parts)
        self.model = self._load(model)
        self.recorder = Recorder()
        self.trace = self.recorder.trace
        self.parts = Parts(self.settings, self.model, self.recorder, classes)
        self.parts.scheduler.before_preempt = self.parts.runner.shadow.recheck
        self.breakpoints = Breakpoints(self.trace)
        self.steps = 0
        self.closed = False
        self._failure: str | None = None
        self._threads = torch.get_num_threads()
        self._intake = Intake(self.model, self.settings, self.recorder)
        self._lock = threading.RLock()  # a view may step the engine from another thread

        recipe = {"model": self.model.name, "device": self.device.type, **msgspec.to_builtins(self.settings)}
        recipe["parts"] = [
            f"{new.__module__}.{new.__qualname__}" for old, new in classes.items() if new is not old
        ]
        clock, machine = self.parts.streams.backend.clock, _machine(self.device)
        self.recorder.emit(events.Config("kvscope", recipe, clock, public=True, machine=machine))
        live.announce(self)

    @property
    def requests(self) -> list[Request]:
        """The unfinished requests, oldest first."""
        return [*self.parts.scheduler.running, *self.parts.scheduler.waiting]

    @property
    def busy(self) -> bool:
        return bool(self.parts.scheduler.running or self.parts.scheduler.waiting)

    def submit(
        self,
        prompt: Prompt,
        *,
        name: str | None = None,
        identity: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> Request:
        """Queue a string, a chat or a token list. It shares KV only with requests of equal `identity`.

        `sampling` takes max_tokens (32), temperature (0, greedy), top_p, seed and ignore_eos.
        """
        return self.enqueue([prompt], [name], identity, sampling)[0]

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        names: Sequence[str] | None = None,
        identity: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Request]:
        """Submit prompts, and step until they have all finished."""
        requests = self.enqueue(as_batch(prompts), names, identity, sampling)
        for request in requests:
            while not request.finished:
                self.step()
        return requests

    def hand_off(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        names: Sequence[str] | None = None,
        identity: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> list[handoff.Ticket]:
        """Prefill prompts and put their KV in storage. Each ticket lets another engine `take_over`."""
        return handoff.hand_off(self, prompts, names, identity, sampling)

    def take_over(self, ticket: handoff.Ticket | str | bytes) -> Request:
        """Queue a request that another engine prefilled, given its ticket or that ticket's JSON."""
        return handoff.take_over(self, ticket)

    def run(self) -> None:
        """Step until no request is left."""
        while self.busy:
            self.step()

    def step(self) -> list[Request]:
        """Schedule a batch and run the model on it once. Returns the requests that finished."""
        with self.operation():
            self._check_usable()
            try:
                finished = self._step() if self.busy else []
            except BaseException as error:
                # Half a step can leave blocks in the tree whose KV was never written, so none may follow it.
                self._record_failure(error)
                raise
        with self._lock, uninterrupted():
            self.breakpoints.pause_if_hit()
        return finished

    def abort(self, request: Request | str) -> None:
        """Stop a request, or the one of that name. One that has finished is left as it is."""
        with self.operation():
            if not self._has_finished(request):
                self._finish({self.unfinished(request): "abort"})

    def values(
        self, request: Request | str | None = None, *, block: int | None = None, pool: str = "device"
    ) -> xarray.Dataset:
        """The real keys and values of a running request, or of a block, as (layer, token, head, dim).

        It waits for no stream, so a block with a copy in flight may show its old contents.
        """
        if (request is None) == (block is None):
            raise TypeError("give either a request or block=")
        with self._lock:
            if request is not None:
                return request_values(self.parts.cache, self.unfinished(request), self.model.tokenizer)
            return block_values(self.parts.cache, pool, block)

    def close(self) -> None:
        """Abort what is left, wait for every copy, and end the trace. Only then can leaks be checked."""
        with self.operation():
            if not self.closed:
                self._finish(dict.fromkeys(self.requests, "abort"))
                for stream in STREAMS:
                    self.parts.streams.sync(stream)
                if self.parts.storage:
                    self.parts.storage.close(flush=not self._failure)
                self.recorder.emit(events.End())
                self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        pools = f"{self.settings.device_blocks} device and {self.settings.host_blocks} host blocks"
        pools += f" of {self.settings.block_size}"
        return f"<Engine {self.model.name} on {self.device}, {pools}, {self.steps} steps>"

    # For the storage tier and the pipeline

    @contextmanager
    def operation(self) -> Iterator[None]:
        """A change of state: one at a time, never half done for a Ctrl-C, and then shown to any view."""
        own_dtype = torch.autocast(self.device.type, enabled=False)
        try:
            with self._lock, uninterrupted(), torch.inference_mode(), own_dtype:
                before = len(self.trace)
                try:
                    yield
                except Exception as error:
                    if len(self.trace) > before:  # a refusal changes nothing, and the engine goes on
                        self._record_failure(error)
                    raise
        finally:
            live.announce(self)

    def enqueue(
        self,
        prompts: Sequence[Prompt],
        names: Sequence[str | None] | None,
        identity: Any,
        sampling: dict[str, Any],
    ) -> list[Request]:
        """Submit a list of prompts: all of them or, if one is bad, none."""
        with self.operation():
            self._check_usable()
            requests = self._intake.make(prompts, names, identity, sampling)
            self.parts.scheduler.waiting.extend(requests)
            if self.parts.storage:
                self.parts.storage.arrive(requests)
        return requests

    def extend(self, sampled: dict[Request, events.Append]) -> list[Request]:
        """Record each request's next token, and give it that. Returns those that end with it."""
        tokens = {request: event.tokens[0] for request, event in sampled.items()}
        self._intake.describe(list(tokens.values()))
        self.recorder.emit(*sampled.values())
        ended = {}
        for request, token in tokens.items():
            request.sequence.append(token)
            if token in self.model.stop_tokens and not request.sampling.ignore_eos:
                ended[request] = "stop"
            elif len(request.sequence) - len(request.prompt) == request.sampling.max_tokens:
                ended[request] = "length"
        self._finish(ended)
        return list(ended)

    def unfinished(self, wanted: Request | str) -> Request:
        for request in self.requests:
            if wanted in (request, request.name):
                return request
        raise LookupError(f"this engine has no unfinished request {getattr(wanted, 'name', wanted)!r}")

    def _load(self, model: str | os.PathLike[str] | None) -> Model:
        return load_model(model, self.device, getattr(torch, self.settings.dtype))

    def _step(self) -> list[Request]:
        parts = self.parts
        self.steps += 1
        self.recorder.current_step = self.steps
        self.recorder.emit(events.Step())
        if switches := changed_switches(self.device, self._threads):
            self.recorder.emit(events.Note("torch options", switches, public=True))
        parts.streams.poll()
        batch = parts.scheduler.schedule()
        if not batch:
            raise RuntimeError("no request can run, though each fits the pool alone: blocks have leaked")
        result = parts.runner.launch(batch)
        for request, _, stop in batch:
            request.computed = stop
            parts.manager.store(request)

        tokens = result()
        parts.runner.shadow.recheck(*(chunk.request for chunk in batch), replaced=True)
        whole = type(self.model.network) is Llama  # of a pipeline's stages, only the last has logits
        logits = parts.runner.sampled_logits.tolist() if whole else [None] * len(batch)
        sampled = {
            request: events.Append(request.name, [token], some)
            for (request, _, stop), token, some in zip(batch, tokens, logits, strict=True)
            if stop == len(request.sequence)  # a chunk that stops short of its prompt's end has no next token
        }
        return self.extend(sampled)

    def _finish(self, reasons: dict[Request, str]) -> None:
        if not self._failure:
            self.parts.runner.shadow.recheck(*reasons)
        for request, reason in reasons.items():
            self.parts.scheduler.finish(request, reason)

    def _record_failure(self, error: BaseException) -> None:
        if self._failure is None:
            text = f"{type(error).__name__}: {error}".removesuffix(": ")
            self._failure = text.encode(errors="backslashreplace").decode()  # or the trace could not be saved
            self.recorder.emit(events.Error(self._failure))

    def _check_usable(self) -> None:
        if self.closed:
            raise RuntimeError("this engine is closed; build a new one")
        if self._failure:
            raise RuntimeError(f"step {self.steps} was cut short, so build a new engine ({self._failure})")

    def _has_finished(self, request: Request | str) -> bool:
        if isinstance(request, Request):
            return request.finished
        return request in self._intake.names and all(other.name != request for other in self.requests)


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        import triton

        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, Triton {triton.__version__}"
    # BLAS picks its kernels by the processor's model, which only a recent torch names.
    model = getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name") or platform.machine()
    cpu = f"{platform.system()}, {model}, {torch.backends.cpu.get_cpu_capability()}"
    return f"{cpu}, torch {torch.__version__}, threads: {torch.get_num_threads()}"
