"""Building an engine's parts, each of which a subclass can stand in for."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from kvscope.engine import windows
from kvscope.engine.cache import Cache
from kvscope.engine.cuda import CudaStreams
from kvscope.engine.fences import Fences
from kvscope.engine.manager import CacheManager
from kvscope.engine.models import Model
from kvscope.engine.pools import allocate_pools
from kvscope.engine.queues import CpuQueues
from kvscope.engine.runner import Runner
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.settings import Settings
from kvscope.engine.storage import wiring as storage
from kvscope.engine.streams import Backend, Streams
from kvscope.engine.tiers import Tiers
from kvscope.engine.transfers import Transfers
from kvscope.trace import Recorder

PARTS = (Streams, Cache, Fences, Transfers, Tiers, CacheManager, Scheduler, Runner, *storage.PARTS)
T = TypeVar("T")


def resolve_parts(overrides: Iterable[type]) -> dict[type, type]:
    """The class to build for each part."""
    classes: dict[type, type] = {part: part for part in PARTS}
    for override in overrides:
        part = next((p for p in PARTS if isinstance(override, type) and issubclass(override, p)), None)
        if part is None:
            raise TypeError(f"{override!r} is not a subclass of {', '.join(p.__name__ for p in PARTS)}")
        if classes[part] is not part:
            raise TypeError(f"{classes[part].__name__} and {override.__name__} both replace {part.__name__}")
        classes[part] = override
    return classes


def combine(part: type[T], classes: list[type]) -> type[T]:
    """One class from those that derive from `part`. Earlier ones wrap later ones, through `super()`."""
    kin = [one for one in dict.fromkeys(classes) if issubclass(one, part)]
    bases = [one for one in kin if not any(other is not one and issubclass(other, one) for other in kin)]
    return bases[0] if len(bases) == 1 else type(part.__name__, tuple(bases), {})


def make_backend(device: torch.device, settings: Settings, recorder: Recorder, pools: Any) -> Backend:
    if device.type == "cuda":
        return CudaStreams(device, settings.delay, recorder.now, pools)
    return CpuQueues(settings.seed, settings.delay, recorder.now)


class Parts:
    def __init__(self, settings: Settings, model: Model, recorder: Recorder, classes: dict[type, type]):
        def build(part: type[T], *args: Any) -> T:
            return combine(part, [classes[part], *mixins])(*args)

        network = model.network
        mixins = [*storage.mixins(settings, network), *windows.mixins(network)]
        device = network.device
        pages = allocate_pools(settings, network, recorder)
        width = min(settings.device_blocks, -(-network.max_positions // settings.block_size))
        tables = torch.zeros(settings.max_batch, width, dtype=torch.int64, device=device)
        backend = make_backend(device, settings, recorder, pages)

        self.streams = build(Streams, backend, device, recorder)
        self.cache = build(Cache, pages, tables, self.streams, recorder)
        self.fences = build(Fences, self.streams)
        self.transfers = build(Transfers, self.cache, self.fences)
        self.tiers = build(Tiers, settings, self.transfers, recorder)
        self.manager = build(CacheManager, settings, self.tiers, self.transfers, recorder)
        self.scheduler = build(Scheduler, settings, self.manager, recorder)
        self.runner = build(Runner, settings, network, self.cache, self.fences)
        self.storage = storage.attach(self.scheduler, model.name, network, build)
