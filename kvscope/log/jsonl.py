"""The event log: one JSON object a line. docs/event-log.md is the reference."""

import os
import re
from bisect import bisect_right
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import msgspec

from kvscope.log.chunks import TraceError, check_storable
from kvscope.log.events import OPS, AnyEvent, Event
from kvscope.log.validation import Validator, unknown

MAX_LINE_BYTES = 1 << 24
BATCH_BYTES = 1 << 19

encode = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(AnyEvent).decode
_ONLY_COMPARED = {"digests", "identity", "spans", "value"}
_TOO_LONG = f"it is longer than {MAX_LINE_BYTES >> 20} MiB"


def is_named(path: str | os.PathLike[str]) -> bool:
    """Whether a file of this name should be written as text."""
    return os.fspath(path).lower().endswith(".jsonl")


def write(file: IO[bytes], batches: Iterable[list[Event]]) -> None:
    """Write a whole log."""
    file.writelines(map(encode, batches))


class LineNumbers:
    """The line of each event. Only blank lines make the two counts drift, so only they take room."""

    def __init__(self) -> None:
        self._events = [0]
        self._blanks = [0]

    def skip(self, index: int) -> None:
        """A blank line comes before event `index`."""
        if self._events[-1] != index:
            self._events.append(index)
            self._blanks.append(self._blanks[-1])
        self._blanks[-1] += 1

    def __getitem__(self, index: int) -> int:
        return index + 1 + self._blanks[bisect_right(self._events, index) - 1]


def parse(line: bytes) -> Event:
    """The event on one line, which is sure to fit in a chunk."""
    if len(line) > MAX_LINE_BYTES:
        raise TraceError(_TOO_LONG)
    try:
        event: Event = _decode(line)
    except (ValueError, RecursionError):
        line = _respelled(line)
        try:
            event = _decode(line)
        except (ValueError, RecursionError) as error:
            raise TraceError(_explain(line, error)) from None
    return _storable(event)


def read(
    file: IO[bytes], validator: Validator, store: Callable[[list[Event]], None], notes: list[str]
) -> LineNumbers:
    """Validate a log and hand it to `store` in batches. `store` refuses what overflows, as a whole."""
    numbers, done = LineNumbers(), 0
    for lines, ended in _batches(file):
        if not ended and is_cut_off(lines[0]):
            notes.append(f"line {numbers[done]} is cut off; the {done:,} events before it were read")
            break
        events: list[Event] = []
        try:
            for line in lines:
                try:
                    event = _decode(line) if len(line) <= MAX_LINE_BYTES else parse(line)
                except (ValueError, RecursionError):
                    if not line.strip():
                        numbers.skip(done + len(events))
                        continue
                    event = parse(line)  # slower, but it says what is wrong
                validator.admit(event)
                events.append(event)
            try:
                store(events)
            except OverflowError:
                suspects, events = events, []
                for event in suspects:
                    events.append(_storable(event))
                store(events)
        except TraceError as error:
            raise TraceError(f"line {numbers[done + len(events)]}: {error}") from None
        done += len(events)
    return numbers


def _storable(event: Event) -> Event:
    try:
        check_storable(event)
    except TraceError:
        event = _decode(_respelled(encode([event])))
        check_storable(event)
    return event


def _respelled(line: bytes) -> bytes:
    """A line as events can hold it, if it is an object. Other languages print null for what is not set."""
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
        fields = {name: value for name, value in fields.items() if value is not None or name == "value"}
        for name in fields.keys() & _ONLY_COMPARED:
            fields[name] = _narrowed(fields[name], name == "digests")
        return encode([fields])
    except (ValueError, RecursionError):
        return line


def _narrowed(value: Any, floats: bool) -> Any:
    """Numbers that an event cannot hold, such as a hash of 256 bits, compare just as well as text."""
    if isinstance(value, dict):
        return {key: _narrowed(item, floats) for key, item in value.items()}
    if isinstance(value, list):
        return [_narrowed(item, floats) for item in value]
    if isinstance(value, float) and floats:
        return _narrowed(int(value), floats) if value.is_integer() else str(value)
    return str(value) if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64 else value


def _batches(file: IO[bytes]) -> Iterator[tuple[list[bytes], bool]]:
    """Lines, and whether they were ended. A last line with no newline comes alone."""
    data = file.read(BATCH_BYTES).removeprefix(BOM_UTF8)
    while data:
        *lines, rest = (data + file.readline(MAX_LINE_BYTES + 1)).split(b"\n")
        yield lines, True
        if rest:
            yield [rest], len(rest) > MAX_LINE_BYTES
        data = file.read(BATCH_BYTES)


def is_cut_off(line: bytes) -> bool:
    """Whether a line is the start of a JSON object."""
    try:
        # A cut in a number or an escape looks like a mistake, so leave the last word out.
        msgspec.json.decode(line.rstrip(b"0123456789abcdefABCDEF+-.u\\"), type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error) and line.lstrip().startswith(b"{")
    return False


def _explain(line: bytes, error: Exception) -> str:
    try:
        fields = msgspec.json.decode(line)
    except RecursionError:
        return "it is nested too deeply"
    except msgspec.ValidationError:
        return "a number is out of range"
    except ValueError as syntax:
        if line.lstrip().startswith(b"{"):
            return f"it is not one JSON object in UTF-8 ({syntax})"
        fields = None
    if not isinstance(fields, dict):
        return "this is neither a kvscope trace nor an event log, which has one JSON object a line in UTF-8"
    if "op" not in fields:
        return "it has no `op` field, so it is not an event"
    op = fields["op"]
    if not isinstance(op, str) or op not in OPS:
        # It might order or change anything, so no verdict on the rest of the log would be safe.
        return f"{unknown('op', op, OPS)}: mend or remove the line, or upgrade kvscope"
    cause, _, place = str(error).partition(" - at `$.")
    cause = re.sub(r"^Object missing required field", "it lacks the field", cause)
    return f"{op}: {'`' + place + ': ' if place else ''}{cause[:1].lower()}{cause[1:]}"
