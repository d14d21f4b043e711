"""How a running source tells views that its trace has grown, without knowing of any view."""

from typing import Any, Protocol
from weakref import WeakSet


class Watcher(Protocol):
    def on_activity(self, source: Any) -> None:
        """`source` is an engine or a recorder: anything with a `trace`."""


watchers: WeakSet[Watcher] = WeakSet()


def announce(source: Any) -> None:
    for watcher in list(watchers):
        watcher.on_activity(source)
