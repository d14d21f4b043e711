"""A pool's real contents as labelled arrays."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from kvscope.engine.cache import Cache
from kvscope.engine.models import Tokenizer
from kvscope.engine.request import Request
from kvscope.log.events import Pool

if TYPE_CHECKING:
    import xarray


def request_values(cache: Cache, request: Request, tokenizer: Tokenizer) -> xarray.Dataset:
    """Where a window pool has let go of a position, its layers show NaN."""
    import xarray

    size, parts = cache.block_size, []
    for pool in cache.pool_tables:
        table = request.table(pool)
        positions = range(table.first * size, request.computed)
        parts.append(_gather(cache, pool, table.slots(positions, size)).assign_coords(token=positions))
    values = parts[0]
    if len(parts) > 1:
        layers = xarray.concat([part.drop_vars("slot") for part in parts], "layer", join="outer")
        window_slots = parts[1].slot.reindex(token=values.token, fill_value=-1).variable
        values = layers.sortby("layer").assign_coords(slot=values.slot.variable, window_slot=window_slots)
    text = [tokenizer.piece(token) for token in request.sequence[: request.computed]]
    return values.assign_coords(text=("token", text))


def block_values(cache: Cache, pool: str, block: Any) -> xarray.Dataset:
    if pool not in cache.pages:
        raise LookupError(f"there is no pool {pool!r}; this engine has {' and '.join(cache.pages)}")
    if not isinstance(block, Integral) or int(block) not in range(cache.pages[pool].sizes.block):
        raise IndexError(f"the {pool} pool has blocks 0-{cache.pages[pool].sizes.block - 1}, not {block!r}")
    first = int(block) * cache.block_size
    return _gather(cache, pool, list(range(first, first + cache.block_size)))


def _gather(cache: Cache, pool: str, slots: list[int]) -> xarray.Dataset:
    import xarray  # half a second, which a run that inspects nothing should not pay

    index = torch.tensor(slots, dtype=torch.int64, device="cpu")
    found = cache.pages[pool].read(index)
    key, value = found.float().cpu().numpy().swapaxes(0, 1)
    dims = ("layer", "token", "head", "dim")
    coords: dict[str, Any] = {dim: range(size) for dim, size in zip(dims, key.shape, strict=True)}
    coords["layer"] = next(e.layers for e in cache.recorder.trace if isinstance(e, Pool) and e.pool == pool)
    coords["slot"] = ("token", slots)
    return xarray.Dataset({"key": (dims, key), "value": (dims, value)}, coords, {"pool": pool})
