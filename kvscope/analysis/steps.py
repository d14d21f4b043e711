"""One plain sentence for each engine step."""

from collections import Counter

from kvscope.analysis.narration import copy_kind, quote
from kvscope.analysis.parts import Change
from kvscope.analysis.state import State
from kvscope.analysis.words import count, listing
from kvscope.log import events as ev


class StepSummary:
    """Takes in one step's events; `str()` is its sentence."""

    def __init__(self) -> None:
        self._before: list[str] = []  # scheduling, then the model, then what came of it
        self._after: list[str] = []
        self._moved: Counter[str] = Counter()
        self._needy: dict[str, None] = {}
        self._written: dict[str, set[int]] = {}
        self._said: dict[str, str] = {}
        self._finished: list[str] = []
        self._arrived: list[str] = []
        self._churn: Counter[str] = Counter()  # in pools that have no block numbers, and so no copies
        self._reset = self._tree_only = False

    def add(self, event: ev.Event, change: Change, state: State) -> None:
        match event:
            case ev.Step():
                self._tree_only = state.tree_only
            case ev.Evict(reason="cleared"):
                self._reset = True
            case ev.Store() | ev.Evict() if not state.pools[event.pool].numbered:
                self._churn[
                    f"{'stored in' if isinstance(event, ev.Store) else 'removed from'} {event.pool}"
                ] += 1
            case ev.Write(request=str(name)):
                length = event.size if event.count is None else min(event.size, event.count)
                self._written.setdefault(name, set()).update(range(event.start, event.start + length))
            case ev.Append():
                self._said[event.request] = self._said.get(event.request, "") + state.text(event.tokens)
            case ev.Lookup():
                hits = listing(f"{count(n, 'token')} from the {pool}" for pool, n in event.hits.items() if n)
                if f"{event.request} arrives" in self._before:
                    self._before.remove(f"{event.request} arrives")
                self._before.append(f"{event.request} starts, reusing {hits or 'nothing'}")
            case ev.Preempt():
                self._before.append(f"{event.request} is preempted for lack of blocks")
            case ev.Copy():
                self._moved[copy_kind(event, state)] += len(change.touched[1][1])
                if event.reason == "write-back" and event.request:
                    self._needy[event.request] = None
            case ev.Evict() if change.node and not change.node.blocks:
                self._moved["drop"] += 1
            case ev.Finish():
                self._finished.append(event.request)
            case ev.Request() if not (self._written or self._said or self._finished):
                self._before.append(f"{event.request} arrives")
            case ev.Request():
                self._arrived.append(event.request)
            case ev.Error():
                self._after.append("the engine raises")

    def __str__(self) -> str:
        room = f" to make room for {listing(self._needy)}" if self._needy else ""
        fates = {
            "offload": f"offloaded{room}",
            "drop": "dropped",
            "put": "put in storage",
            "prefetch": "prefetched from storage",
            "onboard": "onboarded",
            "copy": "copied",
        }
        clauses = ["the cache is reset" * self._reset, *self._before[:3]]
        if len(self._before) > 3:
            clauses[3:] = [f"{len(self._before) - 2:,} more arrive, start or are preempted"]
        clauses += [f"{count(n, 'block is', 'blocks are')} {fate}" for fate, n in self._churn.items()]
        clauses += [
            f"{count(n, 'block is', 'blocks are')} {fate}"
            for kind, fate in fates.items()
            if (n := self._moved[kind])
        ]
        prefills = [f"{len(done)} tokens of {name}" for name, done in self._written.items() if len(done) > 1]
        if prefills:
            clauses.append(f"the model computes {listing(prefills, 3)}")
        elif self._written and not self._said:
            clauses.append(f"the model computes one token of {listing(self._written)}")
        if len(self._said) > 3:
            clauses.append(f"{len(self._said)} requests each say their next token")
        else:
            clauses.append(listing(f"{name} says {quote(text, 20)}" for name, text in self._said.items()))
        for names, verb, plural in (
            (self._finished, "finishes", "finish"),
            (self._arrived, "arrives", "arrive"),
        ):
            if names:
                clauses.append(f"{listing(names)} {verb if len(names) == 1 else plural}")
        idle = "the tree does not change" if self._tree_only else "no request makes progress"
        return ("; ".join(filter(None, clauses + self._after)) or idle) + "."
