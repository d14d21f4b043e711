"""The event log: one JSON object a line. docs/event-log.md is the reference."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import IO, Any, Union

import msgspec

from kvscope.log.chunks import TraceError, check_storable
from kvscope.log.events import OPS, Access, AnyEvent, Event
from kvscope.log.inputs import Input
from kvscope.log.records import Records, decode_whole_numbers, explain, telltale
from kvscope.log.spelling import IgnoredFields
from kvscope.log.validation import Validator, unknown

MAX_LINE_BYTES = 1 << 24
BATCH_BYTES = 1 << 19

MORE = "kvscope_more"
"""True on the first line of a log that was saved whole, and false on its last. A cut between lines shows."""

NOT_A_LOG = "this is neither a kvscope trace nor an event log, which has one JSON object a line in UTF-8"

_TELLTALE = telltale("op", "pool", "slots", "holder", "src_slots", "dst_slots")
_NAMES = {"request", "holder", "by", "stream", "event", "pool", "src", "dst", "group"}
_ONLY_COMPARED = {"digests", "identity", "spans", "value"}
_FREE_FORM = _ONLY_COMPARED | {"settings", "options"}

# A twin of each kind of event that refuses unknown fields. Most logs have none, and need no second look.
_KIND_OF_TWIN = {
    msgspec.defstruct(kind.__name__, [], bases=(kind,), forbid_unknown_fields=True): kind
    for kind in OPS.values()
}
_AnyTwin: Any = Union[tuple(_KIND_OF_TWIN)]  # noqa: UP007

encode = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(AnyEvent).decode
_decode_twin = msgspec.json.Decoder(_AnyTwin).decode
_decode_ids = msgspec.json.Decoder(int | list[int]).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def is_named(path: str | os.PathLike[str]) -> bool:
    """Whether a file of this name should be written as text."""
    return os.fspath(path).lower().endswith(".jsonl")


def write(file: IO[bytes], batches: Iterable[list[Event]]) -> None:
    """Write a whole log, with `MORE` on its first and last lines."""
    held, first = b"", True  # the latest line, which may turn out to be the last
    for events in filter(None, batches):
        data = held + encode(events)
        last = data.rfind(b"\n", 0, -1) + 1
        data, held = data[:last], data[last:]
        if data and first:
            data, first = _marked(data, "true"), False
        file.write(data)
    file.write(held if first else _marked(held, "false"))


def _marked(lines: bytes, more: str) -> bytes:
    return lines.replace(b"}\n", f',"{MORE}":{more}}}\n'.encode(), 1)


class LineNumbers:
    """The line of each event. Only a jump, as over a blank line, takes room."""

    def __init__(self) -> None:
        self._events = [0]
        self._offsets = [1]

    def add(self, first: int, lines: Sequence[int]) -> None:
        """The lines of the events from number `first` on."""
        for index, line in enumerate(lines[:1] if isinstance(lines, range) else lines, first):
            if line - index != self._offsets[-1]:
                self._events.append(index)
                self._offsets.append(line - index)

    def __getitem__(self, index: int) -> int:
        return index + self._offsets[bisect_right(self._events, index) - 1]


class Reader:
    """Reads one log. Afterwards it knows what was missing from it, and what was ignored."""

    def __init__(self, file: Input) -> None:
        self._records = Records(file, _TELLTALE, MAX_LINE_BYTES)
        self._ignored = IgnoredFields()
        self._shapes: dict[tuple[object, ...], dict[str, str]] = {}  # by kind and fields: the misspelt ones
        self._guesses: list[tuple[Access, str, list[int]]] = []
        self._marks: list[bool] = []  # the values of `MORE`

    def read(self, validator: Validator, store: Callable[[list[Event]], None]) -> LineNumbers | None:
        """Validate the log and hand it to `store` in batches. `store` refuses what overflows, as a whole."""
        numbers, records = LineNumbers(), self._records
        for lines, events in records.batches(self._decode_one, self._decode_all, BATCH_BYTES):
            index = 0
            try:
                for index, event in enumerate(events):  # noqa: B007
                    validator.admit(event)
                self._narrow(validator)
                try:
                    store(events)
                except OverflowError:
                    for index, event in enumerate(events):
                        events[index] = _storable(event)
                    store(events)
            except TraceError as error:
                raise TraceError(f"{records.place(lines[index], records.count + index)}: {error}") from None
            if not records.share_lines:
                numbers.add(records.count, lines)
        if records.passed_over and not (records.count or records.cut):
            raise TraceError(f"line {records.first_passed_over}: {NOT_A_LOG}")
        return None if records.share_lines else numbers

    @property
    def gaps(self) -> list[str]:
        cut, count, marks = self._records.cut, self._records.count, self._marks
        gaps = []
        if cut:
            gaps.append(f"line {cut} is cut off; the {count:,} events before it were read")
        elif marks.count(True) > marks.count(False):
            gaps.append(
                f"the log is cut off after {count:,} events: it lacks the last line that it was saved with. "
                f"If you removed that line on purpose, remove `{MORE}` from the first"
            )
        return gaps + self._ignored.gaps

    @property
    def remarks(self) -> list[str]:
        return self._records.remarks + self._ignored.remarks

    def _decode_all(self, lines: Sequence[int], texts: list[bytes]) -> list[Event] | None:
        try:
            events: list[Event] = list(map(_decode_twin, texts))
        except (ValueError, RecursionError):
            return self._decode_with_extras(lines, texts)
        for event in events:
            event.__class__ = _KIND_OF_TWIN[type(event)]  # their fields are the same, so this needs no copy
        return events

    def _decode_with_extras(self, lines: Sequence[int], texts: list[bytes]) -> list[Event] | None:
        try:
            events, fields = list(map(_decode, texts)), list(map(_decode_fields, texts))
        except (ValueError, RecursionError):
            return None
        for line, event, given in zip(lines, events, fields, strict=True):
            self._look_at(line, event, given)
        return events

    def _decode_one(self, line: int, text: bytes) -> Event:
        event = parse(text)
        self._look_at(line, event, _decode_fields(text))
        return event

    def _look_at(self, line: int, event: Event, fields: dict[str, msgspec.Raw]) -> None:
        if MORE in fields:
            self._marks.append(bytes(fields.pop(MORE)) == b"true")
        shape = (type(event), *fields)
        if (misspelt := self._shapes.get(shape)) is None:
            names = [name for name, value in fields.items() if bytes(value) != b"null"]
            misspelt = self._ignored.add(type(event), names, line)
            if len(self._shapes) < 1000 and len(names) == len(fields):
                self._shapes[shape] = misspelt
        for name, meant in misspelt.items():
            if meant in ("layers", "heads") and isinstance(event, Access):
                with suppress(ValueError):
                    ids = _decode_ids(fields[name])
                    self._guesses.append((event, meant, [ids] if isinstance(ids, int) else ids))

    def _narrow(self, validator: Validator) -> None:
        """Take `layer` for `layers`. Without it an access covers all, and would race with other layers'."""
        for event, field, ids in self._guesses:
            if ids and set(ids) <= set(getattr(validator.pool(event.pool), field)):
                setattr(event, field, ids)
        self._guesses.clear()


