"""Allocating an engine's pools, and declaring them to the trace."""

import torch

from kvscope.engine.blocks import DEVICE, HOST
from kvscope.engine.models import Llama
from kvscope.engine.settings import Settings
from kvscope.kernels.checks import check_pages
from kvscope.kernels.pages import Pages
from kvscope.layouts import named_layout
from kvscope.log import digests, events
from kvscope.trace import Recorder


def allocate_pools(settings: Settings, network: Llama, recorder: Recorder) -> dict[str, Pages]:
    names = [DEVICE, HOST] if settings.host_blocks else [DEVICE]
    return {name: _allocate(name, settings, network, recorder) for name in names}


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
    layers, heads = list(network.layer_ids), list(range(network.kv_heads))
    scheme = digests.SCHEME if settings.digests else None
    recorder.emit(
        events.Pool(pool, blocks, settings.block_size, pool, layers, heads, layout=layout, digest=scheme)
    )
    return pages
