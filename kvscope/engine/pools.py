"""Allocating an engine's pools, and declaring them to the trace."""

import torch

from kvscope.engine.blocks import DEVICE, HOST, WINDOW, WINDOW_HOST
from kvscope.engine.models import Llama
from kvscope.engine.settings import Settings
from kvscope.engine.windows import split
from kvscope.kernels.checks import check_pages
from kvscope.kernels.pages import Pages
from kvscope.layouts import named_layout
from kvscope.log import digests, events
from kvscope.trace import Recorder


def allocate_pools(settings: Settings, network: Llama, recorder: Recorder) -> dict[str, Pages]:
    layers = list(network.layer_ids)
    windowed = [layers[layer] for layer in split.window_layers(network.windows)]
    full = [layer for layer in layers if layer not in windowed]
    wanted = [(DEVICE, settings.device_blocks, full), (HOST, settings.host_blocks, full)]
    if windowed:
        blocks = split.window_blocks(settings, network.windows)
        wanted += [(WINDOW, blocks, windowed), (WINDOW_HOST, settings.host_blocks, windowed)]
    pages = {
        name: _allocate(name, blocks, layers, settings, network, recorder)
        for name, blocks, layers in wanted
        if blocks
    }
    if windowed:
        pages[WINDOW] = split.WindowPages(pages[WINDOW].tensor, pages[WINDOW].layout, tuple(network.windows))
    return pages


def _allocate(
    pool: str, blocks: int, layers: list[int], settings: Settings, network: Llama, recorder: Recorder
) -> Pages:
    on_host = pool in (HOST, WINDOW_HOST)
    tier = HOST if on_host else DEVICE
    layout = named_layout(
        settings.host_layout if on_host else settings.layout,
        layers=len(layers),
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
        option = f"{HOST if on_host else pool}_blocks"
        raise MemoryError(f"{option}={blocks:,} needs {size}, which could not be allocated") from error
    check_pages("host_layout" if on_host else "layout", pages)
    heads = list(range(network.kv_heads))
    scheme = digests.SCHEME if settings.digests else None
    recorder.emit(
        events.Pool(pool, blocks, settings.block_size, tier, layers, heads, layout=layout, digest=scheme)
    )
    return pages
