"""The trace file: a header, then independent chunks of events. docs/traces.md gives the format."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import msgspec

from kvscope.log.events import AnyEvent, Event

MAGIC = b"\x89KVSCOPE"
VERSION = 1
MAX_CHUNK_BYTES = 1 << 28

_VERSION = struct.Struct("<I")
_FRAME = struct.Struct("<II")  # compressed bytes, events
HEADER = MAGIC + _VERSION.pack(VERSION)

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[AnyEvent]).decode


class TraceError(ValueError):
    """A file or an event is not valid. The message names the place and the cause."""


class Chunk(NamedTuple):
    offset: int  # of its frame in the file
    size: int  # of the whole frame
    first: int  # the index of its first event
    events: int


def pack(events: Sequence[Event]) -> bytes:
    """One frame."""
    body = zlib.compress(_encode(events), 1)
    return _FRAME.pack(len(body), len(events)) + body


def unpack(frame: bytes, chunk: Chunk) -> list[Event]:
    """The events of one frame. Traces come from strangers, so every field is validated."""
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(frame[_FRAME.size :], MAX_CHUNK_BYTES)
        if not inflater.eof:
            raise ValueError(f"it is incomplete, or larger than {MAX_CHUNK_BYTES >> 20} MiB")
        events: list[Event] = _decode(body)
        if len(events) != chunk.events:
            raise ValueError(f"it holds {len(events)} events, not {chunk.events}")
    except (zlib.error, ValueError, RecursionError) as error:
        raise TraceError(f"the chunk that starts at event {chunk.first} is damaged: {error}") from None
    return events


def scan(file: IO[bytes]) -> Iterator[Chunk]:
    """The whole chunks of a trace file. One that a crash cut short ends the scan."""
    end = file.seek(0, 2)
    file.seek(0)
    header = file.read(len(HEADER))
    if len(header) < len(HEADER) or not header.startswith(MAGIC):
        raise TraceError("this is not a kvscope trace" if end else "the file is empty")
    (version,) = _VERSION.unpack_from(header, len(MAGIC))
    if version != VERSION:
        raise TraceError(f"its format is version {version}, and this kvscope reads {VERSION}: upgrade kvscope")
    offset, first = len(HEADER), 0
    while offset + _FRAME.size <= end:
        file.seek(offset)
        size, events = _FRAME.unpack(file.read(_FRAME.size))
        size += _FRAME.size
        if offset + size > end:
            return
        yield Chunk(offset, size, first, events)
        offset, first = offset + size, first + events
