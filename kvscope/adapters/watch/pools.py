"""The user's tensors and what they say of their layouts, as regions of memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import torch

from kvscope.adapters.watch.cells import DIM, HEAD, LAYER, SLOT, Digit, Region
from kvscope.adapters.watch.selections import Selection
from kvscope.layouts import AXES, Axis, Layout
from kvscope.layouts.catalog import ALIASES, CATALOG
from kvscope.layouts.identification import identify
from kvscope.layouts.named import positive
from kvscope.log import events as ev

_NAMES = (*AXES, "slot")


@dataclass(frozen=True)
class Pool:
    event: ev.Pool
    regions: list[Region]


def describe(
    name: str, given: Any, layout: Any, host: bool, sink: Sequence[int], sizes: dict[str, int]
) -> Pool:
    """`given` is a tensor, a list with one a layer, a (K, V) pair of either, or a list of such pairs."""
    # Aliases, so that it shows if the program lets go of a pool, or points it at other memory.
    tensors = [(layer, half, tensor.detach()) for layer, half, tensor in _tensors(given)]
    if not tensors:
        raise ValueError("it has no tensors")
    layered = isinstance(given, list) or (isinstance(given, tuple) and isinstance(given[0], list))
    regions, shapes, widths = [], set(), dict[int, int]()
    for layer, half, tensor in sorted(tensors, key=lambda entry: entry[1] or 0):
        own = layout[half] if isinstance(layout, tuple) and half is not None else layout
        for kv, start, axes in _parts(tensor, own, half, layered, sizes):
            size = {axis: prod(a.size for a in axes if a.name == axis) for axis in _NAMES}
            block_size = _block_size(size, sizes.get("block_size"))
            layers = 1 + max(entry[0] for entry in tensors) if layered else size["layer"]
            slots = size["block"] * size["token"] * size["slot"]
            shapes.add((-(-slots // block_size), block_size, layers, size["head"]))
            width = size["kv"] * size["dim"]
            if widths.setdefault(kv, width) != width:
                raise ValueError("its layers differ in size; give each kind a pool of its own")
            origin = (0, layer, 0, widths[0] if kv else 0)
            digits = _digits(axes, size, tensor.element_size())
            regions.append(Region(name, host, tensor, tensor.data_ptr() + start, digits, origin))
            if regions[-1].stop > Selection.of(tensor).span[1]:
                raise ValueError(
                    f"its layout reaches past the end of a tensor of shape {tuple(tensor.shape)}"
                )
    if len(shapes) > 1:
        raise ValueError(f"its tensors differ in (blocks, block size, layers, heads): {sorted(shapes)}")
    blocks, block_size, layers, heads = shapes.pop()
    width = sum(widths.values())
    limits = ev.MAX_BLOCKS, ev.MAX_BLOCK_SIZE, ev.MAX_IDS, ev.MAX_IDS, ev.MAX_BLOCK_SIZE
    nouns = "blocks", "tokens a block", "layers", "heads", "elements a head"
    for noun, number, most in zip(nouns, (blocks, block_size, layers, heads, width), limits, strict=True):
        if number > most:
            raise ValueError(f"it has {number:,} {noun}, and a trace holds at most {most:,}")
    event = ev.Pool(name, blocks, block_size, "host" if host else "device", [*range(layers)], [*range(heads)])
    event.sink, event.width, event.filled = [int(block) for block in sink], width, True
    event.layout = _shown(layout, tensors[0][2] if len({t.stride() for _, _, t in tensors}) == 1 else None)
    return Pool(event, regions)


def tensors_of(given: Any) -> list[torch.Tensor]:
    return [tensor for _, _, tensor in _tensors(given)]


def _tensors(given: Any, layer: int = 0, half: int | None = None) -> Iterator[tuple[int, int | None, Any]]:
    if isinstance(given, torch.Tensor):
        if not given.numel() or given.device.type not in ("cpu", "cuda"):
            raise ValueError(f"a tensor of shape {tuple(given.shape)} on {given.device} cannot be watched")
        yield layer, half, given
    elif isinstance(given, list):
        for number, item in enumerate(given):
            if isinstance(item, list):
                raise TypeError("a list has one entry a layer; give keys and values as a tuple (K, V)")
            yield from _tensors(item, number, half)
    elif isinstance(given, tuple) and len(given) == 2 and half is None:
        for number, item in enumerate(given):
            yield from _tensors(item, layer, number)
    else:
        raise TypeError(
            f"expected a tensor, a list with one a layer, or a tuple (K, V), not this {type(given).__name__}"
        )


def _parts(
    tensor: torch.Tensor, layout: Any, half: int | None, layered: bool, sizes: dict[str, int]
) -> Iterator[tuple[int, int, list[Axis]]]:
    """Keys and values, or both at once: which they are, where they start, and their axes."""
    alone = half is not None
    if not isinstance(layout, str | Layout):
        raise TypeError(f"a layout is axis names, a layout's name or a Layout, not {layout!r}")
    if isinstance(layout, Layout):
        if layout.itemsize != tensor.element_size():
            raise ValueError(f"its layout is of {layout.dtype}, and its tensor of {tensor.dtype}")
    elif ALIASES.get(layout, layout) in CATALOG:
        layout, alone = _fitted(tensor, ALIASES.get(layout, layout), half, sizes)
    else:
        axes = _named(tensor, layout)
        for name, given in ("kv", alone), ("layer", layered):
            if given and any(axis.name == name for axis in axes):
                raise ValueError(f"a tuple is (K, V) and a list is layers, so no {name!r} axis can be left")
        yield half or 0, 0, axes
        return
    split = len(layout.parts) > 1
    dropped = {"kv"} if alone or split else set()
    dropped |= {"layer"} if layered else set()
    for kv in (half or 0,) if alone else range(len(layout.parts)):
        start = 0 if alone else layout.along("kv", kv)
        yield kv, start, [axis for axis in layout.axes_of(kv) if axis.name not in dropped]


def _named(tensor: torch.Tensor, text: str) -> list[Axis]:
    names = text.replace(",", " ").split()
    if unknown := [name for name in names if name not in _NAMES]:
        raise ValueError(
            f"{unknown[0]!r} is neither an axis ({', '.join(_NAMES)}) nor a layout in kvscope.layouts.CATALOG"
        )
    if len(names) != tensor.ndim:
        raise ValueError(f"{text!r} names {len(names)} axes, and its tensor has shape {tuple(tensor.shape)}")
    if ("slot" in names) == ("block" in names) or {"slot", "token"} <= set(names):
        raise ValueError(f"{text!r} must name either `block` (and `token`), or `slot`")
    view = Selection.of(tensor)
    return [Axis(*axis) for axis in zip(names, view.shape, view.strides, strict=True)]


def _fitted(tensor: torch.Tensor, name: str, half: int | None, sizes: dict[str, Any]) -> tuple[Layout, bool]:
    """A named layout with this tensor's sizes, and whether the tensor holds only keys or only values."""
    found = identify(tensor, **{size: value for size, value in sizes.items() if size != "layers"})
    fits = [fit for fit in (*found, *found.unlikely) if fit.name == name]
    whole = [fit for fit in fits if "2" in fit.view.replace("*", " ").split()]
    if half is None:
        fits = whole or fits
    else:
        own = [f"B {order}" for order in CATALOG[name].parts.values()][half : half + 1]
        fits = [fit for fit in fits if fit.view in own] or [fit for fit in fits if fit not in whole]
    layouts = {fit.layout(**sizes) for fit in fits}
    if len(layouts) != 1:
        how = "in several ways; give block_size= or heads=" if layouts else f"in no way. {found}"
        raise ValueError(f"{name} fits its tensor {how}")
    return layouts.pop(), half is not None or (
        not whole and "2" in CATALOG[name].symbols and "/32" not in fits[0].view
    )


