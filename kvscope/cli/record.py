"""`kvscope record`."""

import argparse
import shlex
import sys
from pathlib import Path

from kvscope.cli.terminal import BAD_INPUT, Commands, positive, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "record",
        help="run a vLLM or SGLang server, and record its cache",
        usage="%(prog)s -o FILE [--prompts] [--key FILE] [--last-steps N] -- COMMAND ...",
        epilog="Exits with the command's status, or 2 if it succeeded and nothing was recorded.",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a new trace file")
    parser.add_argument("--prompts", action="store_true", help="keep token ids, which spell out the prompts")
    parser.add_argument(
        "--key", metavar="FILE", help="label tokens with this key, so that runs compare; made if missing"
    )
    parser.add_argument("--last-steps", type=positive, metavar="N", help="drop older steps")
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="such as: vllm serve MODEL")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from tempfile import NamedTemporaryFile

    from kvscope.adapters import servers
    from kvscope.adapters.recording import check_options
    from kvscope.adapters.trimming import discard_drafts
    from kvscope.trace.private import secret

    check_options(args.output, args.last_steps)
    path = Path(args.output).absolute()
    with NamedTemporaryFile(prefix="kvscope-") as lock:
        order = servers.Order(str(path), args.prompts, args.last_steps, secret(args.key), lock.name)
        status = servers.run(args.command, order)
        ended, files = order.await_writers(), order.files()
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
    for file in files:
        discard_drafts(file)
    if len(files) > 1:
        try:
            servers.join(files, path)
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot join {shlex.join(map(str, files))}, which are kept: {error}") from None
    say(f"kvscope: recorded. To check it: kvscope check {shlex.quote(args.output)}", sys.stderr)
    return status
