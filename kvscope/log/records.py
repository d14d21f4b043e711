"""Finding the JSON objects in a text: one a line, in an array, or among a server's other output.

Event logs, request traces and captures of KV events are all read through this. A line that may be a record
is never passed over: a missing event could hide a finding, or cause a false one.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from kvscope.log.chunks import TraceError
from kvscope.log.inputs import Input

T = TypeVar("T")
Lines = tuple[Sequence[int], list[bytes]]  # line numbers, and a text for each

BATCH_BYTES = 1 << 19
MAX_LINE_BYTES = 1 << 28

_ARRAY_OR_INDENTED = re.compile(rb'(\s|\[\])*+(\[\s*\{\s*"|\{[ \r]*\n)')
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
_RECORD_START = re.compile(rb"""\[?\{\s*["']""")
_NOT_A_NUMBER = re.compile(rb"[:,\[] ?-?(NaN|Infinity)[,\]}]")
_LOGGER_FIELD = re.compile(rb'"(level|levelname|severity|msg|message)"\s*:')
_FRAGMENT = re.compile(rb"""[^{']*[\]\d"el]\}\s*$""")  # the end of an object that lost its start
_BARE_JSON = re.compile(rb'\{"|\["|\[\d+,[\d, ]+\]$')


def telltale(*fields: str) -> re.Pattern[bytes]:
    """Matches these fields. A line that has one is meant as a record."""
    # A server prints dicts of its own with single quotes, so only the first field counts in those.
    return re.compile(rf"""(?:"(?:{"|".join(fields)})\\*"|'{fields[0]}')\s*:""".encode(), re.IGNORECASE)


class Records:
    """The records of one input. Its attributes are final once they have all been read."""

    def __init__(self, file: Input, telltale: re.Pattern[bytes], longest: int = MAX_LINE_BYTES) -> None:
        self.count = 0
        self.cut: int | None = None
        """The line at which the input breaks off."""
        self.share_lines = False
        """Whether some line holds several records, so that its number does not tell them apart."""
        self.passed_over = self.first_passed_over = 0
        self._file, self._telltale, self._longest = file, telltale, longest
        self._last_line = self._last_record = 0
        self._prefixed = False  # whether some record stood behind a prefix
        self._unfinished = 0  # the latest line of other output, if a record may have been about to follow

    @property
    def remarks(self) -> list[str]:
        if not self.passed_over:
            return []
        first = f"{self.first_passed_over:,}"
        if self.passed_over == 1:
            return [f"1 line of other output was passed over: line {first}."]
        return [f"{self.passed_over:,} lines of other output were passed over, from line {first} on."]

    def place(self, line: int, index: int) -> str:
        """Where record number `index` stands."""
        return f"line {line}, object {index + 1}" if self.share_lines else f"line {line}"

    def each(self, decode: Callable[[int, bytes], T]) -> Iterator[tuple[int, T]]:
        """Each record with its line. `decode` takes a line's number and a text, and may raise ValueError."""
        for numbers, values in self.batches(decode):
            yield from zip(numbers, values, strict=True)

    def batches(
        self,
        decode: Callable[[int, bytes], T],
        decode_all: Callable[[Sequence[int], list[bytes]], list[T] | None] | None = None,
        batch_bytes: int = BATCH_BYTES,
    ) -> Iterator[tuple[Sequence[int], list[T]]]:
        """The same in batches. `decode_all` is a fast path, which gives None unless each line is a record."""
        by_line = not _ARRAY_OR_INDENTED.match(self._file.head.removeprefix(BOM_UTF8))
        for numbers, texts in self._lines(batch_bytes) if by_line else self._objects(batch_bytes):
            values = decode_all(numbers, texts) if decode_all and not self.cut else None
            error = None
            if values is None:
                numbers, values, error = self._one_by_one(numbers, texts, decode, by_line)
            if values:
                yield numbers, values  # before the error: the caller may stop, or find an earlier one
                self.count, self._last_record = self.count + len(values), numbers[-1]
            if error:
                raise error
        if self._unfinished > self._last_record and self.count and not self.cut:
            self.cut, self.passed_over = self._unfinished, self.passed_over - 1
        if self._file.cut_off:
            self.cut = self.cut or self._last_line + 1

    def _one_by_one(
        self, numbers: Sequence[int], texts: list[bytes], decode: Callable[[int, bytes], T], by_line: bool
    ) -> tuple[list[int], list[T], TraceError | None]:
        """The records up to the first bad one, their lines, and what is wrong with that one."""
        found: list[int] = []
        values: list[T] = []
        for number, text in zip(numbers, texts, strict=True):
            try:
                if by_line and not (text := self._record_in(number, text)):
                    continue
                if self.cut:
                    return found, values, TraceError(f"line {self.cut}: it is cut off, and more lines follow")
                values.append(decode(number, text))
                found.append(number)
            except (ValueError, RecursionError) as error:
                if self.cut or not is_cut_off(text):
                    place = self.place(number, self.count + len(values))
                    return found, values, TraceError(f"{place}: {error}")
                self.cut = number
        return found, values, None

    def _record_in(self, number: int, line: bytes) -> bytes:
        """A line without its prefix, or nothing if it is blank or other output."""
        if not (text := line.removeprefix(BOM_UTF8).strip()):
            return text
        text = _COLOUR.sub(b"", text)
        if self._telltale.search(text):
            start = _RECORD_START.search(text)
            prefix = text[: start.start()] if start else text
            if prefix.startswith((b"# ", b"//")) or prefix == b"#":
                raise TraceError("it is commented out, and JSON has no comments: remove the line or the mark")
            if start and not (self._telltale.search(prefix) or _FRAGMENT.match(prefix)):
                self._prefixed = self._prefixed or bool(prefix)
                return text[start.start() :]
        elif b"\0" in text:
            raise TraceError(
                "it has zero bytes, so the file is an archive, is damaged, or is not text in UTF-8"
            )
        elif _BARE_JSON.match(text) and not (_LOGGER_FIELD.search(text) and text.endswith(b"}")):
            return text
        elif not _FRAGMENT.match(text):
            self.passed_over += 1
            self.first_passed_over = self.first_passed_over or number
            # With no newline, it may be the prefix of a record that was cut off.
            unended = number > self._last_line and self._prefixed
            self._unfinished = number if text.endswith(b"{") or unended else 0
            return b""
        raise TraceError(
            "it looks like a piece of a JSON object, as when two processes write at once. "
            "There must be one JSON object a line: mend or remove it"
        )

    def _lines(self, batch_bytes: int) -> Iterator[Lines]:
        data = self._file.read(batch_bytes).removeprefix(BOM_UTF8)
        while data:
            *lines, rest = (data + self._file.readline(self._longest + 1)).split(b"\n")
            first, self._last_line = self._last_line + 1, self._last_line + len(lines)
            if rest:  # it has no newline, so `_last_line` does not count it
                lines.append(rest)
            if len(lines[-1]) > self._longest:  # no other line of a batch can be
                yield range(first, first + len(lines) - 1), lines[:-1]
                raise TraceError(
                    f"line {first + len(lines) - 1}: it is longer than {self._longest >> 20} MiB"
                )
            yield range(first, first + len(lines)), lines
            data = self._file.read(batch_bytes)

    def _objects(self, batch_bytes: int) -> Iterator[Lines]:
        """Objects that are indented, in an array, or in several arrays, as polling a server gives."""
        text = self._file.read().removeprefix(BOM_UTF8).decode(errors="surrogateescape")
        self._last_line = text.count("\n")
        skip_value = json.JSONDecoder().raw_decode
        numbers: list[int] = []
        objects: list[bytes] = []
        line, previous_line = 1, 0
        start = end = depth = batch_start = 0
        while between := _BETWEEN_OBJECTS.match(text, end):
            depth += between[0].count("[") - between[0].count("]")
            line, start = line + text.count("\n", start, between.end()), between.end()
            if start == len(text):
                break
            try:
                end = skip_value(text, start)[1]
            except (ValueError, RecursionError) as error:
                if not is_cut_off(text[start:].rstrip().encode(errors="surrogateescape")):
                    yield numbers, objects
                    raise TraceError(f"line {line}: it is not JSON ({error})") from None
                break
            self.share_lines, previous_line = self.share_lines or line == previous_line, line
            numbers.append(line)
            objects.append(text[start:end].encode(errors="surrogateescape"))
            if end - batch_start > batch_bytes:
                yield numbers, objects
                numbers, objects, batch_start = [], [], end
        yield numbers, objects
        if depth > 0 or start < len(text):
            self.cut = line


def is_cut_off(line: bytes) -> bool:
    """Whether a line is the start of a JSON object."""
    try:
        # A cut in a number or an escape looks like a mistake, so leave the last word out.
        msgspec.json.decode(line.rstrip(b"0123456789abcdefABCDEF+-.u\\"), type=msgspec.Raw)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error) and line.lstrip().startswith(b"{")
    return False


def _whole_if_exact(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1 << 53 else number  # above, it was rounded


decode_whole_numbers: Callable[[bytes], Any] = msgspec.json.Decoder(float_hook=_whole_if_exact).decode
"""Decodes JSON, with 3 for 3.0: pandas and some languages write every number as a float."""


def explain(text: bytes, error: Exception) -> str:
    """What msgspec found wrong with a record, in plain words."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, msgspec.ValidationError):
        cause, _, place = str(error).partition(" - at `$.")
        cause = cause.replace("Object missing required field", "it lacks the field")
        return f"{'`' + place + ': ' if place else ''}{cause[:1].lower()}{cause[1:]}"
    if text.startswith(b"{'"):
        return "it has single quotes, as Python prints a dict: print it with json.dumps"
    if _NOT_A_NUMBER.search(text):
        return "it is not one JSON object, since JSON has no NaN or Infinity: leave the field out"
    return f"it is not one JSON object in UTF-8 ({error})"
