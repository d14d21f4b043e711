"""Who holds a block, and since when."""

from dataclasses import dataclass
from typing import NamedTuple

from kvscope.analysis.answers import Answer, Line, cite, moment, until
from kvscope.analysis.words import listing, quoted
from kvscope.log.events import Alloc, Event, Finish, Ownership, Pool, Release
from kvscope.log.store import EventLog
from kvscope.log.validation import unknown


class Holding(NamedTuple):
    holder: str
    since: int  # an event index
    step: int | None
    at: str | None


@dataclass(repr=False)
class Holders(Answer):
    holdings: list[Holding]
    """One for each reference, oldest first."""

    @property
    def names(self) -> list[str]:
        return [holding.holder for holding in self.holdings]


_VERBS = {"alloc": "allocates it", "adopt": "adopts it", "hold": "takes a reference"}


def holders(log: EventLog, pool: str, block: int, at: int | None = None) -> Holders:
    pools: dict[str, Pool] = {}
    references: dict[str, list[tuple[int, Ownership]]] = {}
    finished: dict[str, tuple[int, Event]] = {}
    freed: tuple[int, Ownership] | None = None
    for index, event in enumerate(log.between(0, moment(log, at) + 1)):
        if isinstance(event, Ownership):
            if block not in event.blocks or event.pool != pool:
                continue
            theirs, times = references.setdefault(event.holder, []), event.blocks.count(block)
            if not isinstance(event, Release):
                theirs += [(index, event)] * times
            elif theirs:
                del theirs[-times:]
                freed = (index, event)
        elif isinstance(event, Finish):
            if references.get(event.request):
                finished[event.request] = (index, event)
        elif isinstance(event, Pool):
            pools[event.pool] = event
    if pool not in pools:
        raise ValueError(unknown("pool", pool, pools) + until(at))
    if not pools[pool].numbered:
        raise ValueError(f"pool {quoted(pool)} gives no block numbers, so nothing says who holds a block")
    if not 0 <= block < pools[pool].blocks:
        raise ValueError(f"pool {quoted(pool)} has no block {block}: it has {pools[pool].blocks:,} blocks")

    held = sorted((entry for theirs in references.values() for entry in theirs), key=lambda entry: entry[0])
    holdings = [Holding(taken.holder, index, taken.step, taken.at) for index, taken in held]
    names = dict.fromkeys(holding.holder for holding in holdings)
    if held:
        state = f"is held by {listing(map(quoted, names))}"
    elif block in pools[pool].sink:
        state = "is set aside for padding, and needs no holder"
    elif pools[pool].filled and not freed:
        state = "was filled before the log began, and no line says who holds it"
    else:
        state = "is free" if freed else "is free, and has never been held"
    lines = [Line(f"{pool} block {block} {state}")]
    for number, (index, taken) in enumerate(held):
        fault = " while it is still held" if number and isinstance(taken, Alloc) else ""
        lines.append(cite(log, index, taken, f"{quoted(taken.holder)} {_VERBS[taken.op]}{fault}"))
    for name in filter(finished.__contains__, names):
        lines.append(cite(log, *finished[name], f"{quoted(name)} finishes, and has not released it since"))
    if freed and not held:
        lines.append(cite(log, *freed, f"{quoted(freed[1].holder)} releases the last reference"))
    return Holders(lines, holdings)
