"""Files of KV events: ZeroMQ frames in MessagePack, their decoding as JSON, or TensorRT-LLM's events."""

import ast
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any

import msgspec

from kvscope.kvevents import frames, trtllm
from kvscope.kvevents.changes import Batch
from kvscope.kvevents.stream import SOURCE, Stream
from kvscope.log.budget import Budget, OverBudgetError
from kvscope.log.chunks import MAGIC, TraceError
from kvscope.log.events import INCOMPLETE, UNOBSERVED, Config, Count, Event, Note, Step
from kvscope.log.inputs import Input
from kvscope.log.records import Records, decode_whole_numbers, explain, telltale
from kvscope.log.store import EventLog

MAX_FRAME_BYTES = 1 << 28
MAX_PRINTED_BYTES = 1 << 23  # Python's parser takes over a hundred times as much memory

# MessagePack's first bytes: how many bytes of length follow each, where the byte itself is not the length.
_ARRAYS = {**dict.fromkeys(range(0x90, 0xA0), 0), 0xDC: 2, 0xDD: 4}
_STRINGS = {**dict.fromkeys(range(0xA0, 0xC0), 0), 0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}

_OUR_FIELD = telltale("op")
_THEIR_FIELD = telltale("event_id", "payload", "num_blocks_per_cache_level", "block_hash", "block_hashes")
_IDLE_REPLY = re.compile(rb"\s*\[\]")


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

    def incomplete(self, sentence: str) -> None:
        self.emit(Note(INCOMPLETE, sentence, public=True))


def is_capture(head: bytes) -> bool:
    """Whether a file that begins like this holds KV events."""
    if head and head[0] in _ARRAYS:
        return True
    if head.startswith(MAGIC) or _OUR_FIELD.search(head):
        return False
    return bool(_IDLE_REPLY.match(head.removeprefix(BOM_UTF8)) or _THEIR_FIELD.search(head))


def read(file: Input) -> EventLog:
    sink = _Log()
    sink.emit(Config(SOURCE, public=True))
    stream, origin, done = Stream(sink), None, 0
    budget = Budget(lambda: file.size)
    try:
        for batch in _binary_batches(file) if file.head[0] in _ARRAYS else _text_batches(file, sink):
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
        sink.incomplete(f"The capture is cut off after message {done:,}; all before the cut was read.")
    if not stream.understood:
        raise TraceError("the capture holds no KV event of a type that kvscope knows")
    try:
        stream.finish()
        sink.log.flush()
    except (ValueError, OverflowError) as error:
        raise TraceError(str(error)) from None
    return sink.log


def _text_batches(file: Input, sink: _Log) -> Iterator[Batch]:
    """Raises EOFError where the file is cut off."""
    decoder, records = trtllm.Decoder(), Records(file, _THEIR_FIELD)

    def batch(value: object) -> Batch:
        if not (isinstance(value, dict) and "payload" in value):
            return decoder.decode(value)
        line = msgspec.convert(value, _Decoded)
        return frames.decode_payload(line.topic.encode(), line.seq, msgspec.msgpack.encode(line.payload))

    def decode(_line: int, text: bytes) -> list[Batch]:
        try:
            value = _printed(text) if text.lstrip(b"[").startswith(b"{'") else decode_whole_numbers(text)
            return [batch(item) for item in (value if isinstance(value, list) else [value])]
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise TraceError(explain(text, error)) from None
        except (OverflowError, TypeError) as error:
            raise TraceError(str(error)) from None

    for _, batches in records.each(decode):
        yield from batches
    sink.log.remarks += records.remarks
    if records.cut:
        raise EOFError


def _printed(text: bytes) -> object:
    """What Python's `print` made of a list of events. Nothing in it is run."""
    if len(text) > MAX_PRINTED_BYTES:
        raise TraceError(f"a printed list may be {MAX_PRINTED_BYTES >> 20} MiB long: save it with json.dump")
    try:
        return ast.literal_eval(text.decode())
    except (SyntaxError, ValueError, MemoryError):
        raise TraceError("it is neither JSON nor a whole list of events as Python prints one") from None


def _binary_batches(file: Input) -> Iterator[Batch | None]:
    """Raises EOFError where the file is cut off."""
    number = 1
    try:
        for message in _messages(file):
            yield frames.decode(message)
            number += 1
    except (ValueError, OverflowError, RecursionError) as error:
        raise TraceError(f"message {number:,}: {error}") from None
    if file.cut_off:
        raise EOFError


def _messages(file: Input) -> Iterator[list[bytes]]:
    """Lists of frames, within lists or one after another. msgspec would refuse a cut-off file whole."""
    due = 0

    def take(length: int) -> bytes:
        if length > MAX_FRAME_BYTES:
            raise TraceError(f"a frame is longer than {MAX_FRAME_BYTES >> 20} MiB")
        data = file.read(length)
        if len(data) < length:
            raise EOFError
        return data

    def header(start: bytes = b"") -> tuple[bool, int]:
        first = (start or take(1))[0]
        if (width := _ARRAYS.get(first, _STRINGS.get(first))) is None:
            raise TraceError("it is not a list of ZeroMQ frames, each a string of bytes")
        short = first & (0x0F if first in _ARRAYS else 0x1F)
        return first in _ARRAYS, int.from_bytes(take(width), "big") if width else short

    while (start := file.read(1)) or due:
        is_list, parts = header(start)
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
