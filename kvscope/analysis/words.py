"""Small pieces of English that sentences and reports share."""

import codecs
import json
import re
from collections.abc import Iterable
from typing import Any


def quoted(value: Any, most: int = 80) -> str:
    if isinstance(value, str):  # its quotes stay paired, since exports find names in sentences by them
        return json.dumps(value if len(value) <= most - 2 else f"{value[: most - 5]}...", ensure_ascii=False)
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(items: Iterable[str], most: int = 4) -> str:
    """Items as "a, b and c", cut short after `most`."""
    words = list(items)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Numbers in the order given, as "block 3" or "blocks 3-6 and 9"."""
    runs: list[list[int]] = []
    for number in dict.fromkeys(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    if not runs:
        return f"no {noun}s"
    one = len(runs) == 1 and runs[0][0] == runs[0][1]
    words = [str(a) if a == b else f"{a}-{b}" for a, b in runs]
    if len(runs) > 7:
        words[6:] = [f"{sum(b - a + 1 for a, b in runs[6:]):,} more"]
    return f"{noun}{'' if one else 's'} {listing(words, len(words))}"


def positions(start: int, length: int) -> str:
    if length < 2:
        return f"position {start}" if length else "no positions"
    return f"positions {start}-{start + length - 1}"


def mend(pieces: list[str]) -> list[str]:
    r"""Tokens' texts, with a character that is split over several (as \xe6 and so on) put in the last."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    raw = [
        re.sub(rb"\\x([89a-f][0-9a-f])", lambda m: bytes([int(m[1], 16)]), piece.encode()) for piece in pieces
    ]
    return [decoder.decode(data, final=i == len(raw)) for i, data in enumerate(raw, 1)]
