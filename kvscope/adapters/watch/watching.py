"""`with kvscope.watch(...) as w:`, for the user's own torch code. docs/watch.md is the manual."""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Self

import torch

from kvscope.adapters.recording import Recording, check_options
from kvscope.adapters.watch import cuda, kernels, streams
from kvscope.adapters.watch.accesses import Accesses
from kvscope.adapters.watch.allocations import Allocations
from kvscope.adapters.watch.journal import Journal
from kvscope.adapters.watch.pools import Pool, describe, tensors_of
from kvscope.adapters.watch.tap import Tap
from kvscope.adapters.watch.verbs import Verbs
from kvscope.analysis.words import quoted
from kvscope.layouts.named import SIZES
from kvscope.log import events as ev
from kvscope.log.files import StrPath
from kvscope.trace import Trace
from kvscope.trace.private import Key

__kvscope_plumbing__ = True

_taps: dict[tuple[int, bool], Tap] = {}  # by thread, and whether on CUDA: nested watches share their streams


class watch(Verbs):
    """Record what the code in a `with` block does to KV pools.

        with kvscope.watch(pool, "kv block token head dim") as w:
            with w.stream(w.Stream()):
                pool[:, 3] = 1
            pool[:, 3].sum()
        print(w.trace.check())

    `pools` is a tensor, a list with one a layer, a tuple (K, V), or a dict of these by name. `layout` is axis
    names, a name from kvscope.layouts, or a Layout. It, `sink` and each size may be a dict by pool too.
    `host` names the pools that stand for host memory where there is no GPU, and `seed` orders the streams.
    """

    kernel = staticmethod(kernels.declare)

    def __init__(
        self,
        pools: Any,
        layout: Any,
        *,
        host: str | Sequence[str] | None = None,
        sink: Any = (),
        seed: int = 0,
        path: StrPath | None = None,
        prompts: bool = False,
        last_steps: int | None = None,
        key: Key = None,
        force: bool = False,
        **sizes: Any,
    ) -> None:
        check_options(path, last_steps, force)
        named = dict(pools) if isinstance(pools, Mapping) else {"kv": pools}
        with torch._C.DisableTorchFunction():  # an outer watch would take this for the user's doing
            self._pools = _describe(named, layout, host, sink, sizes)
        self._accesses = Accesses(self._pools)
        gpus = [region.tensor.device for region in self._accesses.regions if cuda.on_gpu(region.tensor)]
        self._cuda, self._gpus = bool(gpus), set(gpus)
        self.device: torch.device = gpus[0] if gpus else torch.device("cpu")
        self._api: Any = torch.cuda if gpus else streams
        self.Event, self.stream, self.synchronize = self._api.Event, self._api.stream, self._api.synchronize
        self.current_stream, self.default_stream = self._api.current_stream, self._api.default_stream
        self._names: dict[Hashable, str] = {0: "default", streams.DEFAULT: "default"}
        self._seed, self._path = seed, path
        self._options: dict[str, Any] = {
            "prompts": prompts,
            "last_steps": last_steps,
            "key": key,
            "force": force,
        }
        self._tap: Tap | None = None
        self._journal: Journal | None = None

    def Stream(self, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        """A new `torch.cuda.Stream`, or its stand-in on a CPU. Findings call it `name`."""
        stream = self._api.Stream(*args, **kwargs)
        if name is not None:
            self.name(stream, name)
        return stream

    def name(self, stream: Any, name: str) -> None:
        """What findings call a stream. Say so before its first use."""
        self._names[stream.cuda_stream if self._cuda else stream] = str(name)

    @property
    def trace(self) -> Trace:
        """Inside the block on a GPU, it stops at the first access whose indices have not arrived."""
        if self._journal is None:
            raise RuntimeError("a watch has no trace until its `with` block begins")
        if self._tap and self._tap.here:
            self._tap.settle()
        return self._journal.recording.trace

    @property
    def stopped(self) -> str | None:
        return self._journal.recording.stopped if self._journal else None

    def __enter__(self) -> Self:
        if self._tap:
            raise RuntimeError("this watch is open already; make another to nest them")
        place = threading.get_ident(), self._cuda
        tap = _taps.get(place) or Tap(self._cuda, self._seed)
        recording = Recording(self._path, **self._options)
        seeded = {} if self._cuda else {"seed": self._seed}
        recording.begin("watch", {"torch": str(torch.__version__), "device": self.device.type, **seeded})
        recording.emit(*(copy(pool.event) for pool in self._pools))
        recording.unobserved(
            "Only the torch operations and Triton launches of the thread that opened the watch were seen: "
            "not other threads, nor code that holds raw addresses."
        )
        if len(self._gpus) > 1:
            recording.incomplete(
                "The pools lie on several GPUs, whose default streams and syncs count as one's."
            )
        if place not in _taps:
            tap.install()
            _taps[place] = tap
        tap.settle()
        self._allocations = Allocations(self._accesses.regions)
        self._tap, self._journal, self._requests = tap, Journal(recording, self._accesses, self._names), {}
        tap.serve([*tap.journals, self._journal])
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        tap, journal = self._open()
        self._tap = None
        try:
            if len(tap.journals) == 1:
                del _taps[threading.get_ident(), self._cuda]
                tap.stack.close()
            # Under another watch on a CPU, queued writes stay that one's business.
            if self._cuda or len(tap.journals) == 1:
                with tap.aside() if self._cuda else tap.quiet():
                    tap.device.finish()
        finally:
            tap.settle()
            tap.serve([other for other in tap.journals if other is not journal])
            with journal.recording.guard():
                journal.account_for_addresses()
                for pool in map(quoted, self._allocations.replaced()):
                    journal.recording.incomplete(
                        f"The pool {pool} was reallocated or freed, and new memory is not followed."
                    )
            if isinstance(error, Exception):
                journal.recording.emit(ev.Error(type(error).__name__))
            journal.recording.close()

    def _open(self) -> tuple[Tap, Journal]:
        if not (self._tap and self._journal and self._tap.here):
            raise RuntimeError("call this inside the watch's `with` block, on the thread that opened it")
        return self._tap, self._journal


def _describe(named: dict[str, Any], layout: Any, host: Any, sink: Any, sizes: dict[str, Any]) -> list[Pool]:
    if unknown := [name for name in sizes if name not in SIZES.values()]:
        raise TypeError(f"watch has no option {unknown[0]!r}; its sizes are {', '.join(SIZES.values())}")
    if not named or not all(isinstance(name, str) for name in named):
        raise ValueError("give at least one pool, and name each with a string")
    hosts = [host] if isinstance(host, str) else list(host or ())
    for given in (
        hosts,
        *(option for option in (layout, sink, *sizes.values()) if isinstance(option, Mapping)),
    ):
        if strangers := [name for name in given if name not in named]:
            raise ValueError(f"there is no pool {strangers[0]!r}; the pools are {', '.join(named)}")
    if host is None and len(named) > 1:
        hosts = ["host", "cpu"]

    def own(option: Any, name: str) -> Any:
        return option.get(name) if isinstance(option, Mapping) else option

    gpus, pools = set(), []
    for name, given in named.items():
        with _naming(name):
            gpus |= {name for tensor in tensors_of(given) if cuda.on_gpu(tensor)}
    for name, given in named.items():
        known = {size: value for size, option in sizes.items() if (value := own(option, name)) is not None}
        on_host = name not in gpus if gpus else name in hosts
        with _naming(name):
            pools.append(describe(name, given, own(layout, name), on_host, own(sink, name) or (), known))
    starts = [region.address for pool in pools for region in pool.regions]
    if len(set(starts)) < len(starts):
        raise ValueError("two of the tensors are the same memory; give each tensor once")
    return pools


@contextmanager
def _naming(pool: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"pool {pool!r}: {error}") from None
