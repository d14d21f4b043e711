"""Requests: their identity, and their tokens as the log has them."""

from typing import Any
from weakref import WeakKeyDictionary

from kvscope.adapters.provenance import digest
from kvscope.adapters.recording import Recording
from kvscope.log import events as ev

__kvscope_plumbing__ = True


class Tracked:
    """A request that the scheduler knows."""

    __slots__ = ("admitted", "drafts", "known", "name", "postponed", "reply", "request", "tables", "tokens")

    def __init__(self, request: Any, name: str) -> None:
        self.request, self.name = request, name
        self.tokens = request._all_token_ids  # vLLM's own buffer
        self.reply = request._output_token_ids  # its end, in a list that is quicker to slice
        self.known = len(self.tokens)  # how many tokens the log has, drafts included
        self.admitted = False
        self.tables: dict[int, list[int]] = {}  # by group: its entries, and how many at its head are blank
        self.drafts: tuple[Any, int, list[int]] | None = None  # unverified: their step, start and tokens
        self.postponed: list[list[Any]] = []  # steps whose start depends on those drafts

    def append(self, tokens: list[int]) -> list[ev.Event]:
        self.known += len(tokens)
        return [ev.Append(self.name, tokens)] if tokens else []

    def rollback(self, length: int) -> list[ev.Event]:
        if length >= self.known:
            return []
        self.known = length
        return [ev.Rollback(self.name, length)]

    def catch_up(self) -> list[ev.Event]:
        """Bring the log's tokens level with vLLM's."""
        return self.rollback(len(self.tokens)) or self.append(self.tokens[self.known :])

    def abandon_drafts(self) -> list[ev.Event]:
        drafts, self.drafts, self.postponed = self.drafts, None, []
        return self.rollback(drafts[1]) if drafts else []


class Requests(dict[str, Tracked]):
    """By vLLM's id. A request is declared when it is first asked for."""

    def __init__(self, scheduler: Any, recording: Recording) -> None:
        self.scheduler, self.recording = scheduler, recording
        self.names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # a connector may keep one longer

    def __missing__(self, request_id: str) -> Tracked:
        request = self.scheduler.requests[request_id]
        tracked = self[request_id] = Tracked(request, self.recording.name(request_id))
        self.recording.emit(self.declare(tracked))
        return tracked

    def declare(self, tracked: Tracked) -> ev.Request:
        request = tracked.request
        self.names[request], tracked.known = tracked.name, len(tracked.tokens)
        if request.mm_features:
            self.recording.unobserved("Media are told apart by vLLM's identifiers, and not by their content.")
        spans = _spans(request, self.scheduler.kv_cache_manager.block_pool.hash_block_size)
        options = {"max_tokens": request.max_tokens}
        return ev.Request(tracked.name, tracked.tokens[:], _identity(request), spans, options)


def _identity(request: Any) -> dict[str, Any]:
    identity = {}
    if adapter := request.lora_request:
        identity = {"adapter_id": adapter.lora_int_id, "adapter_path": adapter.lora_path}
    if request.cache_salt:
        identity["salt"] = request.cache_salt
    return identity


def _spans(request: Any, unit: int) -> list[tuple[int, Any]]:
    spans: list[tuple[int, Any]] = []
    for media in request.mm_features:
        place = media.mm_position
        mask = "" if place.is_embed is None else f" {digest(place.is_embed)}"
        spans.append((place.offset, f"{media.modality} {media.identifier} of {place.length} tokens{mask}"))
    if request.prompt_embeds is not None:
        # One span for each `unit` tokens, so that prompts may share as much as vLLM lets them.
        rows, mixed = request.prompt_embeds.cpu(), request.prompt_is_token_ids or ()
        for at in range(0, len(rows), unit):
            tokens = [n for n, is_token in enumerate(mixed[at : at + unit], at) if is_token]
            content = digest(rows[at : at + unit])
            if tokens:
                content += f" with tokens at {tokens}"
            spans.append((at, content))
    return spans
