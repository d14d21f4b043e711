"""Disaggregation: one engine computes a prompt's KV and first token, and another goes on from there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from kvscope.engine.intake import Prompt, as_batch
from kvscope.engine.request import Request
from kvscope.engine.settings import Sampling, parse
from kvscope.engine.storage.tier import Storage
from kvscope.log import events

if TYPE_CHECKING:
    from kvscope.engine.engine import Engine


class Ticket(msgspec.Struct, frozen=True):
    """All that a decode engine needs besides the store. It holds the prompt, so it is as private as that."""

    name: str | None
    prompt: list[int]
    first_token: int
    identity: dict[str, Any]
    sampling: Sampling
    model: str  # its fingerprint: to another model, the tokens may mean something else

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def hand_off(
    engine: Engine,
    prompts: Prompt | Iterable[Prompt],
    names: Sequence[str] | None,
    identity: dict[str, Any] | None,
    sampling: dict[str, Any],
) -> list[Ticket]:
    storage, batch = _storage(engine), as_batch(prompts)
    max_tokens = parse(Sampling, sampling).max_tokens
    with engine.operation():
        requests = engine.enqueue(batch, names, identity, {**sampling, "max_tokens": 1})
        for request in requests:
            mark_outgoing(engine, request)
    for request in requests:
        while not request.finished:
            engine.step()
    if aborted := [request.name for request in requests if not request.tokens]:
        raise RuntimeError(f"{aborted[0]!r} was aborted before it could be handed off")
    with engine.operation():
        storage.flush()
    return [
        Ticket(
            names[number] if names else None,
            r.prompt,
            r.tokens[0],
            r.identity,
            msgspec.structs.replace(r.sampling, max_tokens=max_tokens),
            storage.access.keys.model,
        )
        for number, r in enumerate(requests)
    ]


def take_over(engine: Engine, ticket: Ticket | str | bytes) -> Request:
    storage = _storage(engine)
    if not isinstance(ticket, Ticket):
        try:
            ticket = msgspec.json.decode(ticket, type=Ticket)
        except (msgspec.DecodeError, TypeError) as error:
            raise ValueError(f"this is not a ticket from hand_off: {error}") from None
    if ticket.model != storage.access.keys.model:
        raise ValueError(f"the ticket is from another model than {engine.model.name!r}")
    if not 0 <= ticket.first_token < engine.model.network.vocab_size:
        raise ValueError(f"the ticket's token {ticket.first_token} is outside the model's vocabulary")
    with engine.operation():
        sampling = msgspec.structs.asdict(ticket.sampling)
        request = engine.submit(ticket.prompt, name=ticket.name, identity=ticket.identity, **sampling)
        resume(engine, request, ticket.first_token)
    return request


def mark_outgoing(engine: Engine, request: Request) -> None:
    storage = _storage(engine)
    storage.access.journal.note("hand-off", request=request.name)
    storage.outgoing[request] = set()


def resume(engine: Engine, request: Request, token: int) -> None:
    """Give a waiting request the token that another engine chose."""
    storage = _storage(engine)
    storage.access.journal.note("take-over", request=request.name, token=token)
    engine.extend({request: events.Append(request.name, [token])})
    if storage.prefetcher.pending.get(request):
        storage.prefetcher.start(request)  # again, now with the end of the prompt


def _storage(engine: Engine) -> Storage:
    if engine.parts.storage is None or not engine.settings.partial_reuse:
        raise ValueError("a hand-off needs an engine with storage=... and partial_reuse=True")
    return engine.parts.storage
