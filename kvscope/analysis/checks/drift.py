"""Why two ranks decided differently: the first change to a cache that one had made and the other had not.

Ranks number blocks and nodes as they like, so changes are matched by kind, tier and tokens, and counted.
"""

from collections.abc import Hashable
from typing import NamedTuple

from kvscope.analysis.checks.causes import Roles
from kvscope.analysis.checks.sites import Sites, who
from kvscope.analysis.identities import canonical
from kvscope.analysis.words import count, quoted
from kvscope.log import events as ev


class Lead(NamedTuple):
    roles: Roles
    sentences: list[str]


class Change(NamedTuple):
    line: int
    step: int
    weight: int  # within a step, the lighter is the likelier cause: an eviction only makes room
    text: str
    copy: int | None  # the latest copy to or from its block


class History:
    """One rank's changes up to its decision."""

    def __init__(self, decision: int) -> None:
        self.decision = decision
        self.pools: dict[str, int] = {}  # the line that declares the first pool of each tier
        self.changes: dict[Hashable, list[Change]] = {}
        self.notes: dict[str, int] = {}  # its decisions in other groups, since the last in this one
        self.prefixes: dict[ev.Name | None, int] = {}  # by node: a hash of all tokens up to its last
        self.copies: dict[tuple[str, int], int] = {}


def find_lead(sites: Sites, first: int, second: int) -> Lead | None:
    """What lies behind two decisions that differ, if the log shows it."""
    histories = _read(sites, first, second)
    (one, ours), (other, theirs) = histories.items()
    sides = [(one, ours, other, theirs), (other, theirs, one, ours)]
    lone = [
        (changes[len(against.changes.get(key, ()))], rank, peer)
        for rank, history, peer, against in sides
        for key, changes in history.changes.items()
        if len(changes) > len(against.changes.get(key, ()))
    ]
    sizes = _unequal_pools(sites, ours, theirs)
    if lone:
        change, rank, peer = min(lone, key=lambda item: (item[0].step, item[0].weight, item[0].line))
        when = sites.site("cause", change.line).when
        after = "" if change.copy is None else f", following the {sites.site('copy', change.copy).text}"
        sentence = f"Behind it: at {when}, rank {rank} {change.text}{after}. Rank {peer} had not."
        shown = change.line if change.copy is None else change.copy
        return Lead([("cause", shown)], [sentence, *(f"Also, {size}." for size, _ in sizes)])
    for _, history, peer, against in sides:
        for key, index in history.notes.items():
            if key not in against.notes:
                site = sites.site("cause", index)
                return Lead(
                    [("cause", index)],
                    [f"Behind it: at {site.when}, {site.text}. Rank {peer} has no such line."],
                )
    return Lead(sizes[0][1], [f"Behind it: {sizes[0][0]}."]) if sizes else None


def _unequal_pools(sites: Sites, ours: History, theirs: History) -> list[tuple[str, Roles]]:
    found: list[tuple[str, Roles]] = []
    for tier, index in ours.pools.items():
        indexes = index, theirs.pools.get(tier, index)
        pools = [pool for pool in map(sites.log.__getitem__, indexes) if isinstance(pool, ev.Pool)]
        if pools[0].blocks != pools[1].blocks and tier != "storage":  # a store's size is nominal
            words = [
                f"{p.pool} has {count(p.blocks, 'block')} of {count(len(p.layers), 'layer')}" for p in pools
            ]
            found.append((", and ".join(words), [("cause", index) for index in indexes]))
    return found


def _read(sites: Sites, first: int, second: int) -> dict[int, History]:
    log = sites.log
    histories = {log[index].rank: History(index) for index in (first, second)}
    group = getattr(log[first], "group", None)
    tiers: dict[str, str] = {}
    owners = {ev.CACHE}  # a request's release follows from a decision, and the cache's from an eviction
    opening = False  # the events after a cut only rebuild the cache, so none of them is a cause
    for index, event in enumerate(log.between(0, second)):
        opening = isinstance(event, ev.Cut) or (opening and event.step is None)
        if isinstance(event, ev.Pool):
            tiers[event.pool] = event.tier
        elif isinstance(event, ev.Request):
            owners.add(event.request)
        history = histories.get(event.rank)
        if history is None or index >= history.decision:
            continue
        match event:
            case ev.Pool():
                history.pools.setdefault(event.tier, index)
            case ev.Decide() if event.group == group:
                history.notes.clear()
            case ev.Decide() | ev.Note():
                history.notes[canonical([event.what, event.value])] = index
            case ev.Copy():
                for pool, slots in ((event.src, event.src_slots), (event.dst, event.dst_slots)):
                    size = sites.block_sizes.get(pool, 1)
                    history.copies.update({(pool, slot // size): index for slot in slots})
            case ev.Alloc():
                for block in event.blocks:
                    history.copies.pop((event.pool, block), None)
            case ev.Store():
                if event.tokens:
                    history.prefixes[event.node] = hash((history.prefixes.get(event.parent), *event.tokens))
                key = "store", tiers.get(event.pool), history.prefixes.get(event.node)
                _add(history, key, index, event, event.block, f"cached node {event.node} in {event.pool}")
            case ev.Evict():
                key = "evict", tiers.get(event.pool), history.prefixes.get(event.node)
                text = f"evicted node {event.node} from {event.pool}"
                _add(history, key, index, event, None, text + (f" for {who(event.by)}" if event.by else ""))
            case ev.Release() if event.holder not in owners:
                holder = event.holder.removesuffix(f"@{event.rank}")
                for block in event.blocks:
                    text = f"let go of {event.pool} block {block}, which {quoted(holder)} held"
                    _add(history, ("release", tiers.get(event.pool), holder), index, event, block, text)
        if opening:
            history.changes.clear()
    return histories


def _add(
    history: History,
    key: Hashable,
    index: int,
    event: ev.Store | ev.Evict | ev.Release,
    block: int | None,
    text: str,
) -> None:
    copy = None if block is None else history.copies.get((event.pool, block))
    change = Change(index, event.step or 0, isinstance(event, ev.Evict), text, copy)
    history.changes.setdefault(key, []).append(change)
