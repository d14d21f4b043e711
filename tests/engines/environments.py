"""Real engines, each in an environment of its own under .engines/.

python tests/engines/environments.py NAME...    installs them; `all` installs every one
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HOME = ROOT / ".engines"

# The first release of an engine gets an environment. The others borrow it, and come first on its path.
RELEASES = {"vllm": ["0.36.0", "0.30.0", "0.25.1"], "sglang": ["1.0.1"]}
NAMES = [f"{engine}-{release}" for engine, releases in RELEASES.items() for release in releases]

# No telemetry, and nothing but loopback.
QUIET = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
}


def _base(name):
    engine = name.split("-")[0]
    return f"{engine}-{RELEASES[engine][0]}"


def python(name):
    return HOME / _base(name) / "bin/python"


def environ(name):
    """The variables to run `python(name)` with. Modules beside this one can be imported there."""
    borrowed = [] if name == _base(name) else [str(HOME / name)]
    return {
        **os.environ,
        **QUIET,
        "PATH": os.pathsep.join((str(python(name).parent), os.environ["PATH"])),
        "PYTHONDONTWRITEBYTECODE": "",  # pip compiled nothing, so each start would compile all it imports
        "PYTHONPATH": os.pathsep.join((*borrowed, str(HERE))),
    }


def installed(name):
    return (HOME / name / "installed").exists()


def command(name, script, *arguments, record=None):
    """For a script in this folder, under `kvscope record -o record` if that is given."""
    under = [sys.executable, "-m", "kvscope", "record", "-o", record, "--"] if record else []
    return [*under, python(name), HERE / script, *arguments]


def run(name, *arguments, record=None, cwd=None):
    """Returns the script's output."""
    line = command(name, *arguments, record=record)
    done = subprocess.run(line, env=environ(name), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def _pip(name, *arguments):
    subprocess.run([python(name), "-m", "pip", "install", "--quiet", "--no-deps", *arguments], check=True)


def install(name):
    engine, release = name.split("-")
    lock, stamp = HERE / f"{engine}.txt", HOME / name / "installed"
    wanted = hashlib.sha256(lock.read_bytes() + (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT))
    if stamp.exists() and stamp.read_text() == wanted.hexdigest():
        return
    if name != _base(name):
        install(_base(name))
        _pip(name, "--upgrade", "--target", HOME / name, f"{engine}=={release}")
    else:
        if not python(name).exists():
            venv.create(HOME / name, with_pip=True, symlinks=True)
        # Both engines pin CUDA builds, which are many gigabytes. The lock lists what their Python needs.
        _pip(name, "--no-compile", "torch==2.13.0", f"{engine}=={release}", "--requirement", lock)
        _pip(name, "--editable", ROOT)
    stamp.write_text(wanted.hexdigest())


if __name__ == "__main__":
    for name in NAMES if sys.argv[1:] == ["all"] else sys.argv[1:]:
        install(name)
