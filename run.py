"""Set up .venv beside this file if need be, then run something in it. Needs only Python 3.11 or later.

python run.py lab [options]         open JupyterLab on the tour; --workshop opens the lessons
python run.py workshop -o FOLDER    build the lessons as static HTML
python run.py test [options]        run the tests; --full adds the long ones
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENV = ROOT / ".venv"
PYTHON = ENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
COMMANDS = {
    "lab": ["kvscope", "lab"],
    "workshop": ["kvscope", "workshop"],
    "test": ["pytest", "--numprocesses=2", "--dist=loadfile"],
}

# The version that the tests were last run with. kvscope itself accepts any from 2.11 on.
TORCH = "torch==2.13.0"


def install() -> None:
    stamp = ENV / "kvscope-installed"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + f"{TORCH} {ROOT}".encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing kvscope into {ENV}. The first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(ENV, with_pip=True, symlinks=os.name != "nt")
    if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", TORCH, "-e", ".[test,lint]"], cwd=ROOT):
        sys.exit("The install failed; pip says why above.")
    stamp.write_text(wanted)


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"kvscope needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    name, *options = sys.argv[1:] or [""]
    if name not in COMMANDS:
        sys.exit(__doc__)
    install()
    if name == "test":
        os.chdir(ROOT)
    command = [str(PYTHON), "-m", *COMMANDS[name], *options]
    if os.name == "posix":
        os.execv(PYTHON, command)
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
