"""Recording the KV events that a running engine publishes. Nothing is installed in the engine."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack

from kvscope import live
from kvscope.adapters.recording import Recording, check_options
from kvscope.kvevents.sources import Poller, Subscriber
from kvscope.kvevents.stream import SOURCE, Stream
from kvscope.log.files import StrPath
from kvscope.trace.private import Key

__kvscope_plumbing__ = True


class Listener(Recording):
    """A recording that grows in the background, until it is closed."""

    endpoints: list[str]
    """Where it listens. A port given as 0 or * has become the one that was bound."""

    @property
    def flaws(self) -> list[str]:
        """What has gone wrong so far, such as gaps. The report lists these too."""
        return list(self._stream.flaws)

    def summary(self) -> dict[str, int]:
        """How many batches and blocks have been heard of so far."""
        with self._turn:
            return self._stream.summary()

    def resident(self) -> dict[str, int]:
        """How many blocks each pool holds now, as far as the stream has told."""
        with self._turn:
            return self._stream.resident()

    def __repr__(self) -> str:
        heard = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in self.summary().items() if n)
        state = f"{heard or 'nothing yet'}; {self.stopped or 'listening'}"
        return f"<kvscope.Listener on {', '.join(self.endpoints)}: {state}>"

    def _start(self, sources: Sequence[Poller | Subscriber]) -> None:
        self.endpoints = [source.endpoint for source in sources]
        self.begin(SOURCE, {})
        self._stream = Stream(self)
        self._turn, self._leaving = threading.RLock(), threading.Event()
        self._threads = [
            threading.Thread(target=self._follow, args=pair, name="kvscope-listen", daemon=True)
            for pair in enumerate(sources)
        ]
        self.on_close(self._finish)
        for thread in self._threads:
            thread.start()

    def _follow(self, number: int, source: Poller | Subscriber) -> None:
        with self.guard(), source:
            while not self._leaving.is_set() and not self.stopped:
                before = self._stream.batches, len(self._stream.flaws)
                source.serve(self._stream, number, self._turn)
                if before != (self._stream.batches, len(self._stream.flaws)):
                    live.announce(self)  # a step is announced when it begins, and so without its events
            source.drain(self._stream, number, self._turn)

    def _finish(self) -> None:
        self._leaving.set()
        for thread in self._threads:
            thread.join()
        self._stream.finish()


def listen(
    endpoint: str | Sequence[str],
    path: StrPath | None = None,
    *,
    bind: bool = False,
    replay: str | Sequence[str] = (),
    topic: str = "",
    prompts: bool = False,
    last_steps: int | None = None,
    key: Key = None,
    force: bool = False,
) -> Listener:
    """Record KV events from a ZeroMQ `endpoint` of vLLM or SGLang, or from TensorRT-LLM's http:// address.

    Give a list for data-parallel ranks. `bind` is for an engine that connects, as it does to a concrete host.
    `replay`, one for each endpoint, fetches the history and fills gaps. Polling drains the server's events.
    """
    endpoints, replays = (
        [given] if isinstance(given, str) else list(given or ()) for given in (endpoint, replay)
    )
    if not endpoints or len(set(endpoints)) < len(endpoints):
        raise ValueError("give one endpoint, or several that differ")
    if replays and len(replays) != len(endpoints):
        raise ValueError(
            f"give one replay endpoint for each endpoint, not {len(replays)} for {len(endpoints)}"
        )
    check_options(path, last_steps, force)
    with ExitStack() as undo:
        sources: list[Poller | Subscriber] = []
        for number, address in enumerate(endpoints):
            if not address.startswith(("http://", "https://")):
                source = Subscriber(address, bind, replays[number] if replays else None, topic)
                sources.append(undo.enter_context(source))
            elif bind or replays or topic:
                raise ValueError(f"{address} is polled, so bind, replay and topic do not apply to it")
            else:
                sources.append(undo.enter_context(Poller(address)))
        listener = Listener(path, prompts=prompts, last_steps=last_steps, key=key, force=force)
        undo.pop_all()
    listener._start(sources)
    return listener
