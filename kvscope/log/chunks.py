"""The trace file: a header, then independent chunks of events. docs/traces.md gives the format."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import msgspec

from kvscope.log.budget import ADVICE, scale
from kvscope.log.events import AnyEvent, Event

MAGIC = b"\x89KVSCOPE"
VERSION = 1
MAX_CHUNK_BYTES = 1 << 26
SPLIT_BYTES = 1 << 22
MAX_RATIO, SPARE_BYTES = 64, 1 << 23
"""A file may inflate to this many times its size, and this much more."""

_EMPTY_BLOCK = b"\0\0\0\xff\xff"  # of deflate; it may follow zlib's two bytes of header

_VERSION = struct.Struct("<I")
_FRAME = struct.Struct("<II")  # compressed bytes, events
HEADER = MAGIC + _VERSION.pack(VERSION)

# The first chunk has no events, and ends with the file's size. Without it, a file that was cut between two
# chunks would look whole. While a writer has events that are not in the file yet, it gives one byte more.
_SIZE = struct.Struct("<Q")
_NO_EVENTS = b"\x78\x01\x9b\x00\x00\x00\x91\x00\x91"  # an empty array, compressed
_BEFORE_SIZE = HEADER + _FRAME.pack(len(_NO_EVENTS) + _SIZE.size, 0) + _NO_EVENTS
PREAMBLE_BYTES = len(_BEFORE_SIZE) + _SIZE.size

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[AnyEvent]).decode


class TraceError(ValueError):
    """A file or an event is not valid. The message names the place and the cause."""


def other_version(found: int, known: int) -> TraceError:
    return TraceError(f"its format is version {found}, and this kvscope reads {known}: upgrade kvscope")


class Chunk(NamedTuple):
    offset: int  # of its frame in the file
    size: int  # of the whole frame
    first: int  # the index of its first event
    events: int


def preamble(size: int) -> bytes:
    return _BEFORE_SIZE + _SIZE.pack(size)


def stated_size(file: IO[bytes]) -> int:
    """The size that a file says it has, or 0 if it does not say."""
    file.seek(0)
    head = file.read(PREAMBLE_BYTES)
    return int(_SIZE.unpack(head[-_SIZE.size :])[0]) if head[: -_SIZE.size] == _BEFORE_SIZE else 0


def pack(events: Sequence[Event]) -> Iterator[tuple[bytes, int]]:
    """Frames, each with its number of events: one, unless the events are large."""
    body = _encode(events)
    if len(body) > SPLIT_BYTES and len(events) > 1:
        yield from pack(events[: len(events) // 2])
        yield from pack(events[len(events) // 2 :])
    elif events:
        least, body = len(body) // MAX_RATIO, zlib.compress(body, 1)
        if len(body) < least:  # whatever we write, we must agree to read
            body = body[:2] + _EMPTY_BLOCK * ((least - len(body)) // len(_EMPTY_BLOCK) + 1) + body[2:]
        yield _FRAME.pack(len(body), len(events)) + body, len(events)


def check_storable(event: Event) -> None:
    """JSON has integers of any size, and a chunk does not."""
    try:
        _encode(event)
    except OverflowError:
        raise TraceError("an integer does not fit in 64 bits; write it as a string, or shorten it") from None


class Inflation:
    """How much the chunks of one file may still inflate to."""

    def __init__(self, size: int) -> None:
        self._left = self._most = (SPARE_BYTES + MAX_RATIO * size) * scale()

    def take(self, size: int, chunk: Chunk) -> None:
        self._left -= size
        if self._left < 0:
            raise TraceError(
                f"event {chunk.first}: the file inflates to more than the {self._most / 2**20:,.0f} MiB "
                f"that one of its size is allowed; {ADVICE}"
            )


def unpack(frame: bytes, chunk: Chunk, inflation: Inflation | None = None) -> list[Event]:
    """The events of one frame. Traces come from strangers, so every field is validated."""
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(frame[_FRAME.size :], MAX_CHUNK_BYTES)
        if not inflater.eof:
            raise ValueError(f"it is incomplete, or larger than {MAX_CHUNK_BYTES >> 20} MiB")
        if inflation:
            inflation.take(len(body), chunk)
        events: list[Event] = _decode(body)
        if len(events) != chunk.events:
            raise ValueError(f"it holds {len(events)} events, not {chunk.events}")
    except TraceError:
        raise
    except (zlib.error, ValueError, OverflowError, RecursionError) as error:
        raise TraceError(f"the chunk that starts at event {chunk.first} is damaged: {error}") from None
    return events


def scan(file: IO[bytes]) -> Iterator[Chunk]:
    """The whole chunks of a trace file. One that a crash cut short ends the scan."""
    end = file.seek(0, 2)
    file.seek(0)
    start = file.read(len(HEADER))
    if len(start) < len(HEADER) or not start.startswith(MAGIC):
        raise TraceError("this is not a kvscope trace" if end else "the file is empty")
    (version,) = _VERSION.unpack_from(start, len(MAGIC))
    if version != VERSION:
        raise other_version(version, VERSION)
    offset, first = PREAMBLE_BYTES if stated_size(file) else len(HEADER), 0
    while offset + _FRAME.size <= end:
        file.seek(offset)
        size, events = _FRAME.unpack(file.read(_FRAME.size))
        size += _FRAME.size
        if offset + size > end:
            if not _is_unfinished(file.read(MAX_CHUNK_BYTES)):
                raise TraceError(f"the chunk that starts at event {first} is damaged: its size is wrong")
            return
        yield Chunk(offset, size, first, events)
        offset, first = offset + size, first + events


def _is_unfinished(body: bytes) -> bool:
    """A damaged size also points past the end of the file, but it must not pass for a crash."""
    inflater = zlib.decompressobj()
    try:
        inflater.decompress(body, MAX_CHUNK_BYTES)
    except zlib.error:
        return False
    return not inflater.eof
