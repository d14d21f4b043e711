"""Files of KV events: ZeroMQ frames in MessagePack, their decoding as JSON, or TensorRT-LLM's JSON."""

import json
import os
import re
from codecs import BOM_UTF8, getincrementaldecoder
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from kvscope.kvevents import frames, trtllm
from kvscope.kvevents.changes import Batch
from kvscope.kvevents.stream import SOURCE, Stream
from kvscope.log import jsonl
from kvscope.log.budget import Budget, OverBudgetError
from kvscope.log.chunks import TraceError
from kvscope.log.events import UNOBSERVED, Config, Count, Event, Note, Step
from kvscope.log.files import StrPath
from kvscope.log.store import EventLog

# MessagePack's first bytes: how many bytes of length follow each, where the byte itself is not the length.
_ARRAYS = {**dict.fromkeys(range(0x90, 0xA0), 0), 0xDC: 2, 0xDD: 4}
_STRINGS = {**dict.fromkeys(range(0xA0, 0xC0), 0), 0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}

_OUR_FIELD = re.compile(rb'"op"\s*:')
_THEIR_FIELD = re.compile(rb'"(payload|event_id|num_blocks_per_cache_level|block_hash|block_hashes)"\s*:')
_BETWEEN = re.compile(r"[\s,\[\]]*")


class _Decoded(msgspec.Struct):
    seq: Count
    payload: list[Any]
    topic: str = ""


class _Log:
    """A sink that stamps events with the publisher's own times."""

    def __init__(self) -> None:
        self.log = EventLog()
        self.time: float | None = None
        self._step: int | None = None

    def emit(self, *events: Event) -> None:
        for event in events:
            event.t, event.step = self.time, self._step
            self.log.append(event)

    def step(self) -> None:
        self._step = 0 if self._step is None else self._step + 1
        self.emit(Step())

    def unobserved(self, sentence: str) -> None:
        self.emit(Note(UNOBSERVED, sentence, public=True))


def is_capture(path: StrPath) -> bool:
    if not os.path.isfile(path):  # a look into a pipe would use it up
        return False
    with open(path, "rb") as file:
        head = file.read(1 << 16) + file.readline(jsonl.MAX_LINE_BYTES)
    if head and head[0] in _ARRAYS:
        return True
    head = head.removeprefix(BOM_UTF8).lstrip()
    if head.startswith(b"[]"):  # an idle server's reply
        return True
    return head[:1] in (b"{", b"[") and not _OUR_FIELD.search(head) and bool(_THEIR_FIELD.search(head))


def read(path: StrPath) -> EventLog:
    sink = _Log()
    sink.emit(Config(SOURCE, public=True))
    stream, origin, done = Stream(sink), None, 0
    budget = Budget(lambda: os.path.getsize(path))
    try:
        try:
            for batch in _batches(Path(path)):
                if batch and batch.time is not None:
                    origin = batch.time if origin is None else origin
                    sink.time = min(max(batch.time - origin, sink.time or 0.0), 1e20)
                try:
                    if batch:
                        stream.take(batch)
                    budget.tick()
                except (TraceError, OverBudgetError, OverflowError) as error:
                    raise TraceError(f"message {done + 1:,}: {error}") from None
                done += 1
        except EOFError:
            if not stream.understood:
                raise TraceError("the capture is cut off before its first KV event ends") from None
            sink.unobserved(f"The capture is cut off after message {done:,}; all before the cut was read.")
        if not stream.understood:
            raise TraceError("the capture holds no KV event of a type that kvscope knows")
        stream.finish()
        sink.log.flush()
    except (ValueError, OverflowError, RecursionError) as error:
        raise TraceError(f"{os.fspath(path)}: {error}") from None
    return sink.log


def _batches(path: Path) -> Iterator[Batch | None]:
    """Raises EOFError where the file is cut off."""
    number, decoder = 1, trtllm.Decoder()
    try:
        with path.open("rb") as file:
            if file.peek(1)[0] in _ARRAYS:
                for message in _messages(file):
                    yield frames.decode(message)
                    number += 1
                return
            for value in _objects(getincrementaldecoder("utf-8-sig")().decode(file.read())):
                if "payload" in value:
                    line = msgspec.convert(value, _Decoded)
                    yield frames.decode_payload(
                        line.topic.encode(), line.seq, msgspec.msgpack.encode(line.payload)
                    )
                else:
                    yield decoder.decode(value)
                number += 1
    except (ValueError, OverflowError, RecursionError) as error:
        raise TraceError(f"message {number:,}: {error}") from None


def _messages(file: IO[bytes]) -> Iterator[list[bytes]]:
    """Lists of frames, within lists or one after another. msgspec would refuse a cut-off file whole."""
    size, due = os.fstat(file.fileno()).st_size, 0

    def take(length: int) -> bytes:
        if length > size - file.tell():
            raise EOFError
        return file.read(length)

    def header() -> tuple[bool, int]:
        first = take(1)[0]
        if (width := _ARRAYS.get(first, _STRINGS.get(first))) is None:
            raise TraceError("it is not a list of ZeroMQ frames, each a string of bytes")
        short = first & (0x0F if first in _ARRAYS else 0x1F)
        return first in _ARRAYS, int.from_bytes(take(width), "big") if width else short

    while due or file.tell() < size:
        is_list, parts = header()
        if is_list and not parts and not due:
            continue
        nested, length = header()
        if is_list and nested and not due:
            due, parts = parts, length
            nested, length = header()
        if not is_list or nested or parts not in (3, 4):
            raise TraceError("it is not a topic, a sequence number and a payload")
        yield [take(length), *[take(header()[1]) for _ in range(parts - 1)]]
        due = max(due - 1, 0)


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """The objects of JSON Lines, of an array, or of several arrays, as polling a server gives."""
    decode, at, depth = json.JSONDecoder().raw_decode, 0, 0
    while between := _BETWEEN.match(text, at):
        at, depth = between.end(), depth + between[0].count("[") - between[0].count("]")
        if at == len(text):
            break
        try:
            value, at = decode(text, at)
        except json.JSONDecodeError as error:
            if jsonl.is_cut_off(text[at:].rstrip().encode()):
                raise EOFError from None
            raise TraceError(f"it is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise TraceError("it is not a JSON object")
        yield value
    if depth > 0:
        raise EOFError
