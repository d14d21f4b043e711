"""An entry's bytes: a format tag, a checksum, the name of the put that wrote it, and the values.

The checksum also covers the key, so an entry that is found under another's name fails it.
"""

import hashlib
from contextlib import suppress
from typing import NamedTuple

from kvscope.engine.storage.stores import Store

_TAG = b"kvscope1"
_CHECKSUM = slice(len(_TAG), len(_TAG) + 32)
PUT_BYTES = 8
_PUT = slice(_CHECKSUM.stop, _CHECKSUM.stop + PUT_BYTES)


class Entry(NamedTuple):
    put: str  # random, in hex: it joins a reader's trace to the writer's
    values: bytes  # in the order (layer, kv, token, head, dim), whatever the pool's layout


class MissError(Exception):
    """Its message is the reason that the trace gives: "missing", "truncated" or "corrupt"."""


def write_entry(store: Store, key: str, entry: Entry) -> None:
    body = bytes.fromhex(entry.put) + entry.values
    store.put(key, _TAG + _checksum(key, body) + body)


def read_entry(store: Store, key: str, size: int) -> Entry:
    """The entry of `key`, which must have `size` bytes of values."""
    length = _PUT.stop + size
    data = store.get(key, length + 1)
    if data is None:
        raise MissError("missing")
    if len(data) != length or data[: _CHECKSUM.stop] != _TAG + _checksum(key, data[_PUT.start :]):
        with suppress(OSError):
            store.remove(key)  # not every store lets the next put replace it
        raise MissError("truncated" if len(data) < length else "corrupt")
    return Entry(data[_PUT].hex(), data[_PUT.stop :])


def _checksum(key: str, body: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(body)
    return checksum.digest()
