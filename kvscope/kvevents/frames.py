"""vLLM's and SGLang's ZeroMQ messages: a topic, a sequence number and a MessagePack payload."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from kvscope.kvevents.changes import DEVICE, Batch, Change, Cleared, Removed, Stored, Unknown, hash_name
from kvscope.log.chunks import TraceError
from kvscope.log.events import Count, Seconds

END_OF_REPLAY = b"\xff" * 8
_NO_TOKENS = Raw(msgspec.msgpack.encode([]))


class _Payload(Struct, array_like=True, gc=False):
    time: Seconds
    events: list[Raw]
    rank: Count | None = None


# Older releases send arrays, so the order of these fields is part of the format.
class BlockStored(Struct, tag=True, gc=False):
    block_hashes: list[Any]
    parent_block_hash: Any = None
    token_ids: Raw = _NO_TOKENS
    block_size: Count = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | dict[str, str | None] | None = None  # an SGLang array has {"cache_salt": ...} here
    extra_keys: list[list[Any] | None] | None = None
    group_idx: Count | None = None


class BlockRemoved(Struct, tag=True, gc=False):
    block_hashes: list[Any]
    medium: str | None = None
    group_idx: Count | None = None


class AllBlocksCleared(Struct, tag=True, gc=False):
    pass


class _StoredMap(BlockStored, tag="BlockStored"):
    cache_salt: str | None = None


_KINDS = (BlockStored, BlockRemoved, AllBlocksCleared)
_ARRAYS: Any = [msgspec.defstruct(kind.__name__, [], bases=(kind,), array_like=True) for kind in _KINDS]
_MAP_STARTS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))

_decode_payload = msgspec.msgpack.Decoder(_Payload).decode
_decode_map = msgspec.msgpack.Decoder(_StoredMap | BlockRemoved | AllBlocksCleared).decode
_decode_array = msgspec.msgpack.Decoder(_ARRAYS[0] | _ARRAYS[1] | _ARRAYS[2]).decode
_decode_tokens = msgspec.msgpack.Decoder(list[int] | None).decode
_decode_pairs = msgspec.msgpack.Decoder(list[tuple[int, int]]).decode


def decode(frames: Sequence[bytes]) -> Batch | None:
    """A message, live or replayed. None is the end of a replay."""
    if len(frames) not in (3, 4) or len(frames[-2]) != 8:
        raise TraceError("it is not a topic, a sequence number of 8 bytes and a payload")
    if frames[-2] == END_OF_REPLAY:
        return None
    return decode_payload(frames[-3], int.from_bytes(frames[-2], "big"), frames[-1])


def decode_payload(topic: bytes, number: int, data: bytes) -> Batch:
    try:
        payload = _decode_payload(data)
        changes = [_change(event) for event in payload.events]
    except (ValueError, RecursionError) as error:
        raise TraceError(f"its payload is not a batch of KV events: {error}") from None
    # Older replies to a replay have an empty frame where the topic would be.
    return Batch(number, changes, payload.rank, topic or None, payload.time, crc32(data))


def _change(raw: Raw) -> Change:
    try:
        event = (_decode_map if memoryview(raw)[0] in _MAP_STARTS else _decode_array)(raw)
    except msgspec.ValidationError:
        match msgspec.msgpack.decode(raw):
            case {"type": str(tag)} | [str(tag), *_] if all(tag != kind.__name__ for kind in _KINDS):
                return Unknown(tag)
        raise
    if isinstance(event, AllBlocksCleared):
        return Cleared()
    hashes = [hash_name(value) for value in event.block_hashes]
    medium, group = event.medium or DEVICE, event.group_idx or 0
    if isinstance(event, BlockRemoved):
        return Removed(hashes, medium, group)
    parent = None if event.parent_block_hash is None else hash_name(event.parent_block_hash)
    return Stored(hashes, parent, _tokens(event), medium, group, _identity(event))


def _tokens(event: BlockStored) -> list[list[int]] | None:
    """None unless they divide among the blocks: vLLM leaves out the hashes of blocks outside a window."""
    try:
        tokens = _decode_tokens(event.token_ids) or []
    except msgspec.ValidationError:  # under EAGLE, each token comes with the next
        tokens = [token for token, _ in _decode_pairs(event.token_ids)]
    size, blocks = event.block_size, len(event.block_hashes)
    if not tokens or not (blocks - 1) * size < len(tokens) <= blocks * size:
        return None
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def _identity(event: BlockStored) -> dict[str, Any]:
    """What besides tokens went into the hash of the first block."""
    name, salt = event.lora_name, getattr(event, "cache_salt", None)
    if isinstance(name, dict):
        salt, name = name.get("cache_salt"), None
    keys = (event.extra_keys[0] if event.extra_keys else None) or []
    media = []
    for key in keys[keys[:1] == [name] :]:
        if isinstance(key, str) and salt is None:
            salt = key
        else:  # an image and its offset, or a digest of embeddings
            media.append(hash_name(key[0] if isinstance(key, list) and key else key))
    identity = {"adapter": name or event.lora_id, "salt": salt, "media": media or None}
    return {field: value for field, value in identity.items() if value is not None}
