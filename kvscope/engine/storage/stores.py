"""Where entries live. A store's calls block, and raise OSError when it cannot be reached."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Protocol


class Store(Protocol):
    def put(self, key: str, data: bytes) -> None:
        """A reader sees all of `data`, or none of it."""

    def get(self, key: str, limit: int) -> bytes | None:
        """At most `limit` bytes of an entry, or None if there is none."""

    def remove(self, key: str) -> None: ...

    def close(self) -> None:
        """May be called while another thread is in a call, which it then ends if it can."""


class Folder:
    """A file an entry, readable by its owner alone."""

    def __init__(self, path: str) -> None:
        try:
            self.path = Path(path).expanduser().absolute()
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError, ValueError) as error:  # also an unknown ~user, or a null byte
            reason = getattr(error, "strerror", error)
            raise ValueError(f"storage={path!r} cannot be used as a folder: {reason}") from None

    def put(self, key: str, data: bytes) -> None:
        # No fsync: what a power cut leaves of an entry fails its checksum.
        descriptor, draft = tempfile.mkstemp(".draft", dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(draft, self._file(key))
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def get(self, key: str, limit: int) -> bytes | None:
        try:
            # Opening a pipe would block.
            if not stat.S_ISREG(self._file(key).stat().st_mode):
                return b""
            with self._file(key).open("rb") as file:
                return file.read(limit)
        except FileNotFoundError:
            self.path.stat()  # without its folder, an entry is unreachable rather than missing
            return None

    def remove(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)

    def close(self) -> None:
        pass

    def _file(self, key: str) -> Path:
        return self.path / f"{key}.kv"


def open_store(location: str) -> Store:
    # A mistyped URL, or one that went through `Path`, must not become a folder of that name.
    if not location.startswith("mooncake:"):
        if "://" not in location:
            return Folder(location)
        raise ValueError(f"storage={location!r} is neither a folder nor mooncake://127.0.0.1:PORT")
    from kvscope.engine.storage.mooncake import Mooncake

    return Mooncake(location)
