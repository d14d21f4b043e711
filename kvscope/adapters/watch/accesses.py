"""An operation's work as `read`, `write` and `copy` events, once its indices are known."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, product
from math import prod
from typing import Any

import numpy as np

from kvscope.adapters.watch.cells import SOURCE_SHIFT, Patch, Region, cover, resolve
from kvscope.adapters.watch.operations import Declared, Touch, Work
from kvscope.adapters.watch.pools import Pool
from kvscope.adapters.watch.selections import Frozen, Selection, aligned, freeze
from kvscope.log import events as ev

Part = dict[str, Any]  # an event's `layers`, `heads` and `dims`
Piece = tuple[ev.Pool, np.ndarray, Part]


@dataclass
class Scope:
    """A request that the user says is being served, and where its positions are meant to lie."""

    request: str
    length: int = 0
    tables: dict[str, dict[int, int]] = field(default_factory=dict)  # by pool: each block's place


class Accesses:
    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = {pool.event.pool: pool.event for pool in pools}
        self.regions = [region for pool in pools for region in pool.regions]
        self._spans = [(region.address, region.stop, region) for region in self.regions]
        self.within = lru_cache(1024)(self.find)
        # Loops use the same views again and again.
        self._viewed: Callable[..., list[Piece]] = lru_cache(1024)(self._pieces)
        self._given: Callable[..., list[tuple[ev.Pool, int, Part]]] = lru_cache(1024)(self._kernel_parts)

    def find(self, start: int, stop: int) -> list[Region]:
        return [region for low, high, region in self._spans if low < stop and start < high]

    def events(self, work: Work, scopes: Sequence[Scope]) -> Iterator[ev.Access | ev.Copy]:
        for touch in sorted(work.touches, key=lambda touch: touch.writes):
            yield from self._accesses(touch, () if work.anonymous else scopes)
        for source, target in work.moves:
            copies = (self._declared_copies if isinstance(target.pick, Declared) else self._copies)(
                source, target
            )
            for copy in copies:
                copy.staged = work.staged
            sides = [target] if work.staged else [source, target]
            yield from copies or (event for side in sides for event in self._accesses(side, ()))

    def _accesses(self, touch: Touch, scopes: Sequence[Scope]) -> Iterator[ev.Access]:
        kind = ev.Write if touch.writes else ev.Read
        for pool, slots, part in self._touched(touch):
            serving = [scope for scope in scopes if pool.pool in scope.tables]
            for request, start, run in _attribute(pool, slots, serving, touch.writes):
                yield kind(pool.pool, request, start or 0, run, anonymous=start is None, **part)

    def _touched(self, touch: Touch) -> list[Piece]:
        if isinstance(touch.pick, Declared):
            return [
                (pool, np.unique(slots[slots != -1]), part) for pool, slots, part in self._declared(touch)
            ]
        if touch.pick is None:
            return self._viewed(touch.view)
        assert isinstance(touch.view, Selection)
        return self._pieces(touch.view, touch.pick, freeze(touch.values))

    def _pieces(self, view: Selection, pick: Any = None, indices: Frozen = ()) -> list[Piece]:
        return [
            (self.pools[region.pool], patch.slots, _part(self.pools[region.pool], patch))
            for region in self.within(*view.span)
            for patch in cover(region, view, pick, indices)
        ]

    def _copies(self, source: Touch, target: Touch) -> list[ev.Copy]:
        """Nothing if the log cannot say it as a copy: elements change layer or place, or leave the pools."""
        sides = aligned(_selection(source), _selection(target))
        if sides is None:
            return []
        copies, covered = [], 0
        for regions in product(*(self.within(*side.span) for side in sides)):
            ours, theirs = (self.pools[region.pool] for region in regions)
            patches, count = resolve(regions, sides)
            covered += count
            for patch in patches:
                read, written = (Patch(*side) for side in zip(*map(_sides, patch), strict=True))
                if ours.width != theirs.width or not (
                    np.array_equal(read.layers, written.layers) and np.array_equal(read.dims, written.dims)
                ):
                    return []
                part = _part(theirs, written)
                copy = ev.Copy(ours.pool, read.slots.tolist(), theirs.pool, written.slots.tolist())
                copy.layers, copy.dims = part["layers"], part["dims"]
                if not read.heads.tolist() == written.heads.tolist() == ours.heads == theirs.heads:
                    copy.src_heads, copy.dst_heads = read.heads.tolist(), written.heads.tolist()
                copies.append(copy)
        return copies if covered == prod(sides[0].shape) else []

    def _declared(self, touch: Touch) -> Iterator[Piece]:
        """A kernel's slots, in its order. The view that it was given says which layers, heads and halves."""
        assert isinstance(touch.pick, Declared)
        index, *lengths = (np.atleast_1d(values).astype(np.int64) for values in touch.values)
        for pool, first, part in self._given(touch.view, touch.pick.layer):
            size = pool.block_size if touch.pick.blocks else 1
            slots = np.where(index[..., None] == -1, -1, first + index[..., None] * size + np.arange(size))
            if lengths and slots.size:
                rows = slots.reshape(len(index) if index.ndim > 1 else 1, -1)[: lengths[0].size]
                slots = rows[np.arange(rows.shape[1]) < lengths[0].reshape(-1, 1)[: len(rows)]]
            yield pool, slots.ravel(), part

    def _kernel_parts(self, view: Selection | str, layer: int | None) -> list[tuple[ev.Pool, int, Part]]:
        if isinstance(view, str):
            whole: Part = dict.fromkeys(("layers", "heads", "dims"))
            found = [(self.pools[view], 0, whole)] if view in self.pools else []
        else:
            found = [(pool, int(slots[0]), part) for pool, slots, part in self._pieces(view)]
        if layer is None:
            return found
        return [
            (pool, first, part | {"layers": [layer]})
            for pool, first, part in found
            if layer in (part["layers"] or pool.layers)
        ]

    def _declared_copies(self, source: Touch, target: Touch) -> list[ev.Copy]:
        reads, writes = list(self._declared(source)), list(self._declared(target))
        if len(reads) != len(writes):
            return []
        copies = []
        for (ours, read, part), (theirs, written, same) in zip(reads, writes, strict=True):
            if (part, ours.width, ours.heads, ours.layers) != (
                same,
                theirs.width,
                theirs.heads,
                theirs.layers,
            ):
                return []
            copy = ev.Copy(ours.pool, read.tolist(), theirs.pool, written.tolist(), dims=part["dims"])
            copy.layers, copy.src_heads, copy.dst_heads = part["layers"], part["heads"], part["heads"]
            copies.append(copy)
        return copies


