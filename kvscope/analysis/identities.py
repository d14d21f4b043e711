"""When two identities, spans or decisions are the same. Checks and questions must agree on that."""

import json
from collections.abc import Iterable
from typing import Any


def canonical(value: Any) -> str:
    """Equal for equal JSON values, whatever their key order, and whether they say 1 or 1.0."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{str(key)!r}:{canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(canonical, value)) + "]"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, default=repr)


def differing_fields(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [
        name
        for name in sorted(ours.keys() | theirs.keys())
        if name not in ours or name not in theirs or canonical(ours[name]) != canonical(theirs[name])
    ]


def span_keys(spans: Iterable[tuple[int, Any]]) -> dict[int, frozenset[str]]:
    """What is added to the identity at each position, in no order."""
    keys: dict[int, frozenset[str]] = {}
    for start, key in spans:
        keys[start] = keys.get(start, frozenset()) | {canonical(key)}
    return keys
