"""Writing files so that an interrupt or a full disk spoils nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its folder does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it is not a regular file")
    draft = target.with_name(f".{target.name[:48]}.{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)  # a file that was kept private stays so
        draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, os.fspath(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # users never saw the draft
    finally:
        draft.unlink(missing_ok=True)


def write_at(file: IO[bytes], offset: int, data: bytes) -> None:
    """The file has no buffer, so a write that fails leaves nothing behind to fail again."""
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
