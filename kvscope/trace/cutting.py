"""Cutting a stretch out of a log, so that it stands alone and gives the verdict of the whole.

The whole is checked first. The stretch gets an opening that rebuilds the cache, and ends with the findings.
"""

from typing import Any

from kvscope.analysis.checks.coverage import covered, lasting_gaps, unchecked_hit_tokens
from kvscope.analysis.checks.state import State
from kvscope.analysis.ordering import lane_of
from kvscope.log import events as ev
from kvscope.log.findings import reindexed
from kvscope.log.store import EventLog
from kvscope.trace.opening import Opening


def span(log: EventLog, first: int | None, last: int | None) -> tuple[int, int]:
    """The indexes that steps `first` to `last` start and stop at. None leaves that side as it is."""
    start, stop, steps = None, 0, set()
    for index, event in enumerate(log):
        if event.step is not None:
            steps.add(event.step)
            if (first is None or first <= event.step) and (last is None or event.step <= last):
                start, stop = index if start is None else start, index + 1
    if start is None:
        known = f"its steps are {min(steps)} to {max(steps)}" if steps else "it has no steps"
        raise ValueError(f"no step of this trace is in that range: {known}")
    return (
        0 if first is None or first <= min(steps) else start,
        len(log) if last is None or last >= max(steps) else stop,
    )


def cut(log: EventLog, start: int, stop: int, into: EventLog, *, growing: bool = False) -> int:
    """Give `into` an opening, the events from `start` up to `stop`, and what a check of the log says.

    If `growing`, the events from `stop` on will follow. Returns how far the kept events' indexes moved.
    """
    # An earlier cut may have left nothing of a rank but its findings.
    ranks = sorted({rank for event in log for rank in _ranks(event)})
    state = State(log)
    state.advance(start)
    opening = Opening(state, growing)
    for event in opening.events(stop, ranks) if start else ():
        into.append(event)
    shift = len(into) - start
    for event in log.between(start, stop):
        # The line added below takes the place of an earlier check, whose indexes are now stale.
        into.append(ev.Checked(step=event.step, rank=event.rank) if isinstance(event, ev.Checked) else event)

    state.advance(stop if growing else len(log))
    gaps = list(lasting_gaps(state))
    if growing and any(slots.index < start for slots in state.accesses.contents.undecided):
        gaps.append("Reads were dropped before the tokens came that would judge them.")
    stamp: dict[str, Any] = {"rank": ranks[0], "step": log[stop - 1].step}
    into.extend([ev.Note(ev.INCOMPLETE, gap, True, **stamp) for gap in dict.fromkeys(gaps)])

    def new_index(index: int) -> int:
        """The `cut` line stands for each event before the stretch, and the `checked` line for those after."""
        if index < start:
            return len(opening.standing)
        return index + shift if index < stop else len(into)

    findings = reindexed(state.ledger.findings(), new_index)
    dropped = sum(check.dropped for check in state.checks) + (0 if growing else len(log) - stop)
    checked = ev.Checked(findings, ranks, covered(state), unchecked_hit_tokens(state), dropped, **stamp)
    if growing:
        checked.lossy = opening.lossy or any(check.lossy for check in state.checks)
        checked.ordered = _ordered_streams(state, opening.accesses, ranks)
    into.append(checked)
    into.remarks += log.remarks
    into.flush()
    return shift


def _ranks(event: ev.Event) -> list[int]:
    return [event.rank, *event.ranks] if isinstance(event, ev.Checked) else [event.rank]


def _ordered_streams(state: State, dropped: dict[str, int], ranks: list[int]) -> list[str] | None:
    """The streams that follow each lane's last dropped access. None if the hosts saw those done."""
    races = state.accesses.races

    def follows(stream: str | None, rank: int = 0) -> bool:
        clock = races.ordering.clocks.get(lane_of(stream, rank), {})
        return all(clock.get(lane, -1) >= index for lane, index in dropped.items())

    known = [lane.removeprefix("stream:") for lane in races.ordering.clocks if lane.startswith("stream:")]
    streams = None if all(follows(None, rank) for rank in ranks) else set(filter(follows, known))
    for earlier in races.ordered.values():  # what earlier cuts dropped
        streams = set(earlier) if streams is None else streams.intersection(earlier)
    return None if streams is None else sorted(streams)
