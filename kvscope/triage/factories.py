"""What a user's `make_engine` lets a hunt vary, found by asking it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from kvscope.engine.assembly import PARTS
from kvscope.engine.engine import Engine
from kvscope.engine.settings import Settings
from kvscope.engine.storage import wiring
from kvscope.triage.faults import reorder

DEFAULTS = msgspec.structs.asdict(Settings())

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


class Factory:
    """`folder` is an empty one, with which to try `storage=`."""

    def __init__(self, make: Callable[..., Engine], folder: str) -> None:
        if not callable(make):
            raise TypeError(
                "hunt builds many engines, so it takes a function or a class that makes one, such as "
                f"functools.partial(kvscope.Engine, parts=[...]); got {make!r:.80}"
            )
        self.make = make
        self._parameters = inspect.signature(make).parameters
        self.late: set[str] = set()
        self.always = self._required()
        """Options that every call gets, unless a workload sets them."""
        if self._takes("device") and self._heeds({"device": "cpu"}):
            self.always["device"] = "cpu"  # only there does a seed decide the streams' order
        with self.build({}, folder) as engine:
            self.settings, self.model = engine.settings, engine.model
        with self.build({}, folder) as second:
            if second is engine:
                raise ValueError("make_engine returned the same engine twice; it must build a new one")

        self.hybrid = "window" in engine.parts.tiers.pools
        self.stored = self.settings.storage is not None
        """Whether it names a store of its own, whose entries outlive a workload."""
        self.parts = [type(part) for part in vars(engine.parts).values() if isinstance(part, PARTS)]
        wanted = {
            name: next(value for value in values if value != getattr(self.settings, name))
            for name, values in KNOBS.items()
            if self.hybrid or name != "window_blocks"
        }
        self.late = {
            name
            for name in ("seed", "delay")
            if not self._takes(name) and name not in _bound(make)
            if getattr(self.settings, name) == DEFAULTS[name]
        }
        """Options that it does not take, but that can be changed once the engine is built."""
        self.free = self.late | self._heeded({n: value for n, value in wanted.items() if self._takes(n)})
        self.stores_differently = False
        """Whether it replaces a part that only an engine with storage uses."""
        if not any(self.model.network.windows) and not self.stored and self._takes("storage"):
            with suppress(Exception), self.build({"storage": True}, folder) as engine:
                if storage := engine.parts.storage:
                    self.free.add("storage")
                    own = (storage, storage.access.connector)
                    self.stores_differently = any(type(part) not in wiring.PARTS for part in own)
        if not self.stored and "storage" not in self.free:
            self.free -= set(STORAGE_KNOBS)
            wanted = {name: value for name, value in wanted.items() if name not in STORAGE_KNOBS}
        self.fixed = {name: getattr(self.settings, name) for name in wanted if name not in self.free}
        """The options that cannot be varied, with their values."""
        if not any(self.model.network.windows) and "storage" not in self.free:
            self.fixed["storage"] = self.settings.storage

    def build(self, options: Mapping[str, Any], folder: str) -> Engine:
        given, late = self.split(options)
        engine = self.make(**given | ({"storage": folder} if "storage" in given else {}))
        if not isinstance(engine, Engine):
            getattr(engine, "close", lambda: None)()  # a pipeline has started processes
            raise TypeError(f"make_engine must return a kvscope.Engine, and it returned {engine!r:.80}")
        if late:
            reorder(engine, **late)
        return engine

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
            if name not in KNOBS:
                raise TypeError(
                    f"make_engine needs {name!r}, which hunt cannot choose. It passes Engine's options by "
                    "keyword, as to `lambda **options: kvscope.Engine(**options)`"
                )
        return {name: DEFAULTS[name] for name in names}

    def _takes(self, name: str) -> bool:
        # A call's keywords would win over those of a partial, which the user meant to keep.
        anything = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        return name not in _bound(self.make) and (anything or name in self._parameters)

    def _heeded(self, options: dict[str, Any]) -> set[str]:
        """All at once if possible, since each try loads the model."""
        if not options or self._heeds(options):
            return set(options)
        return {name for name, value in options.items() if self._heeds({name: value})}

    def _heeds(self, options: dict[str, Any]) -> bool:
        with suppress(Exception), self.make(**self.always | options) as engine:
            actual = msgspec.structs.asdict(engine.settings) | {"device": engine.device.type}
            return options.items() <= actual.items()
        return False


def _bound(make: Any) -> set[str]:
    return {*make.keywords, *_bound(make.func)} if isinstance(make, partial) else set()
