"""The engine on a GPU: beside transformers' continuous batching, and with its recording off."""

from functools import partial
from typing import Any

import torch
import transformers

from benchmarks import engines
from benchmarks.engines import DIGESTS, Job, Waves
from benchmarks.harness import Run
from benchmarks.pools import gpu_dtype

BATCHING, GENERATE = "continuous batching", "transformers' `generate`"


def continuous_batching(model: Any, waves: Waves) -> list[list[int]]:
    (wave,) = waves
    count = wave[0].max_tokens
    # A kept manager keeps its graphs, as the engine does. It would also keep the last round's blocks.
    results = model.generate_batch(
        [job.prompt for job in wave],
        transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0),
        transformers.ContinuousBatchingConfig(
            use_cuda_graph=model.device.type == "cuda", allow_block_sharing=False, max_memory_percent=0.3
        ),
        persistent_manager=True,
    )
    replies = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [replies[tuple(job.prompt)] for job in wave]


@torch.no_grad()
def is_greedy(oracle: Any, job: Job, reply: list[int]) -> bool:
    """In 16 bits, replies part at near ties. So each token need only be nearly the best in float32."""
    tokens = torch.tensor(job.prompt + reply, device=oracle.device)
    logits = oracle(tokens[None, :-1]).logits[0, len(job.prompt) - 1 :]
    shortfall = logits.amax(1) - logits.gather(1, tokens[len(job.prompt) :, None])[:, 0]
    return len(reply) == job.max_tokens and bool((shortfall <= 0.1 * logits.abs().amax(1)).all())


def compete(run: Run, device: str, dtype: str) -> None:
    requests, length, reply = run.size((64, 256, 128), (2, 16, 4))
    shape = run.size(engines.SMOLLM_SHAPE, engines.TOY_SHAPE)
    folder = engines.random_model(run.folder, shape)
    waves = engines.random_wave(requests, length, reply, shape["vocab_size"])

    def load(dtype: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(
            device
        )

    def right(_: str, replies: list[list[int]]) -> bool:
        return all(is_greedy(oracle, *pair) for pair in zip(waves[0], replies, strict=True))

    # Continuous batching changes its model's attention, so each peer has its own.
    oracle, plain, batching = load("float32"), load(dtype), load(dtype)
    # Like its peers, it has no host tier, so no round pays to offload the one before.
    ours = engines.our_engines(folder, device=device, dtype=dtype, device_blocks=64 * 24, host_blocks=0)
    contenders = {name: partial(engines.serving(engine), waves) for name, engine in ours.items()}
    case = f"{run.size('SmolLM2-135M', 'a toy')}'s shape, {dtype}, {requests} × ({length} in, {reply} out)"
    with run.part("recording"):
        times = run.race(contenders, right, warm=True)
        run.add(*engines.recording_rows(times, case, ("gpu recording", "gpu digests")))
    peers = {GENERATE: partial(engines.generate, plain), BATCHING: partial(continuous_batching, batching)}
    try:
        for (name, peer), goal in zip(peers.items(), ("", "gpu engine"), strict=True):
            with run.part(name):
                pair = {DIGESTS: contenders[DIGESTS], name: partial(peer, waves)}
                times = run.race(pair, right, rounds=3, warm=True)
                rate = (requests * reply, "tokens/s")
                run.add(times.rate("Engine on a GPU", case, DIGESTS, name, *rate, note=DIGESTS, goal=goal))
    finally:
        batching.destroy_cached_continuous_batching_manager()
    engines.check_traces(ours)


def measure(run: Run) -> None:
    compete(run, "cuda", gpu_dtype())
