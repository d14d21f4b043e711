"""Sending each layer's kernels to the pool that stores it."""

import torch

from kvscope.engine.blocks import DEVICE, WINDOW
from kvscope.engine.cache import Cache
from kvscope.engine.streams import COMPUTE, Streams
from kvscope.engine.windows.split import WindowPages
from kvscope.kernels.pages import Pages
from kvscope.trace import Recorder


class WindowCache(Cache):
    def __init__(self, pages: dict[str, Pages], tables: torch.Tensor, streams: Streams, recorder: Recorder):
        super().__init__(pages, tables, streams, recorder)
        window_pages = pages[WINDOW]
        assert isinstance(window_pages, WindowPages)
        self.windows = window_pages.windows
        pools = [WINDOW if window else DEVICE for window in self.windows]
        self._homes = [(pool, pools[:layer].count(pool)) for layer, pool in enumerate(pools)]
        with streams.backend.on(COMPUTE):  # compute would not wait for zeros written on another stream
            self.pool_tables[WINDOW] = torch.zeros_like(tables)

    def home(self, layer: int) -> tuple[str, int]:
        return self._homes[layer]
