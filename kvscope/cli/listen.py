"""`kvscope listen`."""

import argparse
import shlex
import signal
import sys
import time
from contextlib import ExitStack

import kvscope
from kvscope.cli.terminal import BAD_INPUT, CLEAN, Commands, add_force, positive, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "listen",
        help="record the KV events that vLLM, SGLang or TensorRT-LLM publishes",
        epilog="Runs until Ctrl-C or SIGTERM. Polling TensorRT-LLM drains its events, so others miss them.",
    )
    add = parser.add_argument
    add("endpoints", nargs="+", metavar="ENDPOINT", help="tcp://HOST:PORT of each rank, or http://HOST:PORT")
    add("-o", "--output", required=True, metavar="FILE", help="a new trace file")
    add("--bind", action="store_true", help="wait for the engine to connect, as it does to a concrete host")
    add(
        "--replay",
        action="append",
        default=[],
        metavar="ENDPOINT",
        help="fetch the history, and fill gaps, from here; once for each endpoint",
    )
    add("--topic", default="", help="take only topics that start with this")
    add("--seconds", type=seconds, help="stop after this long")
    add("--prompts", action="store_true", help="keep token ids, which spell out the prompts")
    add("--key", metavar="FILE", help="label tokens with this key, so that runs compare; made if missing")
    add("--last-steps", type=positive, metavar="N", help="drop all but the last N batches")
    add_force(parser)
    parser.set_defaults(run=_run)


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _run(args: argparse.Namespace) -> int:
    # A signal only asks: raised in the middle of closing, it would lose the last events.
    signals: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda n, _: signals.append(n)))
        return _listen(args, signals)


def _listen(args: argparse.Namespace, signals: list[int]) -> int:
    from kvscope.analysis.words import count

    names = "bind", "replay", "topic", "prompts", "key", "last_steps", "force"
    options = {name: getattr(args, name) for name in names}
    with kvscope.listen(args.endpoints, args.output, **options) as listener:
        polls = any(endpoint.startswith("http") for endpoint in args.endpoints)
        warning = " Polling drains the server's events, so other readers miss them." * polls
        say(f"kvscope: listening on {', '.join(listener.endpoints)}. Ctrl-C ends it.{warning}", sys.stderr)
        deadline, told = time.monotonic() + (args.seconds or float("inf")), 0
        while not signals and not listener.stopped and time.monotonic() < deadline:
            time.sleep(0.05)
            told += _tell(listener.flaws[told:])
    _tell(listener.flaws[told:])
    heard = listener.summary()
    say(
        f"Heard {count(heard['batches'], 'batch', 'batches')} and missed {heard['batches_missed']:,}: "
        f"{count(heard['blocks_stored'], 'block')} stored, {heard['blocks_removed']:,} removed."
    )
    for pool, blocks in listener.resident().items():
        say(f"  {pool} holds {count(blocks, 'block')}.")
    if not heard["batches"] and not polls:
        say(
            "kvscope: an engine publishes only with --kv-events-config, and only when its cache changes. "
            "If its endpoint there names a host and not *, it connects: listen with --bind.",
            sys.stderr,
        )
    say(f"To check it: kvscope check {shlex.quote(args.output)}")
    return CLEAN if listener.stopped == "closed" else BAD_INPUT


def _tell(sentences: list[str]) -> int:
    for sentence in sentences:
        say(f"kvscope: {sentence}", sys.stderr)
    return len(sentences)
