"""`kvscope lab`."""

import argparse
from pathlib import Path

from kvscope.cli.terminal import CLEAN, FINDINGS, Commands, port, say

FOLDER = Path("kvscope-notebooks")


def register(commands: Commands) -> None:
    parser = commands.add_parser("lab", help="open the tour or the workshop in JupyterLab")
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=FOLDER,
        metavar="FOLDER",
        help="where to copy the notebooks; files that are there stay as they are (default: %(default)s)",
    )
    parser.add_argument("--workshop", action="store_true", help="open the workshop, and not the tour")
    parser.add_argument("--check", action="store_true", help="only check that this machine can run it all")
    parser.add_argument("--no-browser", action="store_true", help="print the address, and open no browser")
    parser.add_argument("--port", type=port, metavar="N", help="the port on 127.0.0.1")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from kvscope import lab

    if args.check:
        return _check(args.folder, lab.lab_environment())
    first = lab.WORKSHOP if args.workshop else lab.TOUR
    return lab.serve(args.folder, browser=not args.no_browser, port=args.port, first=first)


def _check(folder: Path, environment: dict[str, str]) -> int:
    from kvscope.lab import invocation
    from kvscope.workshop.readiness import check

    ready = True
    for result in check(folder, environment):
        say(result)
        ready &= result.passed
    start = invocation("lab", "--workshop", *([] if folder == FOLDER else [str(folder)]))
    say(f"Ready. Start with: {start}" if ready else "Not ready. Mend the first failure, and check again.")
    return CLEAN if ready else FINDINGS
