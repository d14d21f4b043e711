"""One feature through each interface that it has: this process, a subprocess and a notebook's kernel."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from jupyter_client.manager import KernelManager

from benchmarks.harness import ROOT, Run, Work

Cell = Callable[[str], None]


class Floor(NamedTuple):
    title: str
    code: str  # an expression, which is true if it did all its work
    imports: str = ""


class Feature(NamedTuple):
    """Code is Python text, so that a kernel can run it too. Text in a command is filled in from `names`."""

    title: str
    code: str  # an expression; none if there is only a command
    right: str  # an expression in `result`, or in the file `out`
    floor: Floor
    command: Sequence[str] | Work = ()
    says: str = ""  # what a command prints, if it writes no file to judge


def shell(*arguments: Any) -> str:
    """Run Python as a subprocess, and return what it printed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode not in (0, 3):  # `check` calls a capture of KV events incomplete
        raise RuntimeError(f"status {done.returncode} from {arguments}:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def kernel(run: Run, *launcher: str) -> Iterator[Cell]:
    """Runs cells in a real kernel of this Python, and receives all that they display."""
    manager = KernelManager(transport="ipc", ip=str(run.folder / "kernel"))
    assert manager.kernel_spec
    manager.kernel_spec.argv = [sys.executable, *(launcher or ("-m", "ipykernel_launcher"))]
    manager.kernel_spec.argv += ["-f", "{connection_file}", "--InteractiveShell.cache_size=0"]
    manager.start_kernel(cwd=ROOT, env=os.environ | {"IPYTHONDIR": str(run.folder / "ipython")})
    client = manager.blocking_client()

    def cell(code: str) -> None:
        reply = client.execute_interactive(code, output_hook=lambda _: None, timeout=600)["content"]
        if reply["status"] != "ok":
            raise RuntimeError(f"{reply['ename']} in the kernel: {reply['evalue']}")

    try:
        client.start_channels()
        client.wait_for_ready(300)
        yield cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def time_feature(
    run: Run, cell: Cell, feature: Feature, case: str, setup: str, *, small: bool, **names: Any
) -> None:
    """The floor goes through the same interface. Time the small input first: it also warms up the large."""
    floor, scope = feature.floor, dict[str, Any]()
    given = "\n".join([floor.imports, *(f"{name} = {value!r}" for name, value in names.items())])
    contenders: dict[str, Work] = {}
    if feature.code:
        contenders["API"] = partial(exec, f"result = {feature.code}", scope)
        contenders["API floor"] = partial(exec, f"assert {floor.code}", scope)
        contenders["notebook"] = partial(cell, f"result = {feature.code}\nresult")
        contenders["notebook floor"] = partial(cell, f"assert {floor.code}")
    if callable(feature.command):
        contenders["CLI"] = feature.command
    elif feature.command:
        words = (word.format(**names) for word in feature.command)
        contenders["CLI"] = partial(shell, "-m", "kvscope", *words)
    if feature.command:
        contenders["CLI floor"] = partial(shell, "-c", f"{given}\nassert {floor.code}")

    def right(name: str, printed: str) -> bool:
        if name.endswith("floor"):
            return True  # it has asserted its own result
        says = feature.says.format(**names)
        if name == "CLI" and says:
            assert says in printed, f"the command did not say {says!r}, but:\n{printed}"
        else:
            judge = cell if name == "notebook" else lambda code: exec(code, scope)
            judge(f"assert {feature.right}, {f'{name} gave a wrong result'!r}\nresult = None")
        if os.path.exists(names.get("out", "")):
            os.remove(names["out"])
        return True

    with run.part(f"{feature.title}, {case}"):
        exec(f"{setup}\n{given}", scope)
        cell(f"{setup}\n{given}")
        for interface in (name for name in contenders if not name.endswith("floor")):
            pair = {name: contenders[name] for name in (interface, f"{interface} floor")}
            # The API's round has left the files and the bytecode warm for the command.
            times = run.race(pair, right, seconds=0.8, warm=small and interface != "CLI")
            run.add(times.row(feature.title, case, *pair, interface=interface)._replace(peer=floor.title))
