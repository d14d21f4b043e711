"""Give a named layout its sizes."""

from kvscope.layouts.catalog import CATALOG
from kvscope.layouts.layout import Axis, Layout

ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
_NAMES = {
    "L": "layer",
    "2": "kv",
    "B": "block",
    "N": "token",
    "H": "head",
    "D": "dim",
    "D/x": "dim",
    "x": "dim",
}


def named_layout(
    name: str, *, layers: int, blocks: int, block_size: int, heads: int, head_dim: int, dtype: str
) -> Layout:
    """A dense pool of these sizes in the memory order called `name`."""
    if name not in CATALOG:
        raise ValueError(f"unknown layout {name!r}; choose from {', '.join(CATALOG)}")
    if dtype not in ITEMSIZES:
        raise ValueError(f"unsupported dtype {dtype!r}; choose from {', '.join(ITEMSIZES)}")
    family, itemsize = CATALOG[name], ITEMSIZES[dtype]
    sizes = {"L": layers, "2": 2, "B": blocks, "N": block_size, "H": heads, "D": head_dim}
    for symbol, size in sizes.items():
        if size < 1:
            raise ValueError(f"the {_NAMES[symbol]} axis needs a size of at least 1, got {size}")
    x = 16 // itemsize
    if family.parts and head_dim % x:
        raise ValueError(f"{name} in {dtype} needs a head_dim that is a multiple of {x}, got {head_dim}")
    sizes |= {"x": x, "D/x": head_dim // x}

    def dense(order: str, stride: int, part: str | None = None) -> list[Axis]:
        axes: list[Axis] = []
        for symbol in reversed(order.split()):
            axes.insert(0, Axis(_NAMES[symbol], sizes[symbol], stride, part))
            stride *= sizes[symbol]
        return axes

    inner = [axis for part, order in family.parts.items() for axis in dense(order, itemsize, part)]
    outer = dense(family.order, inner[0].size * inner[0].stride if inner else itemsize)
    return Layout(name, dtype, itemsize, (*outer, *inner))
