"""From addresses to slots, layers, heads and elements, without visiting every element.

A selection is a sum of factors, one for each of its axes. While no factor carries into another's digits of
the pool's strides, coordinates add up as addresses do, so each factor is decoded by itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kvscope.adapters.watch.selections import Frozen, Selection, thaw

SLOT, LAYER, HEAD, DIM = range(4)
SOURCE_SHIFT = 32
"""The two sides of a copy share one integer for each coordinate, with the source in the upper half."""


class Digit(NamedTuple):
    """One axis of a pool's tensor. Each step along it adds `weight` to one coordinate."""

    stride: int
    size: int
    coordinate: int
    weight: int


@dataclass(frozen=True, eq=False)
class Region:
    """Memory of a pool that one set of strides describes. The last digit is the element itself."""

    pool: str
    host: bool
    tensor: Any
    address: int
    digits: tuple[Digit, ...]
    origin: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return self.digits[-1].stride

    @cached_property
    def borders(self) -> list[int]:
        """The strides at which one coordinate gives way to another, from the smallest."""
        pairs = pairwise(reversed(self.digits[:-1]))
        return [outer.stride for inner, outer in pairs if inner.coordinate != outer.coordinate]

    @property
    def stop(self) -> int:
        return self.address + self.itemsize + sum((digit.size - 1) * digit.stride for digit in self.digits)


class Patch(NamedTuple):
    """Every combination of these coordinates. Each array is sorted."""

    slots: np.ndarray
    layers: np.ndarray
    heads: np.ndarray
    dims: np.ndarray


Strided = tuple[int, np.ndarray]  # an axis: its length, and its stride on each side


def cover(region: Region, view: Selection, pick: Any, indices: Frozen) -> list[Patch]:
    """What `pick` takes of a view, in a region. Layer after layer is indexed alike, so answers are kept."""
    _, layer, _, dim = region.origin
    relative: Any = Selection(view.address - region.address, *view[1:])
    return [
        Patch(slots, layers + layer, heads, dims + dim)
        for slots, layers, heads, dims in _cover(region.digits, relative, pick, indices)
    ]


@lru_cache(64)
def _cover(digits: tuple[Digit, ...], view: Any, pick: Any, indices: Frozen) -> list[Patch]:
    selection = pick(view, thaw(indices)) if pick else view
    return resolve([Region("", False, None, 0, digits, (0, 0, 0, 0))], [selection])[0]


