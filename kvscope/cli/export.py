"""`kvscope export`."""

import argparse
import re
import sys
from typing import Any

import kvscope
from kvscope.cli.terminal import CLEAN, Commands, add_force, positive, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "export",
        help="make a page, a report or a Perfetto trace to share, with no prompts in it",
        epilog="A page opens at the first finding, unless told otherwise.",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="one file, or one for each rank")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="ending in .html, .md, .pftrace, .kvtrace or .jsonl",
    )
    parser.add_argument(
        "--format", choices=("html", "markdown", "perfetto", "trace"), help="if the name does not give it"
    )
    parser.add_argument(
        "--steps", type=_steps, metavar="A:B", help="keep steps A to B; either may be left out"
    )
    parser.add_argument("--prompts", action="store_true", help="keep everything, prompts too")
    parser.add_argument("--names", action="store_true", help="keep requests' and other names")
    parser.add_argument("--key", metavar="FILE", help="label tokens with this key; made if missing")
    add_force(parser)
    page = parser.add_argument_group("where a page opens")
    page.add_argument("--finding", type=positive, metavar="N", help="at the N-th finding")
    page.add_argument("--cursor", type=int, metavar="N", help="at event N of FILE")
    page.add_argument("--request", metavar="NAME", help="with this request selected")
    page.add_argument("--pool", metavar="NAME", help="the pool of --block (default: the first)")
    page.add_argument("--block", type=int, metavar="N", help="with this block selected")
    parser.set_defaults(run=_run)


def _steps(text: str) -> tuple[int | None, ...]:
    if not (match := re.fullmatch(r"(\d*)[:-](\d*)", text) or re.fullmatch(r"((\d+))", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of steps, such as 10:20, 10: or :20")
    return tuple(int(side) if side else None for side in match.groups())


def _run(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in ("request", "pool", "block")}
    selection: Any = {name: value for name, value in given.items() if value is not None} or None
    if args.finding and selection:
        raise ValueError("--finding selects its own request and block, so give it without those")
    kvscope.export(
        args.files if len(args.files) > 1 else args.files[0],
        args.output,
        format=args.format,
        steps=args.steps,
        cursor=args.cursor,
        selection={"finding": args.finding - 1} if args.finding else selection,
        prompts=args.prompts,
        names=args.names,
        key=args.key,
        force=args.force,
    )
    holds = "It holds the prompts that the trace does." if args.prompts else "It holds no prompts."
    say(f"Wrote {args.output}. {holds}", sys.stderr)
    return CLEAN
