"""Building an engine's parts, each of which a subclass can stand in for."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from kvscope.engine.blocks import DEVICE, HOST
from kvscope.engine.cache import Cache
from kvscope.engine.cuda import CudaStreams
from kvscope.engine.fences import Fences
from kvscope.engine.manager import CacheManager
from kvscope.engine.models import Llama
from kvscope.engine.queues import CpuQueues
from kvscope.engine.runner import Runner
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.settings import Settings
from kvscope.engine.streams import Backend, Streams
from kvscope.engine.tiers import Tiers
from kvscope.engine.transfers import Transfers
from kvscope.kernels.checks import check_pages
from kvscope.kernels.launch import has_triton
from kvscope.kernels.pages import Pages
from kvscope.layouts import named_layout
from kvscope.log import digests, events
from kvscope.trace import Recorder

PARTS = (Streams, Cache, Fences, Transfers, Tiers, CacheManager, Scheduler, Runner)
T = TypeVar("T")


def choose_device(name: str | torch.device | None) -> torch.device:
    usable = torch.cuda.is_available() and has_triton()
    kind = str(name or ("cuda" if usable else "cpu"))
    if kind == "cpu":
        return torch.device(kind)
    if not re.fullmatch(r"cuda(:\d+)?", kind):
        raise ValueError(f'device={kind!r} is not supported; use "cpu" or "cuda"')
    if not usable:
        raise ValueError(f'device={kind!r} needs a CUDA GPU and Triton, and one is missing; use device="cpu"')
    index = int(kind.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise ValueError(f"device={kind!r} does not exist: the last is cuda:{torch.cuda.device_count() - 1}")
    return torch.device("cuda", index)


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


class Parts:
    def __init__(self, settings: Settings, network: Llama, recorder: Recorder, classes: dict[type, type]):
        def build(part: type[T], *args: Any) -> T:
            return classes[part](*args)

        device = network.device
        pages = {DEVICE: _allocate(DEVICE, settings, network, recorder)}
        if settings.host_blocks:
            pages[HOST] = _allocate(HOST, settings, network, recorder)
        width = min(settings.device_blocks, -(-network.max_positions // settings.block_size))
        tables = torch.zeros(settings.max_batch, width, dtype=torch.int64, device=device)
        backend: Backend
        if device.type == "cuda":
            backend = CudaStreams(device, settings.delay, recorder.now, pages)
        else:
            backend = CpuQueues(settings.seed, settings.delay, recorder.now)

        self.streams = build(Streams, backend, device, recorder)
        self.cache = build(Cache, pages, tables, self.streams, recorder)
        self.fences = build(Fences, self.streams)
        self.transfers = build(Transfers, self.cache, self.fences)
        self.tiers = build(Tiers, settings, self.transfers, recorder)
        self.manager = build(CacheManager, settings, self.tiers, self.transfers, recorder)
        self.scheduler = build(Scheduler, settings, self.manager, recorder)
        self.runner = build(Runner, settings, network, self.cache, self.fences)


def _allocate(pool: str, settings: Settings, network: Llama, recorder: Recorder) -> Pages:
    on_host = pool == HOST
    blocks = settings.host_blocks if on_host else settings.device_blocks
    layout = named_layout(
        settings.host_layout if on_host else settings.layout,
        layers=network.layers,
        blocks=blocks,
        block_size=settings.block_size,
        heads=network.kv_heads,
        head_dim=network.head_dim,
        dtype=settings.dtype,
    )
    try:
        device = torch.device("cpu") if on_host else network.device
        pages = Pages.allocate(layout, device, pinned=on_host and network.device.type == "cuda")
    except RuntimeError as error:
        size = f"{layout.nbytes / 2**30:,.1f} GiB"
        raise MemoryError(f"{pool}_blocks={blocks:,} needs {size}, which could not be allocated") from error
    check_pages("host_layout" if on_host else "layout", pages)
    layers, heads = list(range(network.layers)), list(range(network.kv_heads))
    scheme = digests.SCHEME if settings.digests else None
    recorder.emit(
        events.Pool(pool, blocks, settings.block_size, pool, layers, heads, layout=layout, digest=scheme)
    )
    return pages
