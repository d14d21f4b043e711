"""`kvscope check`."""

import argparse
import json

import kvscope
from kvscope.cli.terminal import CLEAN, FINDINGS, INCOMPLETE, Commands, say

STATUS = {"clean": CLEAN, "findings": FINDINGS, "incomplete": INCOMPLETE}


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "check",
        help="find cache bugs in a trace, an event log or a capture of KV events",
        epilog="Exits 0 if clean, 1 on findings, 2 on bad input, and 3 if the run was not seen whole.",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="one file, or one for each rank; - is stdin")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE",
        help="count these findings without failing: KIND, KIND@FILE or KIND@FILE:LINE; may be repeated",
    )
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="A,B",
        help="exit 3 unless these were covered: contents, order, bytes, layouts, leaks, ranks, workers",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from kvscope.analysis.checks.report import parse_aspects

    required = parse_aspects(args.require)  # before the wait for a long file
    trace = kvscope.load(args.files[0]) if len(args.files) == 1 else kvscope.merge(args.files)
    try:
        report = trace.check(ignore=args.ignore, require=required)
    except kvscope.TraceError as error:
        raise kvscope.TraceError(
            f"{args.files[0] if len(args.files) == 1 else 'the merged logs'}: {error}"
        ) from None
    say(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return STATUS[report.verdict]
