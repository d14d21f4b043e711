"""`kvscope compare`."""

import argparse
import json

import kvscope
from kvscope.cli.terminal import CLEAN, FINDINGS, Commands, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "compare",
        help="find where two runs first differ, and tell corruption from rounding",
        epilog='Exits 0 for "same" or "rounding", 1 for any other verdict and 2 on bad input.',
    )
    parser.add_argument("a", metavar="A", help="a trace or an event log")
    parser.add_argument("b", metavar="B", help="another, of the same requests")
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    comparison = kvscope.compare(args.a, args.b)
    say(json.dumps(comparison.to_dict(), indent=2) if args.json else comparison)
    return CLEAN if comparison.ok else FINDINGS
