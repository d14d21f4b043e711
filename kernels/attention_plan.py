"""Turn block tables into the gathers and masks of the attention twin."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

# Decoding sequences share a batch until padding one would cost more than another call does.
_MAX_PADDING = 128


class Sequence(NamedTuple):
    """It owns the query tokens `start:end`, the last of its `length` positions."""

    start: int
    end: int
    length: int
    table: bytes
    """The int64 block ids that cover its context, as bytes so that they can be a cache's key."""


class _Decode(NamedTuple):
    query: int
    blocks: np.ndarray
    tokens: np.ndarray


class Batch(NamedTuple):
    """One call of scaled dot-product attention."""

    queries: slice | torch.Tensor
    blocks: np.ndarray
    """(sequences, context): where each key is, with `tokens`."""
    tokens: np.ndarray
    mask: torch.Tensor | None


class Plan(NamedTuple):
    decodes: list[Batch]
    """Each holds sequences of one query token."""
    prefills: list[Batch]
    """Each holds one sequence. With no mask, it is causal and square."""
    blank: list[slice]
    """Query tokens that see no key."""


@lru_cache(maxsize=4)
def plan_attention(
    sequences: tuple[Sequence, ...], pool_blocks: int, block_size: int, window: int, dtype: torch.dtype
) -> Plan:
    """Every layer of a step asks for the same plan, so the last few are kept."""
    plan = Plan([], [], [])
    decoding = []
    for start, end, length, table_bytes in sequences:
        count, table = end - start, np.frombuffer(table_bytes, np.int64)
        positions = np.arange(max(length - count - window + 1, 0), min(length, len(table) * block_size))
        blocks = table[positions // block_size]
        inside = (blocks >= 0) & (blocks < pool_blocks)
        positions, blocks = positions[inside], blocks[inside]
        queries, tokens = slice(start, end), positions % block_size
        if not len(positions):
            plan.blank.append(queries)
        elif count == 1:
            decoding.append(_Decode(start, blocks, tokens))
        else:
            mask = None
            if not len(positions) == count == length <= window:
                own = np.arange(length - count, length)[:, None]
                mask = _additive((positions <= own) & (positions > own - window), dtype)
            plan.prefills.append(Batch(queries, blocks[None], tokens[None], mask))
    while decoding:
        shortest = max(len(one.blocks) for one in decoding) - _MAX_PADDING
        plan.decodes.append(_stack([one for one in decoding if len(one.blocks) >= shortest], dtype))
        decoding = [one for one in decoding if len(one.blocks) < shortest]
    return plan


def _stack(singles: list[_Decode], dtype: torch.dtype) -> Batch:
    lengths = np.array([len(one.blocks) for one in singles])[:, None]
    columns = np.arange(lengths.max())
    # Padding repeats a sequence's last key. Any other slot might hold NaN, which no mask would hide.
    picks = lengths.cumsum(axis=0) - lengths + np.minimum(columns, lengths - 1)
    starts = [one.query for one in singles]
    adjacent = starts == list(range(starts[0], starts[0] + len(starts)))
    return Batch(
        slice(starts[0], starts[-1] + 1) if adjacent else torch.from_numpy(np.array(starts)),
        np.concatenate([one.blocks for one in singles])[picks],
        np.concatenate([one.tokens for one in singles])[picks],
        None if lengths.min() == len(columns) else _additive((columns < lengths)[:, None, None], dtype),
    )


def _additive(visible: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """torch would turn a boolean mask into this on every call."""
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf))).to(dtype)
