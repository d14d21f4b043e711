"""`kvscope lab`: editable copies of the notebooks, in a JupyterLab that stays on this machine."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

TOUR, WORKSHOP = "tour.ipynb", "workshop/00-start-here.ipynb"


def _shipped(source: Traversable, place: Path) -> Iterator[tuple[Traversable, Path]]:
    """The notebooks and their data, each with its place below the folder."""
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name):
        if entry.name.startswith((".", "__")):
            continue
        if entry.is_dir():
            yield from _shipped(entry, place / entry.name)
        elif entry.name.endswith(".ipynb") or "data" in place.parts:
            yield entry, place / entry.name


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy those that `folder` lacks, and return them. A file that is there may hold someone's edits."""
    folder.mkdir(parents=True, exist_ok=True)
    copied = []
    for entry, place in _shipped(files("kvscope.notebooks"), Path()):
        target = folder / place
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(entry.read_bytes())
            copied.append(target)
    return copied


def command(folder: Path, *, browser: bool, port: int | None, first: str = TOUR) -> list[str]:
    """Authentication is left alone, so Jupyter makes its usual token."""
    return [
        *(sys.executable, "-m", "jupyterlab"),
        f"--ServerApp.root_dir={folder.resolve()}",
        f"--LabApp.default_url=/lab/tree/{first}",
        "--ServerApp.ip=127.0.0.1",
        "--ServerApp.allow_root=True",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        *([] if browser else ["--no-browser"]),
        *([] if port is None else [f"--port={port}", "--ServerApp.port_retries=0"]),
    ]


def invocation(*arguments: str) -> str:
    """What to type to run this kvscope again. After `python run.py`, its command is not on PATH."""
    found = shutil.which("kvscope")
    ours = found is not None and Path(found).parent.samefile(Path(sys.executable).parent)
    words = ["kvscope", *arguments] if ours else [sys.executable, "-m", "kvscope", *arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def lab_environment() -> dict[str, str]:
    # The default kernel may be spelled "python", which must mean this environment's even if it is not active.
    path = os.pathsep.join(filter(None, (str(Path(sys.executable).parent), os.environ.get("PATH"))))
    environment = {"JUPYTER_PREFER_ENV_PATH": "1", **os.environ, "PATH": path}
    # The settings there stop JupyterLab from asking, over the first view, whether it may fetch news.
    settings = (environment.get("JUPYTER_CONFIG_PATH"), str(files("kvscope") / "jupyter"))
    environment["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, settings))
    return environment


def serve(folder: Path, *, browser: bool = True, port: int | None = None, first: str = TOUR) -> int:
    copied = copy_notebooks(folder)
    print(f"kvscope: notebooks are in {folder} ({len(copied)} new)", flush=True)
    arguments, environment = command(folder, browser=browser, port=port, first=first), lab_environment()
    if os.name == "posix":
        # Jupyter takes this process's place, so it gets Ctrl-C and `kill` itself and is never orphaned.
        os.execve(sys.executable, arguments, environment)
    return subprocess.call(arguments, env=environment)
