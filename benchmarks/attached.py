"""What recording costs vLLM 0.36.0: on its scheduler alone, and on the whole engine with SmolLM2-135M.

python tests/engines/environments.py vllm-0.36.0
python benchmarks/attached.py [--scheduler-only]

Runs with and without recording take turns, and the medians are given. Recordings go to a file.
"""

import argparse
import gc
import importlib
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

RELEASE = "vllm-0.36.0"
GPU_STEP = 0.020  # seconds
MODES = {"not recorded": None, "recorded": {}, "recorded with prompts": {"prompts": True}}
LOADS = {
    "decode only, context 512": {"prompt": 512, "reply": 4000},
    "decode only, context 4,096": {"prompt": 4096, "reply": 4000},
    "prompts of 1,024, replies of 256": {"prompt": 1024, "reply": 256},
    "the same, async": {"prompt": 1024, "reply": 256, "depth": 2},
}
TURN = 5  # steps


def serving(running, prompt, reply, steps, **setup):
    """A scheduler, and a function that steps it with `running` requests. Half of each prompt is shared."""
    from vllm_rig import Rig

    rig = Rig(blocks=running * (prompt + reply) // 16, seqs=running, budget=8192, **setup)
    rig.sample, chance = lambda output, name: [11], random.Random(0)
    shared = chance.choices(range(50_000), k=prompt // 2)
    count = running * (3 + 2 * steps // reply)
    prompts = [shared + chance.choices(range(50_000), k=prompt // 2) for _ in range(count)]

    def step(shortest=reply):
        while len(rig.scheduler.requests) < running:
            rig.add(f"r{len(prompts)}", prompts.pop(), chance.randint(shortest, reply))
        rig.step()

    for _ in range(min(reply, 100)):
        step(shortest=1)  # so that requests end at different steps
    return rig.scheduler, step


def costs(load, steps, modes=MODES):
    """Each mode's CPU seconds and bytes a step. The modes take turns, and so share any noise."""
    import kvscope

    seconds, steppers, files = dict.fromkeys(modes, 0.0), {}, {}
    with TemporaryDirectory() as folder, ExitStack() as recordings:
        for mode, options in modes.items():
            scheduler, steppers[mode] = serving(256, steps=steps, **load)
            if options is not None:
                files[mode] = Path(folder, f"{mode}.kvtrace")
                recordings.enter_context(kvscope.attach(scheduler, files[mode], **options))
        gc.collect()
        gc.freeze()  # as vLLM's engine does
        for _ in range(steps // TURN):
            for mode, step in steppers.items():
                start = time.process_time()
                for _ in range(TURN):
                    step()
                seconds[mode] += time.process_time() - start
        recordings.close()
        gc.unfreeze()
        return {m: (seconds[m] / steps, files[m].stat().st_size / steps if m in files else 0) for m in modes}


def scheduler(rounds, steps=200):
    print(f"The scheduler alone, 256 requests: CPU time a step, and as a share of {GPU_STEP * 1e3:.0f} ms")
    for name, load in LOADS.items():
        runs = [costs(load, steps) for _ in range(rounds)]
        print(f"  {name}: {median(run['not recorded'][0] for run in runs) * 1e3:.2f} ms not recorded")
        for mode in list(MODES)[1:]:
            extra = median(run[mode][0] - run["not recorded"][0] for run in runs)
            size = runs[0][mode][1]
            print(f"    {mode:22} {extra * 1e3:+.2f} ms  {extra / GPU_STEP:5.1%}  {size / 1e3:.1f} kB")


def timed(llm, recorded, work):
    """Seconds on the wall. Closing the recording counts."""
    import kvscope

    with TemporaryDirectory() as folder:
        recording = kvscope.attach(llm, Path(folder, "run.kvtrace")) if recorded else nullcontext()
        start = time.perf_counter()
        with recording:
            work()
        return time.perf_counter() - start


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
    runs = [(timed(llm, False, work), timed(llm, True, work)) for _ in range(rounds)]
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
