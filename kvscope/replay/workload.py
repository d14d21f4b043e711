"""Reading a request trace, which has one hash id for each block of a prompt."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from kvscope.analysis.words import count, listing
from kvscope.engine.settings import Positive, parse
from kvscope.log.chunks import TraceError
from kvscope.log.files import StrPath
from kvscope.log.inputs import name_of, open_input
from kvscope.log.records import Records
from kvscope.replay import formats

BLOCK_SIZE = 512
"""Mooncake's. A file that does not give its own is taken to have this one, if its lengths allow."""

_USUAL_SIZES = [1 << power for power in range(17)]


class _Options(Struct):
    block_size: Positive | None
    limit: Positive | None


class _Request(NamedTuple):
    line: int
    length: int
    hash_ids: list[int | str]
    record: formats.Record
    scope: int  # equal ids are equal blocks only within a scope


class Prompt(NamedTuple):
    line: int
    length: int  # in tokens
    blocks: list[int]  # places in `Workload.hash_ids`, since an id can be wider than a trace's tokens
    name: str  # "line 3" or, where requests share a line, "request 3"


@dataclass(repr=False)
class Workload:
    """The requests of a file. Read it once to replay it many times."""

    name: str
    block_size: int
    prompts: list[Prompt] = field(default_factory=list)
    hash_ids: list[int | str] = field(default_factory=list)  # one for each block, in order of first use
    room: int = 0  # with this many blocks, nothing is ever evicted
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        ids = count(len(self.hash_ids), "hash id")
        return f"<Workload {self.name}: {count(len(self.prompts), 'request')}, {ids}>"


def read(path: StrPath, *, block_size: int | None = None, limit: int | None = None) -> Workload:
    """The first `limit` requests of a file, which may be compressed. "-" is stdin.

    `block_size` is the tokens that a hash id stands for. By default, the file says or its lengths show.
    """
    options = parse(_Options, {"block_size": block_size, "limit": limit})
    workload = Workload(os.path.basename(name_of(path)), options.block_size or 0)
    with open_input(path) as file:
        records = Records(file, formats.TELLTALE)
        _gather(islice(_requests(records, workload), options.limit), workload)
        if not workload.prompts:
            if records.cut:
                raise TraceError("the file is cut off in its first request")
            if records.passed_over:
                raise TraceError(
                    f"no line is a JSON object with `hash_ids`. A file without those {formats.NO_PREFIXES}"
                )
            raise TraceError("the file has no requests")
        workload.notes += records.remarks
        workload.block_size = workload.block_size or _infer_block_size(workload)
        _check_lengths(workload.prompts, workload.block_size)
    return workload


def _requests(records: Records, workload: Workload) -> Iterator[_Request]:
    for number, (line, record) in enumerate(records.each(formats.decode), 1):
        workload.block_size = workload.block_size or record.block_size or 0
        if record.block_size not in (None, workload.block_size):
            raise TraceError(
                f"line {line}: its `block_size` is {record.block_size}, not {workload.block_size}"
            )
        for length, hash_ids in record.requests:
            yield _Request(line, length, hash_ids, record, number if record.own_ids else 0)
    if records.cut:
        workload.notes.append(f"Line {records.cut} is cut off, and was left out.")


def _gather(requests: Iterable[_Request], workload: Workload) -> None:
    scopes: dict[int, dict[int | str, int]] = {}
    parents: list[int] = []
    unchained = early = None
    latest = float("-inf")
    for line, length, hash_ids, record, scope in requests:
        places, blocks = scopes.setdefault(scope, {}), []
        chained, parent = True, -1
        for hash_id in hash_ids:
            block = places.setdefault(str(hash_id), len(parents))  # 1 and "1" are one id, as in a log
            if block == len(parents):
                parents.append(parent)
                workload.hash_ids.append(hash_id)
            elif parents[block] != parent:
                chained = False
            blocks.append(block)
            parent = block
        if not chained:
            unchained = unchained or line
            workload.room += len(blocks)  # at most this many repeat an id under a new prefix
        if record.timestamp is not None:
            if record.timestamp < latest:
                early = early or line
            latest = record.timestamp
        workload.prompts.append(Prompt(line, length, blocks, f"line {line}"))
    workload.room += len(parents)
    if len({prompt.line for prompt in workload.prompts}) < len(workload.prompts):
        numbered = enumerate(workload.prompts, 1)
        workload.prompts = [prompt._replace(name=f"request {number}") for number, prompt in numbered]
    if unchained:
        workload.notes.append(
            f"The hash ids are not prefix-chained, first on line {unchained}. "
            "An id hits only after the same ids as before."
        )
    if early:
        workload.notes.append(f"Timestamps go back, first on line {early}. Requests ran in the file's order.")
    if len(scopes) > 1:
        workload.notes.append(f"The {len(scopes):,} sessions ran one after another, and share no block.")


def _fits(prompt: Prompt, size: int) -> bool:
    """A last, partial block may have an id or not. Any other count means that the block size is wrong."""
    return not prompt.blocks or prompt.length // size <= len(prompt.blocks) <= -(-prompt.length // size)


def _infer_block_size(workload: Workload) -> int:
    sizes = [size for size in _USUAL_SIZES if all(_fits(prompt, size) for prompt in workload.prompts)]
    if sizes == [BLOCK_SIZE] or not sizes:  # if none fits, the check of lengths will name a line
        return BLOCK_SIZE
    if len(sizes) > 1 and BLOCK_SIZE not in sizes:
        raise TraceError(
            f"its lengths fit blocks of {listing(map(str, sizes))} tokens alike: set the block size"
        )
    size = BLOCK_SIZE if BLOCK_SIZE in sizes else sizes[0]
    reason = (
        "the only power of two that fits its lengths" if sizes == [size] else "though other sizes fit too"
    )
    workload.notes.append(f"The file gives no block size. It was taken to be {size}, {reason}.")
    return size


def _check_lengths(prompts: list[Prompt], size: int) -> None:
    for prompt in prompts:
        if not _fits(prompt, size):
            raise TraceError(
                f"{prompt.name}: {count(prompt.length, 'token')} make "
                f"{count(-(-prompt.length // size), 'block')} of {size}, but it has "
                f"{count(len(prompt.blocks), 'hash id')}; "
                "if an id stands for another number of tokens, set the block size"
            )
