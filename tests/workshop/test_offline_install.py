"""The manual's install from a folder of wheels."""

import os
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.full
@pytest.mark.skipif(not version("torch").endswith("+cpu"), reason="needs pip to find a CPU build of torch")
def test_a_laptop_with_no_index_and_no_triton_is_ready(tmp_path):
    wheels, pip = tmp_path / "wheels", (sys.executable, "-m", "pip")
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    run(*pip, "wheel", "--no-deps", "-w", wheels, tmp_path / "clone")
    run(*pip, "download", "--no-deps", "-d", wheels, f"torch=={version('torch')}")
    run(*pip, "download", "-d", wheels, *wheels.iterdir())

    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    python = tmp_path / "env/bin/python"
    laptop = {
        "PATH": os.defpath,
        "HOME": str(tmp_path),
        "PIP_CONFIG_FILE": os.devnull,
        "OMP_NUM_THREADS": "1",
    }
    options = {"env": laptop, "cwd": tmp_path}
    install = ("install", "--no-index", "--find-links", "wheels", "--no-compile", "kvscope")
    run(python, "-m", "pip", *install, **options)
    run(python, "-m", "pip", "uninstall", "--yes", "triton", **options)  # as on macOS and Windows
    assert "Ready." in run(python, "-m", "kvscope", "lab", "--check", **options)

    copy = "import pathlib, kvscope.lab as lab; lab.copy_notebooks(pathlib.Path('copy'))"
    run(python, "-c", copy, **options)
    shipped = run("git", "ls-files", cwd=tmp_path / "clone/notebooks").splitlines()
    assert [name for name in shipped if not (tmp_path / "copy" / name).is_file()] == []
