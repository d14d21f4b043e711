"""The `kvscope` command. Each module here with a `register` is a subcommand.

A subcommand imports what it needs only when it runs, so `check` never loads torch.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from kvscope.cli.terminal import BAD_INPUT, INTERRUPTED, say


class _Version(argparse.Action):
    """Looking the version up takes longer than checking a small log, so only `--version` does."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        say(f"kvscope {version('kvscope')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvscope", description="A time-travel debugger and sanitizer for LLM KV caches."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in iter_modules(__path__, f"{__name__}."):
        if register := getattr(import_module(module.name), "register", None):
            register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return INTERRUPTED
    except MemoryError:
        message = "out of memory"
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
    except ValueError as error:
        message = str(error)
    say(f"kvscope: {message}".replace("\n", "\\n"), sys.stderr)
    return BAD_INPUT
