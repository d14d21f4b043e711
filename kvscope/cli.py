"""The `kvscope` command. Each subcommand imports what it needs, so `check` never loads torch."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

from kvscope.trace import load

CLEAN, FINDINGS, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130

# Control characters, and those that reorder text: a name in a stranger's log must not drive the terminal.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _say(text: object, file: TextIO) -> None:
    safe = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
    encoding = file.encoding or "utf-8"
    try:
        print(safe.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. The exit status still gives the verdict.
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def _check(args: argparse.Namespace) -> int:
    report = load(args.file).check(ignore=args.ignore)
    _say(json.dumps(report.to_dict(), indent=2) if args.json else report, sys.stdout)
    return FINDINGS if report.findings else CLEAN


def _lab(args: argparse.Namespace) -> int:
    from kvscope.lab import serve

    return serve(args.folder, browser=not args.no_browser, port=args.port)


def _case(args: argparse.Namespace) -> int:
    trace = import_module("kvscope.cases").run(args.name, variant=args.variant, seed=args.seed)
    _say(trace.check(), sys.stdout)
    if args.output is not None:
        trace.save(args.output)
        _say(f"Saved the trace as {args.output}", sys.stdout)
    return CLEAN


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 65535")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvscope", description="A time-travel debugger and sanitizer for LLM KV caches."
    )
    parser.add_argument("--version", action="version", version=f"kvscope {version('kvscope')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    lab = commands.add_parser("lab", help="open the tour in JupyterLab")
    lab.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("kvscope-notebooks"),
        metavar="FOLDER",
        help="where to copy the notebooks; files that are there stay as they are (default: %(default)s)",
    )
    lab.add_argument("--no-browser", action="store_true", help="print the address, and open no browser")
    lab.add_argument("--port", type=_port, metavar="N", help="the port on 127.0.0.1")
    lab.set_defaults(run=_lab)

    check = commands.add_parser(
        "check",
        help="find cache bugs in a trace or an event log",
        epilog="Exits 0 if nothing is found, 1 on findings and 2 on bad input.",
    )
    check.add_argument("file", metavar="FILE", help="a trace file, or a JSON Lines event log")
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE",
        help="count these findings without failing: KIND or KIND@FILE:LINE; may be repeated",
    )
    check.set_defaults(run=_check)

    case = commands.add_parser("case", help="run a known bug on the built-in engine, and report on it")
    case.add_argument("name", metavar="NAME", help="such as onboard-race")
    case.add_argument(
        "--variant", default="broken", metavar="V", help="broken (default), fixed or a half-fix"
    )
    case.add_argument("--seed", type=int, default=0, metavar="N", help="of the stream order (default: 0)")
    case.add_argument("-o", "--output", metavar="FILE", help="save the trace; as text if it ends in .jsonl")
    case.set_defaults(run=_case)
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
    _say(f"kvscope: {message}".replace("\n", "\\n"), sys.stderr)
    return BAD_INPUT
