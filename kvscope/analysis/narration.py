"""One plain sentence for each event: what happened, and why."""

import json
import re

from kvscope.analysis.parts import Change
from kvscope.analysis.state import State
from kvscope.analysis.words import count, listing, numbered, positions
from kvscope.log import events as ev
from kvscope.log.events import CACHE

SILENT = (ev.Vocab, ev.Digest, ev.Timing)
"""Lines that annotate other lines. Stepping passes over them."""

COPY_KINDS = ("offload", "onboard", "put", "prefetch", "copy")

_COPIES = {
    "put": ("Put", "so that it outlives the host pool, and other engines can use it"),
    "prefetch": ("Prefetch", "so that {request} need not compute it again"),
    "write-back": ("Offload", "so that it survives eviction; {request} needs the room"),
    "write-through": ("Offload", "straight away, so that a later eviction need not wait for a copy"),
    "onboard": ("Onboard", "so that {request} need not compute it again"),
    "copy-on-write": (
        "Copy on write",
        "because {request} matches only that much, and must write what follows",
    ),
}
_FINISHES = {"stop": "finishes with a stop token", "length": "reaches its token limit", "abort": "is aborted"}


def quote(text: str, most: int = 44) -> str:
    text = " ".join(text.split()) or repr(text)[1:-1]
    return f"“{text if len(text) <= most else text[: most - 1] + '…'}”"


def copy_kind(event: ev.Copy, state: State) -> str:
    """One of `COPY_KINDS`."""
    tiers = [state.pools[pool].tier for pool in (event.src, event.dst)]
    if tiers.count("storage") == 1:
        return "prefetch" if tiers[0] == "storage" else "put"
    on_device = [tier == "device" for tier in tiers]
    if event.reason == "copy-on-write" or on_device[0] == on_device[1]:
        return "copy"
    return "offload" if on_device[0] else "onboard"


def narrate(event: ev.Event, change: Change, state: State) -> str:
    """`state` is the one after the event."""
    match event:
        case ev.Access():
            return _access(event, change, state)
        case ev.Ownership():
            return _ownership(event, state)
        case ev.Copy():
            return _copy(event, change, state)
        case ev.Record() | ev.Wait() | ev.Sync():
            return _order(event, change, state)
        case ev.Lookup():
            return _lookup(event, state)
        case ev.Store() | ev.Evict():
            return _node(event, change, state)
        case ev.Table():
            logical = numbered("logical block", range(event.start, event.start + len(event.blocks)))
            where = numbered(f"{event.pool} block", event.blocks)
            return f"The block table of {event.request} maps {logical} to {where}, for attention to follow."
        case ev.Append():
            return f"{event.request} says {quote(state.text(event.tokens))}."
        case ev.Request():
            identity = f", under the identity {json.dumps(event.identity)}" if event.identity else ""
            prompt = quote(state.text(event.tokens[:80]), 120)
            return f"{event.request} arrives with {count(len(event.tokens), 'token')}{identity}: {prompt}"
        case ev.Preempt():
            whom = "itself" if event.by == event.request else event.by or "others"
            why = f"because no block is left for {whom}"
            return f"{event.request} is preempted, {why}; it will resume from what stays cached."
        case ev.Finish():
            request = state.requests.get(event.request)
            reply = state.text(request.tokens[request.prompt :][:60]) if request else ""
            how = _FINISHES.get(event.reason or "", "finishes")
            return f"{event.request} {how}" + (f", having said {quote(reply, 80)}" if reply else ".")
        case ev.Rollback():
            return f"{event.request} is cut back to {count(event.length, 'token')}."
        case ev.Step() if state.tree_only:
            return "A step begins."
        case ev.Step():
            active = [request.status for request in state.requests.values() if not request.finished]
            running = active.count("running")
            return f"A step begins with {count(running, 'request')} running, {len(active) - running} waiting."
        case ev.Pool(numbered=False):
            size = f"has {count(event.blocks, 'block')}" if event.blocks else "is of unknown size"
            return f"The {event.pool} pool {size}. The log says what it holds, but not in which blocks."
        case ev.Cut():
            return "Earlier steps were cut. The next lines rebuild the cache as they left it."
        case ev.Checked():
            found = count(len(event.findings), "finding")
            return f"The whole run was checked before any of it was cut or hidden, and gave {found}."
        case ev.Pool():
            slots = count(event.block_size, "token")
            return f"The {event.pool} pool starts with {count(event.blocks, 'free block')} of {slots} each."
        case ev.Config():
            return (
                f"Recording starts: {event.source}"
                + "".join(
                    f", {key} {event.settings[key]}" for key in ("model", "device") if key in event.settings
                )
                + "."
            )
        case ev.Decide():
            return f"Rank {event.rank} decides {event.what} = {_value(event):.80} for group {event.group}."
        case ev.Note(what=ev.UNOBSERVED | ev.INCOMPLETE, value=str(sentence)):
            return f"Not observed: {sentence:.300}"
        case ev.Note():
            return f"The engine notes {event.what}: {_value(event):.160}."
        case ev.Group():
            return f"In group {event.group}, {numbered('rank', event.ranks)} must decide alike."
        case ev.Error():
            return f"The engine raised: {event.message}"
        case ev.End(ranks=list(ranks)):
            return f"The run ends, and only {numbered('rank', ranks)} drained."
        case ev.End():
            return "The run ends, with every stream drained."
        case ev.Digest():
            return f"Checksums arrive for {count(len(event.digests), 'slot')} of an earlier access."
        case ev.Timing():
            return f"An earlier launch turns out to have taken {(event.end - event.start) * 1e3:.3g} ms."
    return "The log notes the text of new tokens."