def resolve(regions: Sequence[Region], selections: Sequence[Selection]) -> tuple[list[Patch], int]:
    """What a selection covers of a region, or a copy's source and target of theirs; and how many elements."""
    shape, sides = selections[0].shape, list(zip(regions, selections, strict=True))
    wide = {max(selection.itemsize // region.itemsize, 1) for region, selection in sides}
    if 0 in shape or len(wide) > 1:
        return [], 0
    strides = np.array([selection.strides for selection in selections], np.int64).T
    base = np.array([selection.address - region.address for region, selection in sides])
    tables = [np.int64(0) if side.offsets is None else side.offsets for side in selections]
    joint = np.broadcast_shapes(*(table.shape for table in tables), (1,) * len(shape))
    listed = np.stack([np.broadcast_to(table, joint).ravel() for table in tables], 1)
    axes: list[Strided] = [(wide.pop(), np.array([region.itemsize for region in regions]))]
    for dim, size in enumerate(shape):
        if joint[dim] == 1:
            axes.append((size, strides[dim]))
        elif strides[dim].any():
            listed += np.arange(len(listed))[:, None] // prod(joint[dim + 1 :]) % size * strides[dim]
    patches, covered = [], 0
    for start, box in _boxes(regions[-1], base + listed[0], axes):
        factors = [listed - listed[0], *(np.arange(size)[:, None] * step for size, step in box if size > 1)]
        found, count = _patches(regions, start, factors)
        patches += found
        covered += count
    return patches, covered // axes[0][0]


def _boxes(
    region: Region, base: np.ndarray, axes: list[Strided]
) -> Iterator[tuple[np.ndarray, list[Strided]]]:
    """Cut each axis that runs from one coordinate into another: a ragged start, whole rows, a ragged end."""
    for number, (size, steps) in enumerate(axes):
        step, start = int(steps[-1]), int(base[-1])
        for row in region.borders:
            if not 0 < step < row or row % step or start % row + (size - 1) * step < row:
                continue
            period, lead = row // step, -(-(-start % row) // step)
            whole, tail = divmod(size - lead, period)
            for first, cut in (
                (0, [(lead, steps)]),
                (lead, [(whole, steps * period), (period, steps)]),
                (size - tail, [(tail, steps)]),
            ):
                if cut[0][0]:
                    yield from _boxes(region, base + first * steps, axes[:number] + cut + axes[number + 1 :])
            return
    yield base, axes


def _patches(
    regions: Sequence[Region], base: np.ndarray, factors: list[np.ndarray]
) -> tuple[list[Patch], int]:
    digits = [digit for region in regions for digit in region.digits]
    strides, sizes, coordinates, weights = np.array(digits).T
    origin = np.array(regions[-1].origin)
    if len(regions) == 2:
        weights[: len(regions[0].digits)] <<= SOURCE_SHIFT
        origin += np.array(regions[0].origin) << SOURCE_SHIFT
    first, moves = _decode(regions, base, factors, strides)
    # Factors that move the same coordinate are summed in full, and the others stay apart.
    groups: list[tuple[set[int], list[np.ndarray]]] = [({coordinate}, []) for coordinate in range(4)]
    covered = 1
    for move in moves:
        moved = set(coordinates[move.any(0)].tolist())
        if not moved:
            covered *= len(move)
            continue
        joined = [group for group in groups if group[0] & moved]
        groups = [group for group in groups if not group[0] & moved]
        groups.append(({c for g in joined for c in g[0]}, [move, *(m for g in joined for m in g[1])]))
    choices = []
    for members, group in groups:
        order = sorted(members)
        belongs = coordinates[:, None] == order
        own = belongs.any(1)
        values = reduce(_outer, (move[:, own] for move in group), first[None, own])
        values = values[((values >= 0) & (values < sizes[own])).all(1)]  # the rest lie in gaps, or outside
        covered *= len(values)
        if not covered:
            return [], 0
        rows = values @ (belongs * weights[:, None])[own] + origin[order]
        found = [[np.unique(rows)]] if len(order) == 1 else _rectangles(map(tuple, rows.tolist()))
        choices.append([dict(zip(order, rectangle, strict=True)) for rectangle in found])
    merged = ({c: ids for part in parts for c, ids in part.items()} for parts in product(*choices))
    return [Patch(*(ids[c] for c in range(4))) for ids in merged], covered


def _decode(
    regions: Sequence[Region], base: np.ndarray, factors: list[np.ndarray], strides: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The first element's digits, and what each factor adds to them. Factors that carry become one."""
    while True:
        offsets = np.concatenate(factors) + base
        digits, rests = np.empty((2, len(strides), len(offsets)), np.int64)
        row = 0
        for side, region in enumerate(regions):
            rest = offsets[:, side]
            for digit in region.digits:
                _, rest = np.divmod(rest, digit.stride, digits[row], rests[row])
                row += 1
        starts = np.cumsum([0, *map(len, factors[:-1])])
        low, high = (f.reduceat(rests, starts, 1) - rests[:, :1] for f in (np.minimum, np.maximum))
        carries = (rests[:, 0] + low.sum(1) < 0) | (rests[:, 0] + high.sum(1) >= strides)
        if not carries.any():
            moves = digits.T - digits[:, 0]
            return digits[:, 0], [moves[at : at + len(f)] for at, f in zip(starts, factors, strict=True)]
        one, other = np.argsort((high - low)[carries.argmax()])[-2:]
        rest_of = [factor for number, factor in enumerate(factors) if number not in (one, other)]
        factors = [*rest_of, _outer(factors[one], factors[other])]


def _outer(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one[:, None] + other[None]).reshape(-1, one.shape[1])


def _rectangles(rows: Iterable[tuple[int, ...]]) -> list[list[np.ndarray]]:
    """Rows as products of sets: first values that are followed by the same rests go together."""
    rests: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for row in rows:
        rests[row[0]].add(row[1:])
    alike: dict[frozenset[tuple[int, ...]], list[int]] = defaultdict(list)
    for value, rest in sorted(rests.items()):
        alike[frozenset(rest)].append(value)
    return [
        [np.array(values), *inner]
        for rest, values in alike.items()
        for inner in ([[]] if () in rest else _rectangles(rest))
    ]