def parse(line: bytes) -> Event:
    """The event on one line, which is sure to fit in a chunk."""
    if len(line) > MAX_LINE_BYTES:
        raise TraceError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB")
    try:
        event: Event = _decode(line)
    except (ValueError, RecursionError):
        line = _respelled(line)
        try:
            event = _decode(line)
        except (ValueError, RecursionError) as error:
            raise TraceError(_explain(line, error)) from None
    return _storable(event)


def _storable(event: Event) -> Event:
    try:
        check_storable(event)
    except TraceError:
        event = _decode(_respelled(encode([event])))
        check_storable(event)
    return event


def _respelled(line: bytes) -> bytes:
    """A line as events can hold it, if it is an object.

    Other programs print null for what is not set, 3.0 for 3, and numbers for names.
    """
    try:
        exact, fields = msgspec.json.decode(line, type=dict[str, Any]), decode_whole_numbers(line)
        for name, value in exact.items():
            if value is None and name != "value":
                del fields[name]
            elif name in _NAMES and type(fields[name]) is int:
                fields[name] = str(fields[name])
            elif name == "spans":  # a start is a position, and a key is free-form
                pairs = zip(fields[name], _narrowed(value, False), strict=True)
                fields[name] = [[whole[0], *given[1:]] for whole, given in pairs]
            elif name in _FREE_FORM:
                fields[name] = _narrowed(value, name == "digests") if name in _ONLY_COMPARED else value
        return encode([fields])
    except (ValueError, RecursionError, TypeError, LookupError):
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


def _explain(line: bytes, error: Exception) -> str:
    try:
        fields = msgspec.json.decode(line)
    except msgspec.ValidationError:
        return "a number is out of range"
    except (ValueError, RecursionError) as syntax:
        return explain(line, syntax)
    if not isinstance(fields, dict):
        return "it is not an event: a log has one JSON object a line, or is one array of them"
    if "op" not in fields:
        return "it has no `op` field, so it is not an event"
    op = fields["op"]
    if not isinstance(op, str) or op not in OPS:
        # It might order or change anything, so no verdict on the rest of the log would be safe.
        return f"{unknown('op', op, OPS)}: mend or remove the line, or upgrade kvscope"
    return f"{op}: {explain(line, error)}"
