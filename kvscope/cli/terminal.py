"""What every subcommand shares: exit codes, safe printing and argument types."""

import argparse
import os
import re
import sys
from typing import TYPE_CHECKING, TextIO, TypeAlias

CLEAN, FINDINGS, BAD_INPUT, INCOMPLETE, INTERRUPTED = 0, 1, 2, 3, 130

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction

# Control characters, and those that reorder text: a name in a stranger's log must not drive the terminal.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def say(text: object, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    safe = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
    encoding = file.encoding or "utf-8"
    try:
        print(safe.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. The exit status still gives the verdict.
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an existing recording")


def port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
