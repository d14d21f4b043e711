"""What recording costs vLLM 0.36.0: on its scheduler alone, and on the whole engine with SmolLM2-135M.

python tests/engines/environments.py vllm-0.36.0
python benchmarks/attached.py [--scheduler-only]

Runs with and without recording take turns, and the medians are given. Recordings go to a file.
"""

import argparse
import importlib
import os
import random
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

RELEASE = "vllm-0.36.0"
GPU_STEP = 0.020  # seconds
MODES = {"not recorded": None, "recorded": {}, "recorded with prompts": {"prompts": True}}


def timed(engine, options, work):
    """The process's CPU seconds and the wall's, and the file's bytes. Closing the recording counts."""
    import kvscope

    with TemporaryDirectory() as folder:
        path = Path(folder, "run.kvtrace")
        recording = nullcontext() if options is None else kvscope.attach(engine, path, **options)
        cpu, wall = time.process_time(), time.perf_counter()
        with recording:
            work()
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        return cpu, wall, 0 if options is None else path.stat().st_size


def serve(options, steps, running, prompt, reply, **setup):
    """Keeps `running` requests going. Half of each prompt is shared."""
    from vllm_rig import Rig

    blocks = running * (prompt + reply) // 16 * len(setup.get("groups", "-"))
    rig, chance = Rig(blocks=blocks, seqs=running, budget=8192, **setup), random.Random(0)
    rig.sample = lambda output, name: [11]
    shared = chance.choices(range(50_000), k=prompt // 2)
    prompts = [
        shared + chance.choices(range(50_000), k=prompt // 2)
        for _ in range(running * (3 + 2 * steps // reply))
    ]

    def work(steps, shortest=reply):
        for _ in range(steps):
            while len(rig.scheduler.requests) < running:
                rig.add(f"r{len(prompts)}", prompts.pop(), chance.randint(shortest, reply))
            rig.step()

    work(min(reply, 100), shortest=1)  # so that requests end at different steps
    return timed(rig.scheduler, options, lambda: work(steps))


def scheduler(rounds, steps=200):
    loads = {
        "decode only, context 512": {"prompt": 512, "reply": 4000},
        "decode only, context 4,096": {"prompt": 4096, "reply": 4000},
        "prompts of 1,024, replies of 256": {"prompt": 1024, "reply": 256},
        "the same, async": {"prompt": 1024, "reply": 256, "depth": 2},
    }
    print(f"The scheduler alone, 256 requests: CPU time a step, and as a share of {GPU_STEP * 1e3:.0f} ms")
    for name, load in loads.items():
        runs = [
            {mode: serve(options, steps, 256, **load) for mode, options in MODES.items()}
            for _ in range(rounds)
        ]
        cost = {mode: median(run[mode][0] for run in runs) / steps for mode in MODES}
        print(f"  {name}: {cost['not recorded'] * 1e3:.2f} ms not recorded")
        for mode in list(MODES)[1:]:
            extra, size = cost[mode] - cost["not recorded"], runs[0][mode][2] / steps / 1e3
            print(f"    {mode:22} {extra * 1e3:+.2f} ms  {extra / GPU_STEP:5.1%}  {size:.1f} kB")


def engine(rounds):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm_standins
    from vllm import SamplingParams

    llm, chance = vllm_standins.llm(max_num_seqs=8), random.Random(0)
    shared = chance.choices(range(100, 40_000), k=64)
    prompts = [{"prompt_token_ids": shared + chance.choices(range(100, 40_000), k=16)} for _ in range(8)]

    def work():
        llm.reset_prefix_cache()
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True), use_tqdm=False)

    work()
    runs = [(timed(llm, None, work)[1], timed(llm, {}, work)[1]) for _ in range(rounds)]
    plain, recorded = (median(side) for side in zip(*runs, strict=True))
    spread = (max(run[0] for run in runs) - min(run[0] for run in runs)) / plain
    print("The whole engine on the CPU, 8 requests of 80 + 24 tokens: wall time")
    print(f"  {plain:.2f} s not recorded, with a spread of {spread:.1%}")
    print(f"  {recorded:.2f} s recorded: {recorded / plain - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scheduler-only", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--part", choices=["scheduler", "engine"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return {"scheduler": scheduler, "engine": engine}[options.part](options.rounds)
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/engines"))
    environments = importlib.import_module("environments")
    if not environments.installed(RELEASE):
        sys.exit(f"First run: python tests/engines/environments.py {RELEASE}")
    # Each in a process of its own, since the made-up workers switch off the platform's set-up.
    for part in ["scheduler"] if options.scheduler_only else ["scheduler", "engine"]:
        command = [environments.python(RELEASE), __file__, "--part", part, "--rounds", str(options.rounds)]
        subprocess.run(
            command, env=environments.environ(RELEASE) | {"VLLM_LOGGING_LEVEL": "ERROR"}, check=True
        )


if __name__ == "__main__":
    main()