def _block_size(size: dict[str, int], given: int | None) -> int:
    if size["slot"] > 1:
        return 1 if given is None else positive("block_size", given)
    if given not in (None, size["token"]):
        raise ValueError(f"block_size is {given}, but a block of its tensor has {size['token']} tokens")
    return size["token"]


def _digits(axes: list[Axis], size: dict[str, int], itemsize: int) -> tuple[Digit, ...]:
    coordinates = {"layer": LAYER, "head": HEAD, "kv": DIM, "dim": DIM}
    weights = {"block": size["token"], "kv": size["dim"]}
    digits = []
    for axis in reversed(axes):
        weight = weights.get(axis.name, 1)
        weights[axis.name] = weight * axis.size
        if axis.size > 1:
            digits.append(Digit(axis.stride, axis.size, coordinates.get(axis.name, SLOT), weight))
    digits = [*sorted(digits, reverse=True), Digit(itemsize, 1, DIM, 0)]
    reach = 0
    for inner, outer in pairwise(reversed(digits)):
        reach += (inner.size - 1) * inner.stride
        if outer.stride < reach + itemsize:
            raise ValueError("its elements overlap in memory")
    return tuple(digits)


def _shown(layout: Any, tensor: torch.Tensor | None) -> Layout | str | None:
    """What the trace says of the layout, for the views. `tensor` stands for all, if they are alike."""
    if isinstance(layout, tuple):
        return None
    if isinstance(layout, Layout) or tensor is None or "block" not in layout.split():
        return layout
    axes = (axis for axis in _named(tensor, layout) if axis.stride)
    return Layout(layout, str(tensor.dtype).removeprefix("torch."), tensor.element_size(), tuple(axes))
