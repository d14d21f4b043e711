"""`kvscope lab --check`. Each probe gets a process, since a broken torch can crash or hang its importer."""

import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PATIENCE = 120
REMEDIES = {
    "versions": "Install kvscope again, with its dependencies, in a new virtual environment.",
    "engine": "Install torch again, in the CPU build for this machine and this Python.",
    "case": "If the engine passed, install kvscope again.",
    "pipeline": "Let Python use 127.0.0.1 in the firewall. Only lesson 10 needs this.",
    "jupyterlab": "Install jupyterlab, ipywidgets, anywidget and plotly again, and disable none.",
    "kernel": f"Run `{sys.executable} -m ipykernel install --sys-prefix`, "
    "and let Python use 127.0.0.1 in the firewall.",
    "folder": "Name a folder of your own at the end of the command.",
}


class Result(NamedTuple):
    probe: str
    passed: bool
    seen: str

    def __str__(self) -> str:
        line = f"{'ok' if self.passed else 'FAIL':6}{self.probe:12}{self.seen}"
        return line if self.passed else f"{line.rstrip('.')}. {REMEDIES[self.probe]}"


def check(folder: Path, environment: Mapping[str, str]) -> Iterator[Result]:
    def attempt(probe: str) -> Result:
        arguments = [str(folder)] if probe == "folder" else []
        command = [sys.executable, "-P", "-m", "kvscope.workshop.probes", probe, *arguments]
        try:
            done = subprocess.run(
                command,
                env={**environment, "PYTHONIOENCODING": "utf-8"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=PATIENCE,
            )
        except subprocess.TimeoutExpired:
            return Result(probe, False, f"no answer in {PATIENCE} s")
        last = (done.stdout.strip() or done.stderr.strip()).rpartition("\n")[2]
        return Result(probe, done.returncode == 0, last or f"Python crashed with status {done.returncode}")

    with ThreadPoolExecutor(3) as pool:
        yield from pool.map(attempt, REMEDIES)
