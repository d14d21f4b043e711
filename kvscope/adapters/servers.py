"""`kvscope record`: run a server whose processes each write a file, and join those when it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, flock
from glob import escape
from pathlib import Path
from secrets import token_hex
from time import monotonic, sleep
from typing import Self

import msgspec

from kvscope.adapters.plugins import VARIABLE
from kvscope.adapters.recording import Recording
from kvscope.trace.merge import merge

LINGER_SECONDS = 10
"""How long a server's children may take to end after it has."""


class Order(msgspec.Struct):
    """What each process is told, in an environment variable."""

    path: str
    prompts: bool
    last_steps: int | None
    key: bytes
    lock: str  # a file that each recording process holds a shared lock on
    run: str = msgspec.field(default_factory=lambda: token_hex(3))

    @classmethod
    def parse(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)

    def start(self) -> Recording:
        """The first process writes the file itself, so that it is there even if everything is killed."""
        flock(os.open(self.lock, os.O_RDONLY), LOCK_SH)  # until this process ends
        try:
            return self._record(Path(self.path))
        except FileExistsError:
            return self._record(self._part(f"{os.getpid()}-{token_hex(2)}"))

    def files(self) -> list[Path]:
        path = Path(self.path)
        pattern = escape(self._part("\0").name).replace("\0", "*")
        return [path] * path.exists() + sorted(path.parent.glob(pattern))

    def await_writers(self) -> bool:
        """Whether every process that records has ended."""
        deadline = monotonic() + LINGER_SECONDS
        with open(self.lock, "r+b") as lock:
            while monotonic() < deadline:
                with suppress(BlockingIOError):
                    flock(lock, LOCK_EX | LOCK_NB)
                    return True
                sleep(0.05)
        return False

    def _record(self, path: Path) -> Recording:
        return Recording(path, prompts=self.prompts, last_steps=self.last_steps, key=self.key)

    def _part(self, name: str) -> Path:
        return Path(self.path).with_stem(f"{Path(self.path).stem}.{self.run}-{name}")


def run(command: Sequence[str], order: Order) -> int:
    """Returns the command's status, as a shell would give it."""
    environment = {**os.environ, VARIABLE: msgspec.json.encode(order).decode()}
    for allowed in ("VLLM_PLUGINS", "SGLANG_PLUGINS"):  # when set, these name the only plugins to load
        if environment.get(allowed) or (allowed in environment and allowed.startswith("VLLM")):
            environment[allowed] = f"{environment[allowed]},kvscope".lstrip(",")
    process = subprocess.Popen(command, env=environment)

    def forward(number: int, _frame: object) -> None:
        # A terminal gives Ctrl-C to the server too, and a second one would cut its shutdown short.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    former = {
        number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        status = process.wait()
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    return False


def join(files: Sequence[Path], path: Path) -> None:
    """The files stay until `path` holds them all."""
    merge(files).save(path, force=True)
    for file in files:
        if file != path:
            file.unlink()
