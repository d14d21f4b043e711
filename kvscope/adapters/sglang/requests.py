"""A request as the log knows it. Its identity is what the caller gave, and none of SGLang's hashes."""

from dataclasses import dataclass, field
from typing import Any

from kvscope.log import events as ev


@dataclass(slots=True, eq=False)
class Request:
    name: str
    tokens: list[int]
    identity: dict[str, Any]
    spans: list[tuple[int, Any]]

    # Only with a scheduler. Hooks keep these two, since they decide what to fetch from the device.
    outputs: int = 0
    written: int | None = None  # None while it has no row
    # Jobs keep these two.
    table: list[int] = field(default_factory=list)
    shared: set[int] = field(default_factory=set)  # pages that it holds and does not own

    def line(self) -> ev.Request:
        return ev.Request(self.name, self.tokens.copy(), self.identity, self.spans)


def of_key(key: Any) -> Request:
    """From a RadixKey. It has no name yet."""
    # The first salt is the caller's. SGLang may fold more into the second.
    identity = _given(extra_key=key.extra_key, cache_salt=key.request_cache_salt or key.cache_salt)
    spans = [(start, media.hex()) for start, media in key.media_identity.boundaries]
    return Request("", list(key.raw_token_ids()), identity, spans)


def of_req(name: str, req: Any) -> Request:
    identity = _given(extra_key=req.extra_key, lora_id=req.lora_id, cache_salt=req._user_cache_salt)
    items = req.multimodal_inputs.mm_items if req.multimodal_inputs else []
    spans = sorted((start, str(item.hash)) for item in items for start, _ in item.offsets or ())
    return Request(name, list(req.origin_input_ids), identity, spans)


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
