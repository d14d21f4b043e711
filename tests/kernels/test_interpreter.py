"""Run the kernels' tests again in a process where Triton interprets. See conftest.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvscope.kernels.launch import has_triton


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_kernels_pass_in_the_interpreter(full):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "interpreted"]
    command += [str(Path(__file__).parent), *(["--full"] if full else [])]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_cpu_launch_does_not_import_triton():
    script = """
import sys, torch
from kvscope.kernels import attention, digest, move, pages, write
from kvscope.layouts import named_layout
layout = named_layout("NHD", layers=1, blocks=1, block_size=1, heads=1, head_dim=1, dtype="float32")
pool = pages.Pages.allocate(layout, torch.device("cpu"))
digest.digest_slots(pool, torch.tensor([0]), torch.tensor([0]))
sys.exit("triton" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
