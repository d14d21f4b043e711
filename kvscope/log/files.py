"""Writing files so that no recording is replaced, and an interrupt or a full disk spoils nothing."""

import os
import re
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

StrPath = str | os.PathLike[str]

REPORT_FORMATS = {
    **dict.fromkeys((".html", ".htm"), "html"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".pftrace", ".perfetto", ".perfetto-trace"), "perfetto"),
}

_RECORDING = re.compile(
    rb'\A.?[\x80-\xff]|\A(?!<!doctype|## kvscope).*"(op|payload|event_id)"\s*:', re.DOTALL
)
"""Whatever its name: a trace or a compressed file by its first bytes, or a log or a capture by a field."""


def _refusal(path: StrPath) -> FileExistsError:
    return FileExistsError(
        f"{os.fspath(path)} exists, and may be a recording. "
        "Choose another name, or replace it with --force (force=True in Python)"
    )


def check_target(path: StrPath, force: bool = False) -> None:
    """Raise unless `path` may be written. Only an empty file, a page or a report is replaced unforced."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its folder does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it is not a regular file")
    if target.exists() and not force:
        with target.open("rb") as file:
            head = file.read(1 << 16)
        if head and (target.suffix.lower() not in REPORT_FORMATS or _RECORDING.search(head)):
            raise _refusal(path)


def create(path: StrPath, force: bool = False) -> IO[bytes]:
    """A new file to record to. Of two programs that ask for one name, the second is refused."""
    check_target(path, force)
    if force:
        with replacing(path, force):  # and not emptied: another program may still write to the old one
            pass
    try:
        file = open(path, "r+b" if force else "x+b", buffering=0)  # noqa: SIM115
    except FileExistsError:
        raise _refusal(path) from None
    file.write(b"\n")  # an empty file could be replaced; the first event goes over this
    return file


@contextmanager
def replacing(path: StrPath, force: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    check_target(path, force)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:48]}.{os.urandom(4).hex()}")
    try:
        with _removed_afterwards(draft):
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_target(path, force)  # a recording may have begun there meanwhile
            if target.exists():
                shutil.copymode(target, draft)  # a file that was kept private stays so
            draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, os.fspath(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # users never saw the draft


@contextmanager
def _removed_afterwards(draft: Path) -> Iterator[None]:
    """Also if SIGTERM or SIGHUP ends the process, which runs no `finally`."""

    def remove_and_die(number: int, _frame: object) -> None:
        draft.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    fatal = []
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        numbers = (number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP"))
        fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, remove_and_die)
        yield
    finally:
        draft.unlink(missing_ok=True)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def write_at(file: IO[bytes], offset: int, data: bytes) -> None:
    """The file has no buffer, so a write that fails leaves nothing behind to fail again."""
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
