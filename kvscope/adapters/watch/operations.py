"""What a torch operation does to the pools, worked out from its schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from kvscope.adapters.watch import selections
from kvscope.adapters.watch.cells import Region
from kvscope.adapters.watch.selections import Selection

_PUTS = {"index_put_", "_index_put_impl_"}
_INDEXED = {"index", "_unsafe_index", *_PUTS}
_ALONG = {"index_select", "index_copy_", "index_add_", "index_fill_", "index_reduce_"}
_GATHERED = {"gather", "scatter_", "scatter_add_", "scatter_reduce_"}
_MASKED = {"masked_fill_", "masked_scatter_", "masked_select"}
_FILLS = {"zero_", "fill_", "index_fill_", "masked_fill_", "_foreach_zero_"}
_SHAPE_ONLY = {"set_", "resize_", "record_stream", "is_pinned", "is_same_size", "is_set_to", "_unsafe_view"}
LIFTS = {"index", "index_select", "gather", "clone", "_to_copy"}
"""These return the very elements that they read."""
_MOVES = {"copy_", "index_copy_", "scatter_", *_PUTS, *LIFTS}
TO_HOST = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
"""On a GPU, these read their arguments and then block the host."""

_bind = cache(partial)  # equal picks are then one object, and so one key


class Snapshot(NamedTuple):
    """An index tensor as its operation found it. `values` must not be looked at before `ready()`."""

    values: np.ndarray
    ready: Callable[[], bool] = lambda: True


class Declared(NamedTuple):
    """How a kernel's index tensor names slots."""

    blocks: bool
    layer: int | None


@dataclass
class Touch:
    """One argument of an operation, and the index tensors that narrow it."""

    writes: bool
    view: Selection | str  # a string names a whole pool
    indices: Sequence[torch.Tensor | None] = ()
    pick: Callable[[Selection, Any], Selection] | Declared | None = None
    snapshots: Sequence[Snapshot | None] = ()

    @property
    def values(self) -> list[Any]:
        return [snapshot and snapshot.values for snapshot in self.snapshots]


@dataclass
class Work:
    at: str
    touches: list[Touch] = field(default_factory=list)
    moves: list[tuple[Touch, Touch]] = field(default_factory=list)  # sources and their targets
    anonymous: bool = False  # not any request's KV, even inside `with w.request(...)`
    staged: bool = False  # its sources were read before, into a temporary
    open: bool = False  # what it read may yet turn out to be the source of a copy

    @property
    def all(self) -> list[Touch]:
        return [*self.touches, *(touch for move in self.moves for touch in move)]


class Schema(NamedTuple):
    name: str
    names: tuple[str, ...]
    writes: dict[str, bool]  # for each argument whose elements it touches
    builtin: bool
    composite: bool


