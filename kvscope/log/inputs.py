"""Opening what a user names as input: a file, a pipe or stdin, compressed or not."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

from kvscope.log.budget import ADVICE, scale
from kvscope.log.chunks import TraceError
from kvscope.log.files import StrPath

STDIN = "-"
HEAD_BYTES = 1 << 20
MAX_RATIO, SPARE_BYTES = 200, 1 << 28
"""A compressed file may unpack to this many times its size, and this much more."""

# How a trace file, JSON or MessagePack begins. These need no xopen, which an install with --no-deps lacks.
_OUR_STARTS = re.compile(rb"[\x89{\[\s\xef\x90-\x9f\xdc\xdd]")


class _Patient(io.RawIOBase):
    """Waits until it can fill a buffer, so that a peek into a pipe sees as much as one into a file."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.given = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self.stream.readinto(buffer)
        self.given += size
        return size


class Input(io.BufferedReader):
    """The bytes of an input, unpacked. It is read once, from start to end."""

    def __init__(self, stream: Any, size: int, cut_off: bool) -> None:
        self._source, self._size = _Patient(stream), size
        super().__init__(self._source, HEAD_BYTES)
        self.head = self.peek()
        """Its first bytes, which tell its kind."""
        self.cut_off = cut_off
        """Whether it was compressed, and that data broke off."""

    @property
    def size(self) -> int:
        """Its size on disk or, for a pipe, how much has come so far."""
        return self._size or self._source.given


def name_of(path: StrPath) -> str:
    return "stdin" if path == STDIN else os.fspath(path)


@contextmanager
def open_input(path: StrPath) -> Iterator[Input]:
    """A `TraceError` that is raised meanwhile gains the input's name."""
    size = os.path.getsize(path) if path != STDIN and os.path.isfile(path) else 0
    try:
        with ExitStack() as stack:
            stream, cut_off = stack.enter_context(_open(path, size)), False
            is_plain = isinstance(getattr(stream, "raw", None), io.FileIO)  # no decompressor is in between
            if not is_plain:
                packed, stream = stream, stack.enter_context(TemporaryFile())
                cut_off = not _unpack(packed, stream, size)
                stream.seek(0)
            yield Input(stream, size, cut_off)
    except TraceError as error:
        raise TraceError(f"{name_of(path)}: {error}") from None


def _open(path: StrPath, size: int) -> Any:
    if size:
        file = open(path, "rb")  # noqa: SIM115
        if _OUR_STARTS.match(file.peek(1)):
            return file
        file.close()
    try:
        from xopen import xopen
    except ImportError:
        raise TraceError("reading it needs the package xopen: pip install xopen") from None
    return xopen(path, "rb", threads=0)


def _unpack(packed: Any, into: IO[bytes], size: int) -> bool:
    """Returns whether the data was whole. It is all unpacked first, since parsing a bomb would take long."""
    most = (SPARE_BYTES + MAX_RATIO * size) * scale()
    unpacked = 0
    while unpacked <= most:
        try:
            data = packed.read1(1 << 12)  # small, since the piece in which the data breaks off is lost
        except EOFError:
            return False
        except Exception as error:  # the decompressors' errors have no base class in common
            raise TraceError(f"its compressed data is damaged ({error})") from None
        if not data:
            return True
        unpacked += into.write(data)
    raise TraceError(
        f"it unpacks to more than the {most / 2**20:,.0f} MiB that it is allowed; "
        f"unpack it first or, {ADVICE}"
    )
