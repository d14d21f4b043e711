"""`kvscope lab`."""

import argparse
from pathlib import Path

from kvscope.cli.terminal import Commands, port


def register(commands: Commands) -> None:
    parser = commands.add_parser("lab", help="open the tour in JupyterLab")
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("kvscope-notebooks"),
        metavar="FOLDER",
        help="where to copy the notebooks; files that are there stay as they are (default: %(default)s)",
    )
    parser.add_argument("--no-browser", action="store_true", help="print the address, and open no browser")
    parser.add_argument("--port", type=port, metavar="N", help="the port on 127.0.0.1")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from kvscope.lab import serve

    return serve(args.folder, browser=not args.no_browser, port=args.port)
