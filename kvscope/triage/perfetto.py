"""A trace in Perfetto's protobuf form: a track a stream, and an arrow from each record to its waits."""

from collections import defaultdict
from typing import Any

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace as Proto
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from kvscope.analysis.narration import SILENT, copy_kind, narrate
from kvscope.analysis.parts import Change
from kvscope.analysis.state import State
from kvscope.log import events as ev
from kvscope.trace import Trace

BEGIN, END, INSTANT = TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_SLICE_END, TrackEvent.TYPE_INSTANT
UNTIMED = 1000
"""Nanoseconds from one event to the next, where the log gives no times."""


def render(trace: Trace) -> bytes:
    writer, state = _Writer(trace), State()
    for index, event in enumerate(trace):
        writer.add(index, event, state.apply(event), state)
    return writer.finish()


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self._proto = Proto()
        self._tracks: dict[tuple[object, ...], int] = {}
        self._open: set[int] = set()  # tracks with a slice that has not ended
        self._launches: dict[ev.Name | None, tuple[float, float]] = {}
        self._arrows: dict[int, list[int]] = defaultdict(list)  # by record: the events that wait for it
        self._follows: dict[int, int] = {}  # by wait or sync: when its record was
        self._findings = trace.findings
        self._blamed: dict[int, list[int]] = defaultdict(list)  # by event: the findings that name it
        self._origin = 0.0
        self._length = len(trace)
        records: dict[str | None, int] = {}
        timed: tuple[int, float] | None = None  # the first event that has a time
        for index, event in enumerate(trace):
            self._origin = min(self._origin, event.t or 0)
            if timed is None and event.t is not None:
                timed = index, event.t
            if isinstance(event, ev.Timing):
                self._launches[event.launch] = event.start, event.end
            elif isinstance(event, ev.Record):
                records[event.event] = index
            elif isinstance(event, ev.Wait | ev.Sync) and event.event in records:
                self._arrows[records[event.event]].append(index)
        # A cut's opening has no times. It goes just before the rest, and not hours before, at zero.
        begin = max(self._nanoseconds(timed[1]) - (timed[0] + 1) * UNTIMED, 0) if timed else 0
        self._clocks: dict[int, int] = defaultdict(lambda: begin)  # by track: nothing more goes before this
        report = trace.check()
        mark = self._event(self._track(0, "verdict"), begin, INSTANT, report.headline)
        _annotate(mark, not_observed="\n".join(report.not_observed))
        for number, finding in enumerate(self._findings):
            for index in {finding.index, *(site.index for site in finding.sites[:2])}:
                self._blamed[index].append(number)

    def add(self, index: int, event: ev.Event, change: Change, state: State) -> None:
        if isinstance(event, SILENT) and index not in self._blamed:
            return
        host = self._track(event.rank, "host")
        now = self._clocks[host] + UNTIMED if event.t is None else self._nanoseconds(event.t)
        now = self._clocks[host] = max(now, self._clocks[host] + 1)
        stream = None if isinstance(event, ev.Sync) else getattr(event, "stream", None)
        track = host if stream is None else self._track(event.rank, f"stream {stream}")
        # A launch's accesses share one timing, and the first of them carries it.
        ran = self._launches.pop(getattr(event, "launch", None), None) if stream else None
        start = self._nanoseconds(ran[0]) if ran else now
        start = max(start, self._clocks[track] + (track != host), self._follows.get(index, -1) + 1)
        line = self._event(track, start, BEGIN if ran else INSTANT, _title(event, state))
        self._clocks[track] = max(start + 1, self._nanoseconds(ran[1])) if ran else start
        if ran:
            self._event(track, self._clocks[track], END)
        _annotate(line, what=narrate(event, change, state), event=index, step=event.step, at=event.at)
        line.categories.append(event.op)
        for waiter in self._arrows.pop(index, ()):
            line.flow_ids.append(waiter + 1)
            self._follows[waiter] = start
        if self._follows.pop(index, None) is not None:
            line.terminating_flow_ids.append(index + 1)
        for number in self._blamed.get(index, ()):
            line.flow_ids.append(self._length + 1 + number)
            if (finding := self._findings[number]).index == index:
                mark = self._event(self._track(event.rank, "findings"), start, INSTANT, finding.kind)
                _annotate(mark, report=str(finding))
        self._spans(event, now)
        if isinstance(event, ev.Ownership | ev.Store | ev.Evict):
            numbered = state.pools[event.pool].numbered
            if numbered == isinstance(event, ev.Ownership):
                track = self._track(event.rank, f"{event.pool} blocks in use", counter=True)
                used = len(state.blocks[event.pool]) if numbered else state.resident.get(event.pool, 0)
                self._event(track, now, TrackEvent.TYPE_COUNTER).counter_value = used

    def finish(self) -> bytes:
        last = max(self._clocks.values(), default=0) + 1
        for track in sorted(self._open):
            self._event(track, last, END)
        return bytes(self._proto.SerializeToString())

    def _spans(self, event: ev.Event, now: int) -> None:
        """Steps and requests are slices. Perfetto packs tracks of one name into a single row."""
        if isinstance(event, ev.Step):
            track, name = self._track(event.rank, "steps"), f"step {event.step}"
        elif isinstance(event, ev.Request | ev.Finish):
            track, name = self._track(0, "requests", event.request), event.request
        else:
            return
        now = self._clocks[track] = max(now, self._clocks[track])
        if track in self._open:
            self._open.remove(track)
            self._event(track, now, END)
        if not isinstance(event, ev.Finish):
            self._open.add(track)
            self._event(track, now, BEGIN, name)

    def _nanoseconds(self, seconds: float) -> int:
        return min(max(round((seconds - self._origin) * 1e9), 0), 1 << 62)

    def _track(self, rank: int, *names: str, counter: bool = False) -> int:
        key = (rank, counter, *names)
        if key not in self._tracks:
            parent = self._track(rank) if names else None
            self._tracks[key] = uuid = len(self._tracks) + 1
            track = self._proto.packet.add().track_descriptor
            track.uuid, track.name = uuid, names[0] if names else f"kvscope rank {rank}"
            if parent:
                track.parent_uuid = parent
            if counter:
                track.counter.unit_name = "blocks"
        return self._tracks[key]

    def _event(self, track: int, time: int, kind: Any, name: str | None = None) -> Any:
        event = self._proto.packet.add(timestamp=time, trusted_packet_sequence_id=1).track_event
        event.type, event.track_uuid = kind, track
        if name is not None:
            event.name = name
        return event


def _title(event: ev.Event, state: State) -> str:
    verb = copy_kind(event, state) if isinstance(event, ev.Copy) else event.op
    about = next(filter(None, (getattr(event, name, None) for name in ("request", "holder", "event"))), None)
    return f"{verb} {about}" if about else verb


def _annotate(event: Any, /, **values: str | int | None) -> None:
    for name, value in values.items():
        if isinstance(value, str):
            event.debug_annotations.add(name=name, string_value=value)
        elif value is not None:
            event.debug_annotations.add(name=name, int_value=value)
