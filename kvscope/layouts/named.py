"""Give a named layout its sizes."""

from operator import index
from typing import Any

from kvscope.layouts.catalog import ALIASES, CATALOG
from kvscope.layouts.layout import Axis, Layout

ITEMSIZES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int8", "uint8"), 1),
}
PACK_BYTES = 16
SIZES = {"L": "layers", "B": "blocks", "N": "block_size", "H": "heads", "D": "head_dim", "G": "head_groups"}
"""The argument that gives each symbol's size."""

_AXES = {"L": "layer", "2": "kv", "B": "block", "N": "token", "D": "dim", **dict.fromkeys("HGg", "head")}


def named_layout(
    name: str,
    *,
    layers: int,
    blocks: int,
    block_size: int,
    heads: int = 1,
    head_dim: int,
    dtype: Any,
    head_groups: int = 1,
) -> Layout:
    """A dense pool of these sizes in the memory order called `name`. For MLA, `head_dim` is a row's width."""
    if ALIASES.get(name, name) not in CATALOG:
        raise ValueError(f"unknown layout {name!r}; choose from {', '.join(CATALOG)}")
    name, dtype = ALIASES.get(name, name), dtype_name(dtype)
    family, itemsize = CATALOG[name], ITEMSIZES[dtype]
    given = zip(SIZES, (layers, blocks, block_size, heads, head_dim, head_groups), strict=True)
    sizes = {symbol: positive(SIZES[symbol], size) for symbol, size in given}
    if family.itemsize not in (None, itemsize):
        raise ValueError(f"{name} needs a dtype of {family.itemsize} byte, got {dtype}")
    if heads > 1 and not {"H", "G"} & set(family.symbols):
        raise ValueError(f"{name} has no head axis, so heads must be 1, got {heads}")
    if heads % head_groups:
        raise ValueError(f"head_groups={head_groups} does not divide heads={heads}")
    sizes |= {"2": 2, "g": sizes["H"] // sizes["G"]}

    def dense(order: str, stride: int, part: str | None = None) -> list[Axis]:
        axes: list[Axis] = []
        for symbol in reversed(order.split()):
            size, by = sizes[symbol[0]], divisor(symbol, itemsize)
            if size % by:
                raise ValueError(
                    f"{name} in {dtype} needs a {SIZES[symbol[0]]} divisible by {by}, got {size}"
                )
            axes.insert(0, Axis(_AXES[symbol[0]], by if "%" in symbol else size // by, stride, part))
            stride *= axes[0].size
        return axes

    parts = [dense(order, itemsize, part) for part, order in family.parts.items()]
    spans = [axes[0].size * axes[0].stride for axes in parts] or [itemsize]
    if parts and family.order.endswith("2"):  # one part follows the other, and they may differ in length
        shared = [*dense(family.order[:-1], sum(spans)), Axis("kv", 2, spans[0])]
    else:
        shared = dense(family.order, spans[0])
    return Layout(name, dtype, itemsize, (*shared, *(axis for axes in parts for axis in axes)))


def divisor(symbol: str, itemsize: int) -> int:
    """What follows the `/` or `%` of a symbol, and 1 for a whole axis."""
    return PACK_BYTES // itemsize if symbol.endswith("x") else int(symbol[2:] or 1)


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of torch's or numpy's, or of one given as text."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in ITEMSIZES:
        raise ValueError(f"unsupported dtype {name!r}; choose from {', '.join(ITEMSIZES)}")
    return name


def positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return index(value)
