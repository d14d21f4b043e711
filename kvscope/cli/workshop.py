"""`kvscope workshop`."""

import argparse
from pathlib import Path

from kvscope.cli.terminal import CLEAN, Commands, say


def register(commands: Commands) -> None:
    parser = commands.add_parser("workshop", help="build the lessons as HTML that steps with no network")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FOLDER", help="where to write the pages"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from kvscope.workshop.pages import INDEX, build

    for page in build(args.output):
        say(f"Wrote {page}")
    say(f"Open {args.output / INDEX} in a browser.")
    return CLEAN
