"""Who must wait for whom: the pending reads and writes of each physical block."""

from collections.abc import Hashable, Iterable

from kvscope.engine.streams import Event, Streams

__kvscope_plumbing__ = True

Place = tuple[str, int]
"""A pool's name, and a block in it."""


class Fences:
    """Call `wait` before a launch that touches blocks, and `record` after it."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.last_write: dict[Hashable, Event] = {}
        self.last_reads: dict[Hashable, dict[str, Event]] = {}

    def key(self, place: Place) -> Hashable:
        """Blocks change owners and nodes change blocks, so only the physical place is a safe key."""
        return place

    def hazards(self, reads: Iterable[Place], writes: Iterable[Place]) -> list[Event]:
        """Each stream's latest event that is in the way, and that the host has not seen done.

        A read follows the last write. A write follows that, and every read since.
        """
        found: list[Event | None] = [self.last_write.get(self.key(place)) for place in reads]
        for key in map(self.key, writes):
            found.append(self.last_write.get(key))
            found.extend(self.last_reads.get(key, {}).values())
        latest: dict[str, Event] = {}
        for event in found:
            if event and event.number >= latest.get(event.stream, event).number:
                latest[event.stream] = event
        return list(filter(self.streams.pending, latest.values()))

    def wait(self, stream: str, reads: Iterable[Place], writes: Iterable[Place]) -> None:
        for event in self.hazards(reads, writes):
            if event.stream != stream:
                self.streams.wait(stream, event)

    def record(self, stream: str, reads: Iterable[Place], writes: Iterable[Place]) -> None:
        event = self.streams.record(stream)
        for key in map(self.key, reads):
            self.last_reads.setdefault(key, {})[stream] = event
        for key in map(self.key, writes):
            self.last_write[key] = event
            self.last_reads.pop(key, None)
