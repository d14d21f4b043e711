"""`kvscope record`."""

import argparse
import shlex
import sys
from pathlib import Path

from kvscope.cli.terminal import BAD_INPUT, Commands, add_force, positive, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "record",
        help="run a vLLM or SGLang server, and record its cache",
        usage="%(prog)s -o FILE [--prompts] [--key FILE] [--last-steps N] [--force] -- COMMAND ...",
        epilog="Exits with the command's status, or 2 if it succeeded and nothing was recorded.",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a new trace file")
    parser.add_argument("--prompts", action="store_true", help="keep token ids, which spell out the prompts")
    parser.add_argument(
        "--key", metavar="FILE", help="label tokens with this key, so that runs compare; made if missing"
    )
    parser.add_argument("--last-steps", type=positive, metavar="N", help="drop older steps")
    add_force(parser)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="such as: vllm serve MODEL")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from tempfile import TemporaryDirectory

    from kvscope.adapters import servers
    from kvscope.adapters.recording import check_options
    from kvscope.log.files import create
    from kvscope.trace.private import secret

    check_options(args.output, args.last_steps, args.force)
    path, key = Path(args.output).absolute(), secret(args.key)
    with TemporaryDirectory(prefix="kvscope-") as folder:
        lock = Path(folder, "lock")
        lock.touch()
        order = servers.Order(str(path), args.prompts, args.last_steps, key, str(lock))
        # Take the name now, since a server may need minutes to start. An old file stays until then.
        if new := not (args.force and path.exists()):
            create(args.output).close()
        try:
            ending = servers.run(args.command, order)
            ended, status = order.await_writers(), ending.status
        finally:
            if not (files := order.files()) and new:
                path.unlink(missing_ok=True)
    if not files:
        say(
            "kvscope: nothing was recorded. Either the command made no vLLM scheduler or SGLang cache on "
            "this machine, or kvscope is not installed in its environment, or it never loaded the engine's "
            "plugins. A script that builds one by hand must call kvscope.attach on it, or first call "
            "vllm.plugins.load_general_plugins() or sglang.srt.plugins.load_plugins().",
            sys.stderr,
        )
        return status or BAD_INPUT
    if not ended:
        say(
            f"kvscope: a process is still recording. Later: kvscope check {shlex.join(map(str, files))}",
            sys.stderr,
        )
        return status
    try:
        servers.join(files, path, ending)
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot join {shlex.join(map(str, files))}, which are kept: {error}") from None
    say(f"kvscope: recorded. To check it: kvscope check {shlex.quote(args.output)}", sys.stderr)
    return status
