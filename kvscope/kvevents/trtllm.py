"""TensorRT-LLM's events, as `LLM.get_kv_cache_events()` and POST /kv_cache_events give them."""

from typing import Annotated, Any
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from kvscope.kvevents.changes import (
    DEVICE,
    Batch,
    Change,
    Created,
    Moved,
    Removed,
    Stored,
    Unknown,
    hash_name,
)
from kvscope.log.chunks import TraceError
from kvscope.log.events import MAX_BLOCKS, Count, Int


class _Token(Struct, gc=False):
    token_id: Int | str


class _Media(Struct, gc=False):
    hash: str


class _Block(Struct, gc=False):
    block_hash: int | str
    tokens: list[_Token] = []
    cache_level: Count = 0
    lora_id: Int | None = None
    cache_salt: Int | str | None = None
    mm_keys: list[_Media] | None = None


class _Difference(Struct, gc=False):
    old_value: Count | None = None
    new_value: Count | None = None


class _Created(Struct, gc=False):
    num_blocks_per_cache_level: list[Annotated[int, Meta(ge=0, le=MAX_BLOCKS)]]


class _Stored(Struct, gc=False):
    blocks: list[_Block]
    parent_hash: int | str | None = None


class _Removed(Struct, gc=False):
    block_hashes: list[int | str]


class _Updated(Struct, gc=False):
    block_hash: int | str
    cache_level: _Difference | None = None


class _Envelope(Struct, gc=False):
    event_id: Count
    data: dict[str, Any]
    window_size: Int | None = None
    layer_group_id: Count | None = None
    attention_dp_rank: Count | None = None


class Decoder:
    """Each attention window has blocks of its own. They are numbered as groups, in order of appearance."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int | None, int | None], int] = {}

    def decode(self, value: object) -> Batch:
        try:
            event = msgspec.convert(value, _Envelope)
            group = self._groups.setdefault((event.window_size, event.layer_group_id), len(self._groups))
            return Batch(event.event_id, _changes(event.data, group), event.attention_dp_rank)
        except ValueError as error:
            raise TraceError(f"it is not a TensorRT-LLM event: {error}") from None


def _changes(data: dict[str, Any], group: int) -> list[Change]:
    match data.get("type"):
        case "created":
            sizes = msgspec.convert(data, _Created).num_blocks_per_cache_level
            return [Created({_medium(level): size for level, size in enumerate(sizes) if size}, group)]
        case "stored":
            return _stored(msgspec.convert(data, _Stored), group)
        case "removed":
            return [Removed(list(map(hash_name, msgspec.convert(data, _Removed).block_hashes)), None, group)]
        case "updated":
            update = msgspec.convert(data, _Updated)
            match update.cache_level:
                case _Difference(int(old), int(new)) if old != new:
                    return [Moved(hash_name(update.block_hash), _medium(old), _medium(new), group)]
            return []  # only its priority changed
        case str(tag):
            return [Unknown(tag)]
    raise ValueError("its `data` has no `type`")


def _stored(event: _Stored, group: int) -> list[Change]:
    """One change a block, since each may be partial, or on a level of its own."""
    changes: list[Change] = []
    parent = None if event.parent_hash is None else hash_name(event.parent_hash)
    for block in event.blocks:
        name, tokens = hash_name(block.block_hash), [_token(token.token_id) for token in block.tokens]
        media = [key.hash for key in block.mm_keys or ()]
        fields = {"adapter": block.lora_id, "salt": block.cache_salt, "media": media or None}
        identity = {field: value for field, value in fields.items() if value is not None}
        changes.append(Stored([name], parent, [tokens], _medium(block.cache_level), group, identity))
        parent = name
    return changes


def _token(token: int | str) -> int:
    """A digest that stands in for a token gets a number beyond any vocabulary."""
    return token if isinstance(token, int) else 1 << 48 | crc32(token.encode())


def _medium(level: int) -> str:
    return (DEVICE, "CPU")[level] if level < 2 else f"level {level}"
