"""What every engine's events come down to. The wire formats are decoded into these."""

from typing import Any

from msgspec import Struct

from kvscope.log.chunks import TraceError

DEVICE = "GPU"

UNPLACED = "?"
"""The parent of a block whose event does not say where in the tree it belongs."""


class Stored(Struct, gc=False):
    """Blocks that follow one another. Without `tokens`, their order means nothing."""

    hashes: list[str]
    parent: str | None
    tokens: list[list[int]] | None  # by block
    medium: str
    group: int
    identity: dict[str, Any]


class Removed(Struct, gc=False):
    hashes: list[str]
    medium: str | None  # None for wherever they are
    group: int


class Moved(Struct, gc=False):
    hash: str
    source: str
    target: str
    group: int


class Created(Struct, gc=False):
    capacities: dict[str, int]  # in blocks, by medium
    group: int


class Cleared(Struct, gc=False):
    pass


class Unknown(Struct, gc=False):
    tag: str


Change = Stored | Removed | Moved | Created | Cleared | Unknown


class Batch(Struct, gc=False):
    """One numbered message."""

    number: int
    changes: list[Change]
    rank: int | None
    topic: bytes | None = None  # None if the message does not say
    time: float | None = None
    checksum: int | None = None  # of its bytes, where a message can arrive twice


def hash_name(value: object) -> str:
    """Hashes become text, which a browser does not round as it would a number of 64 bits."""
    if type(value) is int or type(value) is str:
        return str(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, dict) and isinstance(value.get("hex"), str):  # bytes, written out as JSON
        return str(value["hex"])
    raise TraceError(f"a block hash must be an integer, bytes or text, not {type(value).__name__}")
