#!/usr/bin/env bash
# Runs every GPU test and every GPU benchmark from a checkout. kvscope itself need not be installed.
#
#   scripts/gpu.sh [pytest options]      --full adds more seeds, and SmolLM2, which it downloads
#
# PYTHON chooses the interpreter. VLLM names an unzipped vLLM wheel, if .engines/ has none to time.
# JSON names a file for the figures.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

"$python" - <<'CHECK' || exit 2
import sys
from importlib.util import find_spec

needed = ("torch", "triton", "transformers", "safetensors", "msgspec", "numpy", "xarray", "pytest")
needed += ("cloudpickle", "psutil")
if missing := [name for name in needed if find_spec(name) is None]:
    sys.exit(f"{sys.executable} lacks some packages: pip install {' '.join(missing)}")

import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no CUDA device")
CHECK

# Only folders with GPU tests are collected, so that the browser tests' packages need not be installed.
mapfile -t folders < <(grep -rl --include='*.py' 'mark\.gpu' tests | xargs -n1 dirname | sort -u)

# One failure should not hide the rest: time on a GPU is scarce.
status=0
"$python" -m pytest -m gpu --continue-on-collection-errors "${folders[@]}" "$@" || status=1
"$python" -m benchmarks --only gpu_engine kernels transfers tools \
  ${VLLM:+--vllm "$VLLM"} ${JSON:+--json "$JSON"} || status=1
exit $status
