"""A pool's real contents as labelled arrays."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from kvscope.engine.blocks import DEVICE
from kvscope.engine.cache import Cache
from kvscope.engine.models import Tokenizer
from kvscope.engine.request import Request

if TYPE_CHECKING:
    import xarray


def request_values(cache: Cache, request: Request, tokenizer: Tokenizer) -> xarray.Dataset:
    size = cache.block_size
    slots = [request.blocks[p // size] * size + p % size for p in range(request.computed)]
    text = [tokenizer.piece(token) for token in request.sequence[: request.computed]]
    return _gather(cache, DEVICE, slots).assign_coords(text=("token", text))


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
    coords["slot"] = ("token", slots)
    return xarray.Dataset({"key": (dims, key), "value": (dims, value)}, coords, {"pool": pool})
