"""Reading a request trace in Mooncake's format: JSON Lines, with one hash id for each block of a prompt."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from kvscope.analysis.words import count
from kvscope.engine.settings import Positive, parse
from kvscope.log.events import MAX_POSITION, Count
from kvscope.log.files import StrPath
from kvscope.log.jsonl import is_cut_off

BLOCK_SIZE = 512


class _Line(Struct, gc=False):
    input_length: Count
    hash_ids: Annotated[list[int], Meta(max_length=MAX_POSITION - 1)]
    timestamp: float | None = None
    output_length: Count | None = None


class _Options(Struct):
    block_size: Positive
    limit: Positive | None


_decode = msgspec.json.Decoder(_Line).decode


class Prompt(NamedTuple):
    line: int
    length: int  # in tokens
    blocks: list[int]  # places in `Workload.hash_ids`, since an id can be wider than a trace's tokens


@dataclass(repr=False)
class Workload:
    """The requests of a file. Read it once to replay it many times."""

    name: str
    block_size: int
    prompts: list[Prompt] = field(default_factory=list)
    hash_ids: list[int] = field(default_factory=list)  # each once, in order of first use
    room: int = 0  # with this many blocks, nothing is ever evicted
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        ids = count(len(self.hash_ids), "hash id")
        return f"<Workload {self.name}: {count(len(self.prompts), 'request')}, {ids}>"


def read(path: StrPath, *, block_size: int = BLOCK_SIZE, limit: int | None = None) -> Workload:
    """The first `limit` requests of a file in which a hash id stands for `block_size` tokens."""
    options = parse(_Options, {"block_size": block_size, "limit": limit})
    workload = Workload(os.path.basename(path), options.block_size)
    try:
        with open(path, "rb") as file:
            _gather(islice(_lines(file, workload), options.limit), workload)
        if not workload.prompts:
            raise ValueError(
                "the file is cut off in its first request" if workload.notes else "the file has no requests"
            )
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return workload


def _lines(file: Iterable[bytes], workload: Workload) -> Iterator[tuple[int, _Line]]:
    cut = None
    for number, text in enumerate(file, 1):
        text = text.removeprefix(BOM_UTF8).strip()  # files that were joined have a mark each
        if not text:
            continue
        if cut:
            raise ValueError(f"line {cut}: it is cut off, and more lines follow")
        try:
            line = _decode(text)
            _check_length(line, workload.block_size)
        except (ValueError, RecursionError) as error:
            if not is_cut_off(text):
                raise ValueError(f"line {number}: {_explain(text, error)}") from None
            cut = number
        else:
            yield number, line
    if cut:
        workload.notes.append(f"Line {cut} is cut off, and was left out.")


def _check_length(line: _Line, size: int) -> None:
    """A last, partial block may have an id or not. Any other count means that the block size is wrong."""
    ids, length = len(line.hash_ids), line.input_length
    if ids and not length // size <= ids <= -(-length // size):
        raise ValueError(
            f"{count(length, 'token')} make {count(-(-length // size), 'block')} of {size}, but it has "
            f"{count(ids, 'hash id')}; if an id stands for another number of tokens, set the block size"
        )


def _explain(text: bytes, error: Exception) -> str:
    if not text.startswith(b"{") or b"\0" in text:
        return "this is not a request trace, which has one JSON object a line in UTF-8"
    if isinstance(error, msgspec.ValidationError):
        cause, _, place = str(error).partition(" - at `$.")
        cause = cause.replace("Object missing required field", "it lacks the field")
        return f"{'`' + place + ': ' if place else ''}{cause[:1].lower()}{cause[1:]}"
    if isinstance(error, (msgspec.DecodeError, UnicodeError, RecursionError)):
        return f"it is not one JSON object in UTF-8 ({error})"
    return str(error)


def _gather(lines: Iterable[tuple[int, _Line]], workload: Workload) -> None:
    places: dict[int, int] = {}
    parents: list[int] = []
    unchained = early = None
    latest = float("-inf")
    for number, line in lines:
        blocks = [places.setdefault(hash_id, len(places)) for hash_id in line.hash_ids]
        chained = True
        for parent, block in zip([-1, *blocks], blocks, strict=False):
            if block == len(parents):
                parents.append(parent)
            elif parents[block] != parent:
                chained = False
        if not chained:
            unchained = unchained or number
            workload.room += len(blocks)  # at most this many repeat an id under a new prefix
        if line.timestamp is not None:
            if line.timestamp < latest:
                early = early or number
            latest = line.timestamp
        workload.prompts.append(Prompt(number, line.input_length, blocks))
    workload.hash_ids = list(places)
    workload.room += len(places)
    if unchained:
        workload.notes.append(
            f"The hash ids are not prefix-chained, first on line {unchained}. "
            "An id hits only after the same ids as before."
        )
    if early:
        workload.notes.append(f"Timestamps go back, first on line {early}. Requests ran in the file's order.")
