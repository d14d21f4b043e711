"""The layouts that have names. N is the token within a block, H the head and D the head's dimension."""

from kvscope.layouts.layout import Axis, Layout

ORDERS = {
    "NHD": ("layer", "kv", "block", "token", "head", "dim"),
    "HND": ("layer", "kv", "block", "head", "token", "dim"),
}

ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2}


def named_layout(
    name: str, *, layers: int, blocks: int, block_size: int, heads: int, head_dim: int, dtype: str
) -> Layout:
    """A dense pool of these sizes in the memory order called `name`."""
    if name not in ORDERS:
        raise ValueError(f"unknown layout {name!r}; choose from {', '.join(ORDERS)}")
    if dtype not in ITEMSIZES:
        raise ValueError(f"unsupported dtype {dtype!r}; choose from {', '.join(ITEMSIZES)}")
    sizes = {"layer": layers, "kv": 2, "block": blocks, "token": block_size, "head": heads, "dim": head_dim}
    axes: list[Axis] = []
    stride = ITEMSIZES[dtype]
    for axis in reversed(ORDERS[name]):
        if sizes[axis] < 1:
            raise ValueError(f"the {axis} axis needs a size of at least 1, got {sizes[axis]}")
        axes.insert(0, Axis(axis, sizes[axis], stride))
        stride *= sizes[axis]
    return Layout(name, dtype, ITEMSIZES[dtype], tuple(axes))
