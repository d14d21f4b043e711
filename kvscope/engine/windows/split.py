"""Which layers go to the window pool, and how large that pool must be."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvscope.engine.settings import Settings
from kvscope.kernels.launch import ceil_div
from kvscope.kernels.pages import Pages

Windows = Sequence[int | None]
"""One a layer: how many positions a query sees, or None for all."""


@dataclass(frozen=True, eq=False)
class WindowPages(Pages):
    """The window pool's bytes, with the windows of the model that it was made for."""

    windows: Windows = ()


def window_layers(windows: Windows) -> list[int]:
    """The layers of the window pool. It needs a full layer beside it, whose blocks make up the tree."""
    return [layer for layer, window in enumerate(windows) if window] if None in windows else []


def widest(windows: Windows) -> int:
    """Window layers share their blocks, so the widest window decides when one can go."""
    return max(window for window in windows if window)


def span(windows: Windows, block_size: int) -> int:
    """The most blocks that one query's window can touch."""
    return ceil_div(widest(windows) - 1, block_size) + 1


def window_blocks(settings: Settings, windows: Windows) -> int:
    """By default, a window for each request of a full batch and one step's tokens, up to `device_blocks`."""
    size = settings.block_size
    ample = settings.max_batch * span(windows, size) + ceil_div(settings.max_batch_tokens, size)
    return settings.window_blocks or min(ample, settings.device_blocks)


def check_fit(settings: Settings, windows: Windows, positions: int, asked: str) -> None:
    if not window_layers(windows):
        return
    size, blocks = settings.block_size, window_blocks(settings, windows)
    needed = min(span(windows, size), ceil_div(positions, size))
    if needed > blocks:
        raise ValueError(
            f"{asked} needs {needed:,} blocks of {size} for its window of {widest(windows):,} positions, "
            f"and the window pool has {blocks:,}: raise window_blocks"
        )