def _value(event: ev.Decide | ev.Note) -> str:
    keyed = not event.public and isinstance(event.value, str) and re.fullmatch("#[0-9a-f]{16}", event.value)
    return f"a withheld value ({event.value})" if keyed else json.dumps(event.value)


def _blocks(pool: str, blocks: list[int]) -> str:
    return numbered(f"{pool} block", blocks) if blocks else f"no valid slot of the {pool} pool"


def _access(event: ev.Access, change: Change, state: State) -> str:
    length, where = event.size, _blocks(event.pool, change.touched[0][1])
    layers = f" in {numbered('layer', event.layers)}" if event.layers else ""
    if event.anonymous:
        verb = "written to" if isinstance(event, ev.Write) else "read from"
        return f"{count(length, 'slot is', 'slots are')} {verb} {where}{layers}, for no known request."
    if event.request is None:
        rows = count(length, "padding row")
        if set(event.slots or ()) == {-1}:
            return f"The batch has {rows} to fill its fixed size; slot -1 tells the kernel to skip padding."
        verb = "written to" if isinstance(event, ev.Write) else "read from"
        return f"The batch has {rows}, {verb} {where}{layers}."
    span = positions(event.start, length)
    if isinstance(event, ev.Read):
        return f"Attention for {event.request} reads {span} from {where}{layers}."
    request = state.requests.get(event.request)
    tokens = request.tokens[event.start : event.start + min(length, 40)] if request else []
    text = f", {quote(state.text(tokens))}," if tokens else ""
    what = f"The KV of {event.request}'s {span}{text}"
    if event.count not in (None, length):
        given = f"{count(event.count or 0, 'row')} for {count(length, 'slot')}"
        return f"{what} is to be written to {where}{layers}, but the kernel is given {given}."
    return f"{what} is written to {where}{layers}."


def _ownership(event: ev.Ownership, state: State) -> str:
    if not event.blocks:
        return f"This {event.op} line for {event.holder} names no block, so nothing changes."
    blocks = numbered(f"{event.pool} block", sorted(event.blocks))
    them = "it" if len(event.blocks) == 1 else "them"
    holder = "The cache" if event.holder == CACHE else event.holder
    if isinstance(event, ev.Alloc):
        purpose = "to copy KV into" if event.holder == CACHE else "for its KV"
        return f"{holder} takes free {blocks} {purpose}."
    if isinstance(event, ev.Adopt):
        return f"{holder} already held {blocks} when recording began, so the contents are unknown."
    if isinstance(event, ev.Hold):
        if event.holder == CACHE:
            return f"The cache takes a reference to {blocks}, so that later requests can reuse {them}."
        return f"{holder} takes a reference to {blocks}, so that nothing evicts {them} while in use."
    fates = {"free": 0, "still cached": 0, "still held": 0}
    for number in event.blocks:
        block = state.blocks[event.pool].get(number)
        fates[
            "free" if not (block and block.holders) else "still held" if block.locks else "still cached"
        ] += 1
    outcome = [fate if n == len(event.blocks) else f"{n} {fate}" for fate, n in fates.items() if n]
    return f"{holder} releases {blocks}, leaving {them + ' ' if len(outcome) == 1 else ''}{listing(outcome)}."


