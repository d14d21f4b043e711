"""`kvscope check`."""

import argparse
import json

import kvscope
from kvscope.cli.terminal import CLEAN, FINDINGS, Commands, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "check",
        help="find cache bugs in a trace, an event log or a capture of KV events",
        epilog="Exits 0 if nothing is found, 1 on findings and 2 on bad input.",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="one file, or one for each rank of a run")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE",
        help="count these findings without failing: KIND, KIND@FILE or KIND@FILE:LINE; may be repeated",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    trace = kvscope.load(args.files[0]) if len(args.files) == 1 else kvscope.merge(args.files)
    try:
        report = trace.check(ignore=args.ignore)
    except kvscope.TraceError as error:
        raise kvscope.TraceError(
            f"{args.files[0] if len(args.files) == 1 else 'the merged logs'}: {error}"
        ) from None
    say(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return FINDINGS if report.findings else CLEAN
