"""A request as the log knows it. Its identity is what the caller gave, and none of SGLang's hashes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch

from kvscope.adapters.provenance import digest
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
    if req.decision_layout is not None:  # it moves positions, and hides tokens from each other
        identity["decision_layout"] = str(list(req.decision_layout))
    tokens = list(req.origin_input_ids)
    return Request(name, tokens, identity, sorted(_spans(name, req, tokens)))


def _spans(name: str, req: Any, tokens: list[int]) -> Iterator[tuple[int, str]]:
    """Whatever changes KV from some position on, other than the tokens."""
    for item in req.multimodal_inputs.mm_items if req.multimodal_inputs else ():
        for start, _ in item.offsets or ():
            yield start, str(item.hash)
    if req.input_embeds is not None:
        for position, row in enumerate(torch.as_tensor(req.input_embeds)):
            yield position, f"embedding {digest(row)}"
    if overrides := req.positional_embed_overrides:
        # To read rows on a device would make the host wait, and SGLang shares no KV of such a request.
        for position, row in zip(overrides.positions, overrides.embeds, strict=True):
            yield position, f"embedding {digest(row) if row.is_cpu else f'of {name}'}"
    for position, (before, kind) in enumerate(pairwise([0, *(req.token_type_ids or ())])):
        if kind != before:
            yield position, f"token type {kind}"
    for position in req.multi_item_delimiter_indices or ():
        yield int(position), "item delimiter"
    if (split := req.bidir_prefix_len) >= 0:  # in each of the two parts, tokens also attend to later ones
        for start, part in (0, tokens[:split]), (split, tokens[split:]):
            if part:
                yield start, f"bidirectional {digest(torch.tensor(part))}"


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