@dataclass
class Call:
    """A torch operation or, without a schema, a Triton launch."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    schema: Schema | None
    bound: dict[str, Any]
    tensors: list[torch.Tensor]
    pools: dict[int, list[Region]]  # by the id of each tensor that reaches any

    @property
    def name(self) -> str:
        """That of one of torch's own operations, or else empty."""
        return self.schema.name if self.schema and self.schema.builtin else ""

    @property
    def written(self) -> list[torch.Tensor]:
        """The tensors that it may change."""
        if not (self.schema and self.schema.builtin):
            return self.tensors
        return tensors_in([self.bound.get(name) for name, writes in self.schema.writes.items() if writes])

    @property
    def gathers_on_host(self) -> bool:
        """Whether it copies a strided part of a host pool to the device.

        CUDA copies only contiguous memory. So torch first gathers the source on the CPU, during the call,
        whatever the stream has been told to wait for.
        """
        if self.name not in ("copy_", "_to_copy"):
            return False
        target, source = self.args[0], self.args[self.name == "copy_"]
        if not any(region.host for region in self.regions(source)):
            return False
        if self.name == "copy_" and any(region.host for region in self.regions(target)):
            return False
        if (self.bound.get("dtype") or target.dtype) != source.dtype:  # a blocking copy converts there too
            return not (source.is_contiguous() and self.bound.get("non_blocking"))
        alike = (source.shape, source.stride()) == (target.shape, target.stride())
        return not (source.is_contiguous() or (alike and _is_dense(source)))

    @property
    def scatters_on_host(self) -> bool:
        """Whether it copies from the device into a strided part of a host pool.

        torch goes by way of a buffer that is not pinned, so the host waits even with `non_blocking`.
        """
        if self.name != "copy_":
            return False
        target, source = self.args[:2]
        on_host = [any(region.host for region in self.regions(side)) for side in (target, source)]
        alike = (source.shape, source.stride()) == (target.shape, target.stride())
        return on_host == [True, False] and not (target.is_contiguous() or (alike and _is_dense(target)))

    def regions(self, tensor: torch.Tensor) -> list[Region]:
        return self.pools.get(id(tensor), [])

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it fills its memory without gaps, in any order of its axes."""
    start, stop = Selection.of(tensor).span
    return stop - start == tensor.nbytes


@cache
def schema_of(func: Any) -> Schema:
    namespace, _, name = func._schema.name.partition("::")
    builtin = namespace in ("aten", "prims")
    shape_only = name in _SHAPE_ONLY or name.startswith(("new_", "sym_")) or name.endswith("_like")
    writes = {}
    if not (builtin and (shape_only or torch.Tag.inplace_view in func.tags)) and namespace != "prim":
        for argument in func._schema.arguments:
            alias = argument.alias_info
            if "Tensor" in str(argument.type) and (alias is None or alias.is_write):  # or it is viewed
                writes[argument.name] = alias is not None
    composite = namespace == "aten" and func.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    names = tuple(argument.name for argument in func._schema.arguments)
    return Schema(name, names, writes, builtin, composite)


def tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(base := getattr(value, "base", None), torch.Tensor):  # Triton's wrappers
            found.append(base)
    return found


def plan(schema: Schema, bound: dict[str, Any], pooled: Callable[[torch.Tensor], Any], at: str) -> Work:
    touches = []
    for name, writes in schema.writes.items():
        for tensor in filter(pooled, tensors_in([bound.get(name)])):
            narrowed = name == schema.names[0] and tensor.ndim
            touches.append(Touch(writes, Selection.of(tensor), *(_pick(schema, bound) if narrowed else ())))
    if len(touches) == 2 and touches[0].writes != touches[1].writes and is_move(schema, bound):
        source, target = sorted(touches, key=lambda touch: touch.writes)
        return Work(at, moves=[(source, target)])
    scalar = schema.name in _PUTS and bound["values"].numel() == 1
    return Work(at, touches, anonymous=schema.name in _FILLS or scalar)


def is_move(schema: Schema, bound: dict[str, Any]) -> bool:
    """Whether it puts elements, unchanged, in another place."""
    return schema.builtin and schema.name in _MOVES and not (bound.get("accumulate") or bound.get("reduce"))


def _pick(schema: Schema, bound: dict[str, Any]) -> tuple[Any, ...]:
    name = schema.name if schema.builtin else ""
    if name in _INDEXED:
        return bound["indices"], selections.indexed
    if name in _ALONG:
        return [bound["index"]], _bind(selections.along, bound["dim"])
    if name in _GATHERED:
        return [bound["index"]], _bind(selections.gathered, bound["dim"])
    if name in _MASKED:
        return [bound["mask"]], selections.masked
    if name in ("take", "put_"):
        return [bound["index"]], selections.flat
    if name == "embedding":
        return [bound["indices"]], selections.indexed
    return ()


def as_tensor(numbers: Any) -> torch.Tensor:
    """Under a default device, a list would be sent to the GPU, and that syncs."""
    return numbers if isinstance(numbers, torch.Tensor) else torch.as_tensor(numbers, device="cpu")


def thinned(tensor: torch.Tensor) -> torch.Tensor:
    """An index tensor without its expanded axes, which can make it as large as the data."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """A clone whose expanded axes take no room."""
    thin = thinned(tensor)
    return thin.clone() if thin is tensor else thin.clone().expand(tensor.shape)


def snapshot_now(tensor: torch.Tensor) -> Snapshot:
    return Snapshot(copied(tensor).numpy())  # `numpy()` of the user's own would forbid resizing it
