"""A fourth stream, on which no kernel ever runs."""

from kvscope.engine.streams import Event, Streams
from kvscope.log import events

__kvscope_plumbing__ = True

PRIVATE = "private"


class WithPrivateStream(Streams):
    def wait(self, stream: str, event: Event) -> None:
        self.recorder.emit(events.Wait(event.name, stream))
        if stream != PRIVATE:  # it runs nothing, so there is nothing to hold back
            self.backend.wait(stream, event.handle)
