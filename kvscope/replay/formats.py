"""The requests in one record of a request trace: a line in Mooncake's format, or a whole agent session."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from kvscope.engine.settings import Positive
from kvscope.log.events import MAX_POSITION, Count
from kvscope.log.records import decode_whole_numbers, explain, telltale

TELLTALE = telltale("hash_ids", "input_length")
NO_PREFIXES = "has no prefix information, and lengths alone give no hit rate"

HashIds = Annotated[list[int | str], Meta(max_length=MAX_POSITION - 1)]


class _Line(Struct, gc=False):
    input_length: Count
    hash_ids: HashIds
    timestamp: Any = None
    block_size: Positive | None = None


class _Turn(Struct):
    length: Count = field(name="in")
    hash_ids: HashIds


class _Session(Struct):
    """As kv-cache-tester writes one. A subagent is an entry of `requests` that has `requests` of its own."""

    requests: list[dict[str, Any]]
    block_size: Positive | None = None
    hash_id_scope: Literal["local", "global"] = "local"


class Record(NamedTuple):
    requests: list[tuple[int, list[int | str]]]  # the tokens and hash ids of each
    block_size: int | None  # if it says
    timestamp: float | None = None
    own_ids: bool = False  # whether the same ids mean other blocks in other records


def decode(_line: int, text: bytes) -> Record:
    try:
        fields = decode_whole_numbers(text)
        if not isinstance(fields, dict):
            raise msgspec.ValidationError("this is not a request, which is one JSON object")
        if "requests" in fields and "hash_ids" not in fields:
            session = msgspec.convert(fields, _Session)
            own_ids = session.hash_id_scope != "global"
            return Record(list(_turns(session)), session.block_size, own_ids=own_ids)
        if "hash_ids" not in fields:
            raise msgspec.ValidationError(
                f"it lacks the field `hash_ids`. A request without that {NO_PREFIXES}"
            )
        line = msgspec.convert(fields, _Line)
    except (ValueError, RecursionError) as error:
        raise ValueError(explain(text, error)) from None
    timestamp = line.timestamp if isinstance(line.timestamp, int | float) else None
    return Record([(line.input_length, line.hash_ids)], line.block_size, timestamp)


def _turns(session: _Session) -> Iterator[tuple[int, list[int | str]]]:
    for entry in session.requests:
        if "requests" in entry:
            yield from _turns(msgspec.convert(entry, _Session))
        elif "input_length" in entry:
            line = msgspec.convert(entry, _Line)
            yield line.input_length, line.hash_ids
        else:
            turn = msgspec.convert(entry, _Turn)
            yield turn.length, turn.hash_ids