def _selection(touch: Touch) -> Selection:
    assert isinstance(touch.view, Selection)
    return touch.pick(touch.view, touch.values) if callable(touch.pick) else touch.view


def _sides(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.divmod(pairs, 1 << SOURCE_SHIFT)


def _part(pool: ev.Pool, patch: Patch) -> Part:
    dims = None
    if len(patch.dims) < pool.width:
        ends = np.flatnonzero(np.diff(patch.dims) > 1)
        starts, lasts = patch.dims[np.append(0, ends + 1)], patch.dims[np.append(ends, -1)]
        dims = list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))
    return {
        "layers": None if len(patch.layers) == len(pool.layers) else patch.layers.tolist(),
        "heads": None if len(patch.heads) == len(pool.heads) else patch.heads.tolist(),
        "dims": dims,
    }


def _attribute(
    pool: ev.Pool, slots: np.ndarray, scopes: Sequence[Scope], writes: bool
) -> Iterator[tuple[str | None, int | None, list[int]]]:
    """Runs of slots, each with its request and first position. An anonymous run has no position."""
    if not scopes:
        yield from [(None, None, slots.tolist())] * bool(len(slots))
        return
    placed: list[list[tuple[int, int]]] = [[] for _ in scopes]
    unknown, strays = [], []
    for slot in slots.tolist():
        block, offset = divmod(slot, pool.block_size)
        homes = [
            (n, s.tables[pool.pool][block]) for n, s in enumerate(scopes) if block in s.tables[pool.pool]
        ]
        found = [(n, p) for n, entry in homes if (p := entry * pool.block_size + offset) < scopes[n].length]
        if block in pool.sink or (homes and not found):  # kernels take whole blocks, and mask the rest
            unknown.append(slot)
        elif found:
            for number, position in found[:1] if writes else found:
                placed[number].append((position, slot))
        else:
            strays.append(slot)
    if strays and len(scopes) == 1:  # outside its table: take them for the last positions that it misses
        missed = sorted(set(range(scopes[0].length)) - {position for position, _ in placed[0]})
        placed[0] += zip(missed[-len(strays) :], strays, strict=False)
        del strays[: len(missed)]
    padding, unknown = (strays, unknown) if writes else ([], unknown + strays)
    for scope, pairs in zip(scopes, placed, strict=True):
        for _, numbered in groupby(enumerate(sorted(pairs)), lambda item: item[1][0] - item[0]):
            run = [pair for _, pair in numbered]
            yield scope.request, run[0][0], [slot for _, slot in run]
    yield from ((None, start, run) for start, run in ((0, padding), (None, unknown)) if run)
