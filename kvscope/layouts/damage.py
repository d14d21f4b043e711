"""Which tokens of a block a wrong layout harms. Both layouts must have the same sizes, blocks apart."""

import numpy as np

from kvscope.layouts.layout import AXES, Layout

_MOST_ELEMENTS = 1 << 24


def moved_axes(writer: Layout, reader: Layout) -> list[str]:
    """The axes along which the layouts step differently. An offset is a sum over axes, so this is exact."""
    return [name for name in AXES if _moved(writer, reader, name).any()]


def misread(writer: Layout, reader: Layout) -> np.ndarray:
    """For each token of a block, whether the reader gets anything but what was written."""
    everywhere = writer.dtype != reader.dtype or bool(set(moved_axes(writer, reader)) - {"token"})
    return _moved(writer, reader, "token") | everywhere


def carried_by(writer: Layout, reader: Layout) -> np.ndarray:
    """For each token, how many of its block's tokens a copy through `reader` must take to carry all of it.

    More than a block holds means that some of its bytes lie outside what the reader takes for the block.
    """
    tokens, moved = writer.size("token"), moved_axes(writer, reader)
    if "block" in moved:
        return np.full(tokens, tokens + 1)
    # An axis on which they agree only repeats the pattern of the others.
    names: list[str] = [name for name in ("layer", "head", "dim") if name in moved]
    written, read = (_addresses(layout, names) for layout in (writer, reader))
    order = np.argsort(read, axis=None)
    found = order[np.searchsorted(read.ravel(), written, sorter=order).clip(max=read.size - 1)]
    return np.where(read.ravel()[found] == written, found // read.shape[1] + 1, tokens + 1).max(axis=1)


def _moved(writer: Layout, reader: Layout, name: str) -> np.ndarray:
    """For each index of one axis, whether the layouts give it different offsets in keys or in values."""
    moved = np.zeros(_bounded(writer.size(name)), bool)
    for kv in range(max(len(writer.parts), len(reader.parts))):
        count = min(writer.size(name, kv), reader.size(name, kv), len(moved))
        moved[:count] |= _offsets(writer, name, kv, count) != _offsets(reader, name, kv, count)
    return moved


def _offsets(layout: Layout, name: str, kv: int, count: int) -> np.ndarray:
    if any(axis.size * axis.stride >= 2**58 for axis in layout.axes):  # a sum of these must fit 64 bits
        raise ValueError(f"{layout.name} is too large to compare")
    index = np.arange(_bounded(count))
    return layout.along(name, index, kv) + np.zeros_like(index)


def _addresses(layout: Layout, names: list[str]) -> np.ndarray:
    """The offsets of block 0 as (token, element), over `kv` and the axes in `names`."""
    halves: list[np.ndarray] = []
    for kv in range(layout.size("kv")):
        offsets = _offsets(layout, "token", kv, layout.size("token"))[:, None] + layout.along("kv", kv, kv)
        for name in names:
            steps = _offsets(layout, name, kv, layout.size(name, kv))
            _bounded(offsets.size * len(steps))
            offsets = (offsets[:, :, None] + steps).reshape(len(offsets), -1)
        halves.append(offsets)
    return np.concatenate(halves, axis=1)


def _bounded(count: int) -> int:
    if count > _MOST_ELEMENTS:
        raise ValueError(
            f"these layouts are too large to compare: {count:,} offsets, of {_MOST_ELEMENTS:,} at most"
        )
    return count
