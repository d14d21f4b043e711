"""What the trace is told of a store: its pools, its puts and gets, and what each poll found."""

import secrets
from typing import Any

from msgspec.structs import replace

from kvscope.engine.blocks import HOST
from kvscope.engine.storage.entries import PUT_BYTES
from kvscope.layouts import Layout
from kvscope.log import digests, events
from kvscope.log.events import CACHE
from kvscope.trace import Recorder

__kvscope_plumbing__ = True

STORAGE = "storage"
Place = tuple[str, int]


class Journal:
    def __init__(self, recorder: Recorder, host: Layout, layers: list[int], digested: bool) -> None:
        self._recorder = recorder
        self._size = host.size("token")
        self._template = events.Pool(STORAGE, 0, self._size, STORAGE, layers, list(range(host.size("head"))))
        self._template.digest = digests.SCHEME if digested else None
        self._places: dict[str, Place] = {}  # by the name of the put
        self._pools = self._used = 0
        self._declare(4 * host.size("block"))

    def put(self, block: int, tokens: int, request: str) -> str:
        """A host block is copied into a new entry. Returns the name of the put."""
        name = secrets.token_hex(PUT_BYTES)
        pool, target = self._new_place(name)
        copy = events.Copy(HOST, self._slots(block, tokens), pool, self._slots(target, tokens))
        copy.request, copy.reason = request, "write-through"
        self._recorder.emit(events.Alloc(pool, [target], CACHE), copy, events.Record(f"put:{name}"))
        return name

    def get(self, name: str, block: int, tokens: int, request: str, layout: Layout | None) -> str:
        """The entry of a put is copied into a host block. Returns the pool that it came from."""
        self._recorder.emit(events.Sync(f"put:{name}"))
        if name not in self._places:
            pool, source = self._new_place(name)
            self._recorder.emit(events.Adopt(pool, [source], CACHE))
        pool, source = self._places[name]
        copy = events.Copy(pool, self._slots(source, tokens), HOST, self._slots(block, tokens))
        copy.request, copy.reason, copy.dst_layout = request, "prefetch", layout
        self._recorder.emit(copy)
        return pool

    def note(self, what: str, **value: Any) -> None:
        self._recorder.emit(events.Note(what, value, public="token" not in value))

    def _new_place(self, name: str) -> Place:
        # A store has no size, and a pool must declare one. So a larger pool follows each that fills up.
        if self._used == self._pool.blocks:
            self._declare(4 * self._used)
        self._places[name] = self._pool.pool, self._used
        self._used += 1
        return self._places[name]

    def _declare(self, blocks: int) -> None:
        self._pools, self._used = self._pools + 1, 0
        name = STORAGE if self._pools == 1 else f"{STORAGE}-{self._pools}"
        self._pool = replace(self._template, pool=name, blocks=min(blocks, events.MAX_BLOCKS))
        self._recorder.emit(self._pool)

    def _slots(self, block: int, tokens: int) -> list[int]:
        return list(range(block * self._size, block * self._size + tokens))
