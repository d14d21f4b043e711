"""Time every goal and feature beside its peer, and print tables in Markdown."""

import argparse
import json
import os
import signal
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks import report
from benchmarks.harness import ROOT, Row, Run

SECTIONS = (
    *("views", "saving", "logs", "scaling", "engine", "attached"),
    *("features", "listen", "hunt", "watch", "tools", "record"),
    *("gpu_engine", "kernels", "transfers"),
)
IN_VLLM = ("attached", "record")
RELEASE = "vllm-0.36.0"
PATIENCE = 900  # seconds for one section

sys.path += [str(ROOT / "tests"), str(ROOT / "tests/engines")]
environments = import_module("environments")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS, metavar="SECTION", help=", ".join(SECTIONS))
    add("--quick", action="store_true", help="toy sizes, to see that it all runs")
    add("--json", type=Path, metavar="FILE", help="also save every figure")
    add("--mooncake", type=Path, metavar="FILE", help="a request trace to replay, in place of a made-up one")
    add(
        "--vllm",
        type=Path,
        default=next((environments.HOME / RELEASE).glob("lib/*/site-packages"), None),
        metavar="PATH",
        help=f"an unzipped wheel of {RELEASE}, for its GPU kernels (default: the one in .engines/)",
    )
    add("--inside", type=Path, help=argparse.SUPPRESS)  # the folder of the one section that this process is
    args = parser.parse_args()
    if args.vllm and not (args.vllm / "vllm").is_dir():
        parser.error(f"{args.vllm} holds no vllm folder")
    if args.mooncake and not args.mooncake.is_file():
        parser.error(f"{args.mooncake} is not a file")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"cannot write {args.json}: name a file in a folder that exists")
    return args


def environment(name: str) -> dict[str, str]:
    variables = environments.environ(RELEASE) if name in IN_VLLM else {**os.environ, **environments.QUIET}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # users' starts are not spent compiling
    path = [str(ROOT), str(ROOT / "tests/engines"), variables.get("PYTHONPATH")]
    return variables | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "BENCHMARKS_PACKAGES": sysconfig.get_path("purelib"),
        "VLLM_LOGGING_LEVEL": "ERROR",
    }


def launch(name: str, args: argparse.Namespace) -> report.Section:
    if name in IN_VLLM and not environments.installed(RELEASE):
        return report.Section([], [f"needs `python tests/engines/environments.py {RELEASE}`"], [], 0)
    print(f"Running {name}", file=sys.stderr, flush=True)
    began = perf_counter()
    with TemporaryDirectory(prefix="kvscope-") as folder:
        python = environments.python(RELEASE) if name in IN_VLLM else sys.executable
        command = [python, "-m", "benchmarks", "--only", name, "--inside", folder, *["--quick"] * args.quick]
        for flag, path in ("--mooncake", args.mooncake), ("--vllm", args.vllm):
            command += [flag, path.resolve()] if path else []
        with subprocess.Popen(command, cwd=ROOT, env=environment(name), stdout=sys.stderr) as child:
            try:
                child.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                child.terminate()
        rows, skips, failures = map(Run(Path(folder)).results, ("rows", "skips", "failures"))
    if child.returncode:
        failures.append(f"its process ended with status {child.returncode}")
    return report.Section([Row(**row) for row in rows], skips, failures, perf_counter() - began)


def main() -> int:
    args = parse()
    if args.inside:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops its servers
        run = Run(args.inside, args.quick, args.mooncake, args.vllm)
        with run.part(args.only[0]):
            import_module(f"benchmarks.sections.{args.only[0]}").measure(run)
        return 0
    machine = report.machine(args.vllm)
    print("\n".join(f"- {name}: {value}" for name, value in machine.items()), end="\n\n", flush=True)
    sources = ("kvscope", "kvscope/kernels", "kvscope/widgets", "benchmarks")
    subprocess.run([sys.executable, "-m", "compileall", "-q", *sources], cwd=ROOT, stdout=sys.stderr)
    names = [name for name in SECTIONS if name in args.only]
    # Toy timings mean nothing, so those sections may share the machine.
    with ThreadPoolExecutor(2 if args.quick else 1) as pool:
        sections = dict(zip(names, pool.map(lambda name: launch(name, args), names), strict=True))
    print(report.tables(sections, args.quick))
    if args.json:
        saved = {
            name: section._asdict() | {"rows": [row._asdict() for row in section.rows]}
            for name, section in sections.items()
        }
        args.json.write_text(
            json.dumps({"machine": machine, "quick": args.quick, "sections": saved}, indent=1)
        )
    return int(any(section.failures for section in sections.values()))


if __name__ == "__main__":
    sys.exit(main())
