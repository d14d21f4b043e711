"""What the writing and the prefetching side of the storage tier share."""

from dataclasses import dataclass

from kvscope.engine.blocks import HOST
from kvscope.engine.fences import Fences
from kvscope.engine.storage.connector import Connector
from kvscope.engine.storage.journal import Journal
from kvscope.engine.storage.keys import Keys
from kvscope.engine.storage.link import Link
from kvscope.engine.streams import Event
from kvscope.engine.tiers import Tiers
from kvscope.log import events

__kvscope_plumbing__ = True


@dataclass(frozen=True)
class Access:
    tiers: Tiers
    fences: Fences
    connector: Connector
    keys: Keys
    link: Link
    journal: Journal

    def hazards(self, block: int, *, writing: bool) -> list[Event]:
        """The copies that the host has yet to see done before it may touch a host block."""
        places = [(HOST, block)]
        return self.fences.hazards(places, places if writing else [])

    def wait(self, hazards: list[Event]) -> None:
        streams = self.fences.streams
        for event in hazards:
            streams.backend.synchronize(event.handle)
            streams.recorder.emit(events.Sync(event.name))
