"""The fields of an event log that kvscope ignores, and which of them look like misspelt real ones."""

import json
import re
from collections.abc import Collection
from difflib import SequenceMatcher
from functools import lru_cache

from kvscope.log.events import Event

MAX_LISTED = 10
MAX_NAME = 60

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILLER = re.compile("ids?|idx|index|indices|name|list|pos|position|ptr|handle|cuda|kv|is")
_IDENTITY = re.compile("(adapter|lora).*|(cache)?salt|extrakey")
_MEANINGS = {"req": "request", "stage": ""}  # "stage" is a word of its own, and no slip for `staged`
_NEEDLESS = {"slots": ("blocks", "length", "row"), "blocks": ("row",)}
"""An access that has the one field does without the others."""


class IgnoredFields:
    """Collects the unknown fields of one log."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._misses: dict[str, str] = {}  # a gap, by the misspelt name

    def add(self, kind: type[Event], names: Collection[str], line: int) -> dict[str, str]:
        """`names` are all the fields on a line. Returns what each misspelt one may mean."""
        given = {*names, *(other for name in names for other in _NEEDLESS.get(name, ()))}
        misspelt = {}
        for name in names:
            if name == "op" or name in kind.__struct_fields__:
                continue
            short = name[:MAX_NAME]
            if len(self._names) <= MAX_LISTED:
                self._names[short] = None
            if meant := next((real for real in _resembling(kind, short) if real not in given), None):
                misspelt[name] = meant
                if short not in self._misses and len(self._misses) < MAX_LISTED:
                    self._misses[short] = (
                        f"the field {json.dumps(short)} on line {line} is unknown, and probably means "
                        f"`{meant}`: rename it, or give `{meant}` too"
                    )
        return misspelt

    @property
    def gaps(self) -> list[str]:
        return list(self._misses.values())

    @property
    def remarks(self) -> list[str]:
        if not self._names:
            return []
        names = ", ".join(map(json.dumps, list(self._names)[:MAX_LISTED]))
        more = " and more" if len(self._names) > MAX_LISTED else ""
        return [f"Fields that kvscope does not know were ignored: {names}{more}."]


@lru_cache(maxsize=1024)
def _resembling(kind: type[Event], name: str) -> list[str]:
    """The fields of `kind` that `name` may stand for. `t` is left out, since no check reads it."""
    stem = _stem(name)
    stem = "identity" if _IDENTITY.fullmatch(stem) else _MEANINGS.get(stem, stem)
    return [real for real in kind.__struct_fields__ if real != "t" and _is_slip(stem, _stem(real))]


@lru_cache(maxsize=1024)
def _stem(name: str) -> str:
    """`layers`, `Layer`, `layerIds` and `layer_idx` all give "layer"."""
    words = [word.lower() for word in _WORDS.findall(name)]
    stem = "".join([word for word in words if not _FILLER.fullmatch(word)] or words)
    return re.sub("ies$", "y", stem).removesuffix("s")


def _is_slip(given: str, real: str) -> bool:
    """The same letters in any order or, in a longer word, one letter more, fewer or other."""
    if len(real) < 4:
        return given == real
    if sorted(given) == sorted(real):
        return True
    return (
        given[:1] == real[:1]
        and abs(len(given) - len(real)) < 2
        and SequenceMatcher(None, given, real).ratio() > 0.82
    )
