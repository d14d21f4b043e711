"""`kvscope case`."""

import argparse

import kvscope
from kvscope.cli.terminal import CLEAN, Commands, add_force, say
from kvscope.log.files import check_target


def register(commands: Commands) -> None:
    parser = commands.add_parser("case", help="run a known bug on the built-in engine, and report on it")
    parser.add_argument("name", metavar="NAME", help="such as onboard-race")
    parser.add_argument(
        "--variant", default="broken", metavar="V", help="broken (default), fixed or a half-fix"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the stream order (default: 0)")
    parser.add_argument(
        "--device", default="cpu", metavar="D", help="cpu (default), where the seed sets the order, or cuda"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="save the trace; as text if it ends in .jsonl")
    add_force(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    if args.output is not None:
        check_target(args.output, args.force)
    trace = kvscope.cases.run(args.name, variant=args.variant, seed=args.seed, device=args.device)
    say(trace.check())
    if args.output is not None:
        trace.save(args.output, force=args.force)
        say(f"Saved the trace as {args.output}")
    return CLEAN
