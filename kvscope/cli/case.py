"""`kvscope case`."""

import argparse

import kvscope
from kvscope.cli.terminal import CLEAN, Commands, say


def register(commands: Commands) -> None:
    parser = commands.add_parser("case", help="run a known bug on the built-in engine, and report on it")
    parser.add_argument("name", metavar="NAME", help="such as onboard-race")
    parser.add_argument(
        "--variant", default="broken", metavar="V", help="broken (default), fixed or a half-fix"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the stream order (default: 0)")
    parser.add_argument("-o", "--output", metavar="FILE", help="save the trace; as text if it ends in .jsonl")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    trace = kvscope.cases.run(args.name, variant=args.variant, seed=args.seed)
    say(trace.check())
    if args.output is not None:
        trace.save(args.output)
        say(f"Saved the trace as {args.output}")
    return CLEAN
