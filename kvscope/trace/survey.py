"""A first pass over the logs to be merged: which names they share."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from kvscope.analysis.identities import canonical
from kvscope.log import events
from kvscope.log.chunks import TraceError
from kvscope.log.findings import walk
from kvscope.log.store import EventLog

SHARED_TIER = "storage"


class Survey:
    """What one log declares."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.ranks: set[int] = set()
        self.ended = self.was_cut = self.cut_short = False
        self.key: str | None = None
        self.groups: dict[str, list[int]] = {}
        self.decides: set[str] = set()  # the groups in which it does
        self.cited: set[int] = set()  # the events that its saved findings name
        self.stores: dict[str, events.Pool] = {}
        self.extents: Counter[str] = Counter()  # of each store: one past the last block in use
        self.identities: dict[str, str] = {}
        self.tokens: dict[str, list[int]] = {}
        self.rolled_back: set[str] = set()
        self.finished: set[str] = set()
        self.sent: Counter[str] = Counter()  # the host's records
        self.on_streams: set[str] = set()
        for event in log:
            self._take(event)

    def _take(self, event: events.Event) -> None:
        self.ranks.add(event.rank)
        if isinstance(event, events.Access):  # most of a log
            return
        self.key = getattr(event, "key", None) or self.key
        match event:
            case events.Record(stream=None):
                self.sent[event.event] += 1
            case events.Record():
                self.on_streams.add(event.event)
            case events.Ownership() if event.pool in self.stores:
                size = self.stores[event.pool].blocks
                self.extents[event.pool] = max(
                    [self.extents[event.pool], *(block + 1 for block in event.blocks if block < size)]
                )
            case events.Pool() if event.tier == SHARED_TIER:
                self.stores[event.pool] = event
            case events.Request():
                self.identities[event.request] = canonical([event.identity, event.spans])
                self.tokens[event.request] = list(event.tokens)
            case events.Append():
                self.tokens[event.request] += event.tokens
            case events.Rollback():
                self.rolled_back.add(event.request)
            case events.Finish():
                self.finished.add(event.request)
            case events.End():
                self.ended = True
            case events.Group():
                self.groups[event.group] = event.ranks
            case events.Decide():
                self.decides.add(event.group)
            case events.Cut():
                self.was_cut = True
            case events.Checked():
                self.cut_short |= event.dropped > 0
                for finding in walk(event.findings):
                    self.cited.update([finding.index, *(site.index for site in finding.sites)])


class Share(NamedTuple):
    """Where one log's storage pool lies in a merged one."""

    pool: events.Pool
    offset: int


def shared_stores(surveys: Sequence[Survey]) -> dict[tuple[Survey, str], Share]:
    """Storage pools of one shape become one pool, if they come from several logs."""
    shapes: dict[object, list[tuple[Survey, events.Pool]]] = {}
    for survey in surveys:
        for pool in survey.stores.values():
            shapes.setdefault((pool.block_size, tuple(pool.layers), tuple(pool.heads)), []).append(
                (survey, pool)
            )
    shares: dict[tuple[Survey, str], Share] = {}
    for members in shapes.values():
        if len({survey for survey, _ in members}) == 1:
            continue
        first = members[0][1]
        *offsets, used = 0, *accumulate(survey.extents[pool.pool] for survey, pool in members)
        if used > events.MAX_BLOCKS:
            raise TraceError(f"the logs use {used:,} blocks of {first.pool!r}, which no pool can hold")
        merged = replace(first, blocks=max(used, *(pool.blocks for _, pool in members)))
        if any(pool.layout != first.layout for _, pool in members):
            merged.layout = None
        while any(share.pool.pool == merged.pool for share in shares.values()):
            merged.pool += "'"
        for (survey, pool), offset in zip(members, offsets, strict=True):
            shares[survey, pool.pool] = Share(merged, offset)
    return shares


def clashing_requests(surveys: Sequence[Survey]) -> set[str]:
    """The names whose lines in several logs cannot be told as one request's."""
    clashes, by_name = set(), defaultdict(list)
    for survey in surveys:
        for name in survey.tokens:
            by_name[name].append(survey)
    for name, logs in by_name.items():
        longest = max((survey.tokens[name] for survey in logs), key=len)
        # After one rank's rollback, a rank that is behind would be judged by the wrong tokens.
        if len(logs) > 1 and any(
            name in survey.rolled_back
            or survey.identities[name] != logs[0].identities[name]
            or survey.tokens[name] != longest[: len(survey.tokens[name])]
            for survey in logs
        ):
            clashes.add(name)
    return clashes
