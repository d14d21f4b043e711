"""`kvscope replay`."""

import argparse
import json
from pathlib import Path

import kvscope
from kvscope.cli.terminal import CLEAN, Commands, add_force, positive, say


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "replay",
        help="run a request trace in Mooncake's format through the cache, and give its hit rate",
        epilog="Hit rate is the prompt tokens found in the cache, over all prompt tokens.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="JSON Lines of input_length and hash_ids, or agent sessions; - is stdin")
    add("--device-blocks", type=_capacity, metavar="N", help="the size of the device pool (unbounded)")
    add("--host-blocks", type=int, default=0, metavar="N", help="the size of the host pool (0: none)")
    add("--block-size", type=positive, metavar="TOKENS", help="what a hash id stands for (the file's own)")
    add(
        "--write-policy",
        choices=("write-back", "write-through"),
        default="write-back",
        help="copy a block to the host when it is evicted (the default), or when it is stored",
    )
    add("--limit", type=positive, metavar="N", help="replay only the first N requests")
    add("--sweep", type=_capacities, metavar="N,N,...", help="also replay at these numbers of device blocks")
    add("--plot", metavar="FILE.html", help="chart hit rate against capacity; --sweep sets the points")
    add("-o", "--output", metavar="FILE", help="save a trace to step through")
    add("--json", action="store_true", help="print the result as JSON")
    add_force(parser)
    parser.set_defaults(run=_run)


def _capacity(text: str) -> int | None:
    return None if text == "unbounded" else positive(text)


def _capacities(text: str) -> list[int | None]:
    return [_capacity(part.strip()) for part in text.split(",")]


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the wait, not after it."""
    from kvscope.log.files import check_target

    taken = {Path(args.file).resolve(): "the request trace"}
    for flag, name in ("-o", args.output), ("--plot", args.plot):
        if name is not None:
            path = Path(name).resolve()
            if path in taken:
                raise ValueError(f"{flag} {name} would overwrite {taken[path]}")
            check_target(name, args.force)
            taken[path] = f"the file of {flag}"
    if args.plot is not None and Path(args.plot).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--plot writes a web page, so {args.plot} should end in .html")


def _run(args: argparse.Namespace) -> int:
    from kvscope.log.files import replacing
    from kvscope.replay.runs import spread

    _check_outputs(args)
    replay = kvscope.replay
    workload = replay.read(args.file, block_size=args.block_size, limit=args.limit)
    options = {"host_blocks": args.host_blocks, "write_policy": args.write_policy}
    sweep = None
    if args.sweep or args.plot:
        sweep = replay.sweep(workload, [*(args.sweep or spread(workload)), args.device_blocks], **options)
    if sweep and not args.output:
        result = next(result for result in sweep if result.device_blocks == args.device_blocks)
    else:
        result = replay.run(workload, device_blocks=args.device_blocks, record=bool(args.output), **options)
    if result.trace:
        result.trace.save(args.output, force=args.force)
    if sweep and args.plot:
        with replacing(args.plot, args.force) as file:
            file.write(sweep.plot().to_html(config={"displaylogo": False}).encode())
    if args.json:
        points = {"sweep": [point.to_dict() for point in sweep]} if sweep else {}
        say(json.dumps(result.to_dict() | points, indent=2))
    else:
        say(sweep or result)
        if args.output:
            say(
                f"\nSaved {args.output}. In it, one token stands for a block of {workload.block_size} "
                f'tokens, and requests have names such as "{workload.prompts[0].name}".'
            )
    return CLEAN
