"""The engine on a CPU: beside transformers, and with its recording off."""

import json
from collections import deque
from functools import partial
from itertools import groupby

import torch
import transformers

from benchmarks import engines
from benchmarks.engines import DIGESTS, Job, Waves
from benchmarks.harness import ROOT, Run, Times

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATE = "transformers' `generate`"


def sample_workload() -> Waves:
    items = json.loads((ROOT / "tests/data/workload.json").read_text())
    return [
        [Job(item["prompt"], item["max_tokens"], item["cache_salt"]) for item in wave]
        for _, wave in groupby(items, lambda item: item["wave"])
    ]


def race(run: Run, servers: dict, waves: Waves, rounds: int) -> Times:
    for serve in servers.values():
        deque(serve([[job._replace(max_tokens=2) for job in waves[0]]]), 0)  # pages the weights in
    contenders = {name: partial(serve, waves) for name, serve in servers.items()}
    return run.race(contenders, engines.agreeing(waves), rounds=rounds)


def smollm(run: Run) -> None:
    model = engines.random_model(run.folder, engines.TOY_SHAPE) if run.quick else SMOLLM
    waves = sample_workload()[: run.size(None, 1)]
    ours = engines.our_engines(model, device="cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    servers = {name: engines.serving(engine) for name, engine in ours.items()}
    times = race(run, servers | {GENERATE: partial(engines.generate, theirs)}, waves, rounds=2)
    engines.check_traces(ours)
    jobs = [job for wave in waves for job in wave]
    case = f"{run.size('SmolLM2-135M', 'a toy model')}, {len(jobs)} sample requests"
    tokens, note = sum(job.max_tokens for job in jobs), f"{DIGESTS}, threads: {torch.get_num_threads()}"
    run.add(times.rate("", case, DIGESTS, GENERATE, tokens, "tokens/s", note=note, goal="cpu engine"))
    run.add(*engines.recording_rows(times, case, ("recording", "digests")))


def builtin(run: Run) -> None:
    """The model is so small that the engine's own work is most of a step."""
    requests, length = run.size((16, 64), (2, 4))
    ours = engines.our_engines(None, device="cpu", device_blocks=128)
    servers = {name: engines.serving(engine) for name, engine in ours.items()}
    times = race(run, servers, engines.random_wave(requests, length, length, 256), rounds=9)
    engines.check_traces(ours)
    case = f"worst case, the built-in model, {requests} × ({length} in, {length} out)"
    run.add(*engines.recording_rows(times, case, ("recording", "digests")))


def measure(run: Run) -> None:
    transformers.logging.disable_progress_bar()
    for part in smollm, builtin:
        with run.part(part.__name__):
            part(run)
