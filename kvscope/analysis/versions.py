"""A dict as it stood at any keyframe, without storing all of it each time or loading all of it back."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import IO, Any

import msgspec

FEW_ROWS = 4096
"""A dict of up to this many rows is stored whole now and then, so that listing it takes few reads."""

_BUCKETS, _MARK = 4093, (1 << 31) - 1
_encode = msgspec.msgpack.Encoder().encode


class Versions:
    """For each keyframe, the rows that changed since the one before. None stands for a row that went."""

    def __init__(self, file: IO[bytes], lock: Any, kind: Any) -> None:
        self.changed: set[Any] = set()
        """Its owner adds the keys of rows that may have changed."""
        self._file, self._lock = file, lock
        self._decode = msgspec.msgpack.Decoder(dict[int | str, kind | None]).decode
        self._places = array("q")  # for each keyframe: offset, size, rows in all, and the latest whole one
        self._since = 0
        # Eight bytes a change: part of the key's hash, and the keyframe.
        self._index: dict[int, array[int]] = defaultdict(lambda: array("q"))

    def __len__(self) -> int:
        return len(self._places) // 4

    def keep(self, rows: dict[Any, Any]) -> None:
        number, index = len(self), self._index
        self._since += len(self.changed)
        whole = not number or 0 < self._since >= len(rows) <= FEW_ROWS
        if whole:
            self._since, data = 0, _encode(rows)
        else:
            data = _encode({key: rows.get(key) for key in self.changed}) if self.changed else b""
            for code in map(hash, self.changed):
                index[code % _BUCKETS].append((code & _MARK) << 32 | number)
        self._places.extend(
            (self._file.seek(0, 2), len(data), len(rows), number if whole else self._places[-1])
        )
        self._file.write(data)
        self.changed.clear()

    def at(self, number: int) -> "Rows":
        """The caller's own copy, whose rows load as they are asked for."""
        size, whole = self._places[4 * number + 2 : 4 * number + 4]
        loaded: dict[int, dict[Any, Any]] = {}

        def part(keyframe: int) -> dict[Any, Any]:
            if keyframe not in loaded:
                offset, length = self._places[4 * keyframe : 4 * keyframe + 2]
                with self._lock:
                    self._file.seek(offset)
                    loaded[keyframe] = self._decode(self._file.read(length)) if length else {}
            return loaded[keyframe]

        def find(key: Any) -> Any:
            code = hash(key)
            low = (code & _MARK) << 32
            first, last = low + whole, low + number
            for entry in reversed(
                [one for one in self._index.get(code % _BUCKETS, ()) if first < one <= last]
            ):
                if key in (rows := part(entry - low)):
                    return rows[key]
            return part(whole).get(key)

        def everything() -> dict[Any, Any]:
            rows: dict[Any, Any] = {}
            for keyframe in range(whole, number + 1):
                rows |= part(keyframe)
                del loaded[keyframe]
            return rows

        return Rows(size, find, everything)


class Rows(MutableMapping[Any, Any]):
    def __init__(
        self, size: int, find: Callable[[Any], Any], everything: Callable[[], dict[Any, Any]]
    ) -> None:
        self._size, self._find = size, find
        self._everything: Callable[[], dict[Any, Any]] | None = everything
        self._rows: dict[Any, Any] = {}  # None hides a stored row that has been deleted since

    @classmethod
    def over(cls, rows: Mapping[Any, Any], kind: Any) -> "Rows":
        """A copy that is made a row at a time. `rows` must not change from now on."""
        decode = msgspec.msgpack.Decoder(kind | None).decode

        def find(key: Any) -> Any:
            return decode(_encode(rows.get(key)))

        return cls(len(rows), find, lambda: {key: find(key) for key in list(rows)})

    def get(self, key: Any, default: Any = None) -> Any:
        row = self._rows.get(key)
        if (
            row is None
            and self._everything
            and key not in self._rows
            and (row := self._find(key)) is not None
        ):
            self._rows[key] = row
        return default if row is None else row

    def __getitem__(self, key: Any) -> Any:
        if (row := self.get(key)) is None:
            raise KeyError(key)
        return row

    def __setitem__(self, key: Any, row: Any) -> None:
        self._size += self.get(key) is None
        self._rows[key] = row

    def __delitem__(self, key: Any) -> None:
        self[key]
        self._size -= 1
        if self._everything and self._find(key) is not None:
            self._rows[key] = None
        else:
            del self._rows[key]

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        if self._everything:
            rows = self._everything() | self._rows
            self._rows, self._everything = {key: row for key, row in rows.items() if row is not None}, None
        return iter(self._rows)
