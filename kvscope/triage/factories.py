"""What a user's `make_engine` lets a hunt vary, found by asking it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from kvscope.engine.blocks import WINDOW
from kvscope.engine.engine import Engine
from kvscope.engine.settings import Settings
from kvscope.engine.storage import wiring
from kvscope.triage.faults import Stuck, reorder, time_limit

DEFAULTS = msgspec.structs.asdict(Settings()) | {"device": "cpu"}

# Each option that a hunt varies, with two values. To try one, it asks for whichever the engine lacks.
KNOBS: dict[str, tuple[Any, Any]] = {
    "block_size": (4, 8),
    "device_blocks": (12, 13),
    "host_blocks": (14, 15),
    "window_blocks": (16, 17),
    "write_policy": ("write-through", "write-back"),
    "layout": ("HND", "NHD"),
    "host_layout": ("fused", "NHD"),
    "attention": ("gather", "paged"),
    "max_batch": (3, 4),
    "max_batch_tokens": (31, 32),
    "graphs": (False, True),
    "partial_reuse": (False, True),
    "seed": (1, 2),
    "delay": ("offload", "onboard"),
    "storage_latency": (0, 1),
    "prefetch": ("best-effort", "wait"),
}
STORAGE_KNOBS = ("storage", "storage_latency", "prefetch")
CLOSING = 30  # seconds; a silent store takes 10


class Factory:
    def __init__(self, make: Callable[..., Engine]) -> None:
        if not callable(make):
            raise TypeError(
                "hunt builds many engines, so it takes a function or a class that makes one, such as "
                f"functools.partial(kvscope.Engine, parts=[...]); got {make!r:.80}"
            )
        self.make = make
        self._parameters = inspect.signature(make).parameters
        self.late: set[str] = set()
        """Options that it does not take, but that can be changed once the engine is built."""
        self.always = self._required()
        """Options that every call gets, unless a workload sets them."""
        if self._takes("device") and self._heeds({"device": "cpu"}):
            self.always["device"] = "cpu"  # only there does a seed decide the streams' order
        with self.build({}) as engine, self.build({}) as second:
            if second is engine or engine.closed:
                raise ValueError("make_engine returned the same engine twice; it must build a new one")
            self.queued = sum(
                len(request.prompt) + request.sampling.max_tokens for request in engine.requests
            )
            """The tokens of the requests that a new engine already has."""
        self.settings, self.model = engine.settings, engine.model
        self.hybrid = WINDOW in engine.parts.tiers.pools
        self.stored = self.settings.storage is not None
        """Whether it names a store of its own, whose entries outlive a workload."""

        knobs = [name for name in KNOBS if self.hybrid or name != "window_blocks"]
        self.free = self._heeded([name for name in knobs if self._takes(name)])
        self.late = {
            name
            for name in ("seed", "delay")
            if not self._takes(name) and name not in _bound(make)
            if getattr(self.settings, name) == DEFAULTS[name]
        }
        self.free |= self.late
        self.stores_differently = False
        """Whether it replaces a part that only an engine with storage uses."""
        if not any(self.model.network.windows):  # which storage refuses
            knobs.append("storage")
            self._try_storage()
        if not self.stored and "storage" not in self.free:
            self.free -= set(STORAGE_KNOBS)
            knobs = [name for name in knobs if name not in STORAGE_KNOBS[1:]]
        self.fixed = {name: getattr(self.settings, name) for name in knobs if name not in self.free}
        """The options that cannot be varied, with their values."""

    @contextmanager
    def build(self, options: Mapping[str, Any], folder: str = "") -> Iterator[Engine]:
        """A new engine, which is closed afterwards however broken it is. `folder` is for `storage=True`."""
        given, late = self.split(options)
        engine = self.make(**given | ({"storage": folder} if "storage" in given else {}))
        try:
            if not isinstance(engine, Engine):
                raise TypeError(f"make_engine must return a kvscope.Engine, and it returned {engine!r:.80}")
            if late:
                reorder(engine, **late)
            yield engine
        finally:
            if not getattr(engine, "closed", False):
                with suppress(Exception, Stuck), time_limit(CLOSING):
                    engine.close()
            if isinstance(engine, Engine) and engine.parts.storage:  # a close that fails leaves its thread
                engine.parts.storage.access.link.close()

    def split(self, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options for the factory, and those for `reorder`."""
        late = {name: value for name, value in options.items() if name in self.late}
        return self.always | {name: value for name, value in options.items() if name not in late}, late

    def _required(self) -> dict[str, Any]:
        names = [
            name
            for name, parameter in self._parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        for name in names:
            if name not in (*KNOBS, "device"):
                raise TypeError(
                    f"make_engine needs {name!r}, which hunt cannot choose. It passes Engine's options by "
                    "keyword, as to `lambda **options: kvscope.Engine(**options)`"
                )
        return {name: DEFAULTS[name] for name in names}

    def _takes(self, name: str) -> bool:
        # A call's keywords would win over those of a partial, which the user meant to keep.
        anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        return name not in _bound(self.make) and (anything or name in self._parameters)

    def _heeded(self, names: list[str]) -> set[str]:
        """All at once if possible, since each try loads the model."""
        options = {name: next(v for v in KNOBS[name] if v != getattr(self.settings, name)) for name in names}
        if not options or self._heeds(options):
            return set(options)
        return {name for name, value in options.items() if self._heeds({name: value})}

    def _heeds(self, options: dict[str, Any]) -> bool:
        with suppress(Exception), self.build(options) as engine:
            actual = msgspec.structs.asdict(engine.settings) | {"device": engine.device.type}
            return options.items() <= actual.items()
        return False

    def _try_storage(self) -> None:
        if self.stored or not self._takes("storage"):
            return
        with (
            suppress(Exception),
            TemporaryDirectory(prefix="kvscope-") as folder,
            self.build({"storage": True}, folder) as engine,
        ):
            if storage := engine.parts.storage:
                self.free.add("storage")
                own = (storage, storage.access.connector)
                self.stores_differently = any(type(part) not in wiring.PARTS for part in own)


def _bound(make: Any) -> set[str]:
    return {*make.keywords, *_bound(make.func)} if isinstance(make, partial) else set()