def _copy(event: ev.Copy, change: Change, state: State) -> str:
    (_, sources), (_, targets) = change.touched
    kind = copy_kind(event, state)
    title, why = _COPIES.get(kind if kind == "put" else event.reason or "", (kind.capitalize(), ""))
    filled = [state.blocks[event.dst].get(number) for number in targets[:12]]
    text = "".join(state.text(block.tokens) for block in filled if block)
    what = f"the KV of {quote(text, 32)}" if text else count(len(event.src_slots), "slot")
    route = f"from {_blocks(event.src, sources)} to {_blocks(event.dst, targets)}"
    verb = "is copied" if event.stream is None else "is queued to move"
    why = ", " + why.format(request=event.request or "a request") if why else ""
    return f"{title}: {what} {verb} {route}{why}."


def _order(event: ev.Record | ev.Wait | ev.Sync, change: Change, state: State) -> str:
    if isinstance(event, ev.Record):
        who = f"The {event.stream} stream" if event.stream else "The host"
        return f"{who} records event {event.event}, a marker for its work so far that others can wait for."
    if isinstance(event, ev.Wait):
        waits = f"The {event.stream} stream waits for {event.event}"
        if change.follows is None:
            return f"{waits}, which is not on record, so this orders nothing."
        return f"{waits}, so that it cannot overtake the work before that event."
    what = event.event or f"the {event.stream} stream"
    did = f"polls {what} and finds it done" if event.poll else f"waits until {what} is done"
    landed: dict[str, list[int]] = {}
    for flight in change.landed:
        landed.setdefault(flight.dst, []).extend(flight.targets)
    places = " and ".join(numbered(f"{pool} block", sorted(blocks)) for pool, blocks in landed.items())
    return f"The host {did}" + (f", so it knows that the KV has landed in {places}." if landed else ".")


def _lookup(event: ev.Lookup, state: State) -> str:
    request = state.requests.get(event.request)
    total = f" of its {len(request.tokens):,} tokens" if request else " tokens"
    if not any(event.hits.values()):
        return f"{event.request} is admitted and finds none{total} cached, so it must compute them all."
    tiers = listing(f"{tokens:,} on the {pool}" for pool, tokens in event.hits.items())
    partial = (
        f", with {event.partial_tokens} from a block that matches only in part"
        if event.partial_tokens
        else ""
    )
    return (
        f"{event.request} is admitted and finds {sum(event.hits.values()):,}{total} cached: {tiers}{partial}."
    )


def _node(event: ev.Store | ev.Evict, change: Change, state: State) -> str:
    if change.node is None:
        node = f"Node {event.node}" if state.pools[event.pool].numbered else "A block"
        return f"{node}, which this log never stored, is evicted from the {event.pool} pool."
    tokens, copies = change.node.tokens, change.node.blocks
    text = quote(state.text(tokens)) if tokens else "A block of unknown tokens"
    place = (
        numbered(f"{event.pool} block", change.touched[0][1]) if change.touched else f"the {event.pool} pool"
    )
    if isinstance(event, ev.Store):
        if event.copies > 1:
            return f"{text} is stored again in {place}, which now has {event.copies:,} copies of it."
        if len(copies) == 1:
            return (
                f"{text} joins the reuse tree in {place}, where a request with the same prefix can find it."
            )
        return f"The tree notes that {text} is now also in {place}."
    why = {
        "lru": f", as it has been idle longest and {event.by or 'a request'} needs room",
        "orphan": ", as the prefix that leads to it is going",
        "moved": ", as it has moved",
        "cleared": ", as the whole cache is reset",
    }.get(event.reason or "", "")
    rest = f"a copy stays on the {listing(copies)}" if copies else "no copy is left"
    return f"{text} is evicted from {place}{why}; {rest}."
