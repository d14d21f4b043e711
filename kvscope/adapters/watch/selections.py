"""Which addresses an operation names: a strided view, and what indexing picks from one."""

from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, NamedTuple, Self

import numpy as np
import torch

Frozen = tuple[Any, ...]


class Selection(NamedTuple):
    """Element `i` lies at `address + i . strides + offsets[i]`, all in bytes.

    `offsets` has length 1 wherever it does not vary, so a selection of whole blocks stays small.
    """

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offsets: np.ndarray | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        size = tensor.element_size()
        return cls(tensor.data_ptr(), size, tuple(tensor.shape), tuple([s * size for s in tensor.stride()]))

    @property
    def span(self) -> tuple[int, int]:
        """The first byte and the one after the last."""
        if 0 in self.shape:
            return 0, 0
        reach = sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        low, high = (0, 0) if self.offsets is None else (int(self.offsets.min()), int(self.offsets.max()))
        return self.address + low, self.address + high + reach + self.itemsize

    def meets(self, other: "Selection") -> bool:
        (start, stop), (low, high) = self.span, other.span
        return start < high and low < stop

    def squeezed(self) -> "Selection":
        kept = [dim for dim, size in enumerate(self.shape) if size != 1]
        offsets = self.offsets
        if offsets is not None:
            offsets = offsets.reshape([offsets.shape[dim] for dim in kept])
        shape, strides = (tuple(values[dim] for dim in kept) for values in (self.shape, self.strides))
        return Selection(self.address, self.itemsize, shape, strides, offsets)


def aligned(source: Selection, target: Selection) -> tuple[Selection, Selection] | None:
    """The two sides of a copy with one shape, or None if their elements do not pair up."""
    if source.squeezed().shape == target.squeezed().shape:
        return source.squeezed(), target.squeezed()
    added = len(target.shape) - len(source.shape)
    shape, strides = (1,) * added + source.shape, (0,) * added + source.strides
    if added < 0 or any(ours not in (1, theirs) for ours, theirs in zip(shape, target.shape, strict=True)):
        return None
    strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
    offsets = None if source.offsets is None else source.offsets[(None,) * added]
    return Selection(source.address, source.itemsize, target.shape, strides, offsets), target


def narrowing(whole: Selection, part: Selection) -> Callable[[Selection], Selection] | None:
    """What takes the same part of any selection shaped as the dense `whole`. None for a reshaped part."""
    whole = whole.squeezed()
    starts, rest = {}, part.address - whole.address
    for dim in sorted(range(len(whole.shape)), key=lambda dim: -whole.strides[dim]):
        starts[dim], rest = divmod(rest, whole.strides[dim])
    dims: list[int | None] = []  # for each axis of the part, that of the whole
    cuts = [slice(starts[dim], starts[dim] + 1) for dim in range(len(starts))]
    for size, stride in zip(part.shape, part.strides, strict=True):
        if size == 1 or not stride:
            dims.append(None)
            continue
        dim = whole.strides.index(stride) if stride in whole.strides else -1
        if dim < 0 or dim in dims or starts[dim] + size > whole.shape[dim]:
            return None
        dims.append(dim)
        cuts[dim] = slice(starts[dim], starts[dim] + size)

    def narrow(source: Selection) -> Selection:
        address, itemsize, _, strides, offsets = source.squeezed()
        if offsets is not None:
            offsets = np.broadcast_to(offsets, whole.shape)[(*cuts, None)]
            kept = [dim for dim in dims if dim is not None]
            offsets = _thin(np.moveaxis(offsets, kept, range(len(kept))))
            sizes = iter(offsets.shape)
            offsets = offsets.reshape([1 if dim is None else next(sizes) for dim in dims])
        address += sum(start * strides[dim] for dim, start in starts.items())
        steps = tuple(0 if dim is None else strides[dim] for dim in dims)
        return Selection(address, itemsize, part.shape, steps, offsets)

    return narrow


def indexed(view: Selection, indices: Sequence[np.ndarray | None]) -> Selection:
    """`view[indices]`, where None stands for `:`."""
    arrays: dict[int, np.ndarray] = {}
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
            continue
        for part in index.nonzero() if index.dtype in (np.bool_, np.uint8) else (index,):
            arrays[dim] = _steps(view, dim, part)
            dim += 1
    if not arrays:
        return view
    joint = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    offsets = np.asarray(sum(map(_thin, arrays.values())))
    rest = [dim for dim in range(len(view.shape)) if dim not in arrays]
    # The indexed axes give way to the indices' own, which go first unless those axes were neighbours.
    at = min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0
    shape, strides = [view.shape[dim] for dim in rest], [view.strides[dim] for dim in rest]
    shape[at:at], strides[at:at] = joint, [0] * len(joint)
    offsets = offsets.reshape((1,) * at + offsets.shape + (1,) * (len(rest) - at))
    return Selection(view.address, view.itemsize, tuple(shape), tuple(strides), offsets)


def along(dim: int, view: Selection, indices: Sequence[np.ndarray]) -> Selection:
    """As `index_select` and `index_copy_` pick."""
    return indexed(view, [*[None] * (dim % len(view.shape)), indices[0].reshape(-1)])


def gathered(dim: int, view: Selection, indices: Sequence[np.ndarray]) -> Selection:
    """As `gather` and `scatter_` pick."""
    index, dim = np.atleast_1d(indices[0]), dim % len(view.shape)
    strides = tuple(0 if number == dim else stride for number, stride in enumerate(view.strides))
    return Selection(view.address, view.itemsize, index.shape, strides, _thin(_steps(view, dim, index)))


def flat(view: Selection, indices: Sequence[np.ndarray]) -> Selection:
    """As `take` and `put_` pick."""
    size = int(np.prod(view.shape))
    index = _steps(Selection(0, 1, (size,), (1,)), 0, indices[0])
    return indexed(view, np.unravel_index(index, view.shape))


def masked(view: Selection, indices: Sequence[np.ndarray]) -> Selection:
    """Where a mask, broadcast to the view, is true."""
    mask = _thin(indices[0])[(None,) * (len(view.shape) - indices[0].ndim)]
    mask = np.asarray(mask.any(tuple(dim for dim, n in enumerate(view.shape) if n == 1), keepdims=True))
    if mask.size == 1:
        return view if mask.all() else view._replace(shape=(0,), strides=(0,))
    varying = zip(mask.nonzero(), mask.shape, strict=True)
    return indexed(view, [index if size > 1 else None for index, size in varying])


def freeze(indices: Sequence[np.ndarray | None]) -> Frozen:
    """Indices as a cache's key."""
    return tuple(
        None if index is None else ((thin := _thin(index)).tobytes(), thin.dtype, thin.shape, index.shape)
        for index in indices
    )


def thaw(frozen: Frozen) -> list[np.ndarray | None]:
    return [item and np.broadcast_to(np.frombuffer(*item[:2]).reshape(item[2]), item[3]) for item in frozen]


def _steps(view: Selection, dim: int, index: np.ndarray) -> np.ndarray:
    size, thin = view.shape[dim], _thin(index).astype(np.int64)
    if thin.size and not -size <= thin.min() <= thin.max() < size:
        raise IndexError(f"an index lies outside an axis of size {size}")
    return np.broadcast_to(thin % max(size, 1) * view.strides[dim], index.shape)


def _thin(array: np.ndarray) -> np.ndarray:
    """Undo broadcasting."""
    if 0 not in array.strides:
        return array
    return np.asarray(array[tuple(slice(None if stride else 1) for stride in array.strides)])
