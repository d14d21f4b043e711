"""A second pool for sliding-window layers, whose blocks are freed behind the window. See docs/windows.md."""

from kvscope.engine.models import Llama
from kvscope.engine.windows.cache import WindowCache
from kvscope.engine.windows.manager import WindowManager, WindowScheduler
from kvscope.engine.windows.runner import WindowRunner
from kvscope.engine.windows.split import window_layers


def mixins(network: Llama) -> list[type]:
    """The subclasses of engine parts that this model needs."""
    if not window_layers(network.windows):
        return []
    return [WindowCache, WindowManager, WindowScheduler, WindowRunner]
