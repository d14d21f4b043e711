"""Time the engine beside transformers, and measure what its digests and its recording cost.

Run it as `python benchmarks/engine.py [--repeats N] [--only cpu|gpu|builtin]`. Contenders take turns, and
each is given its best time. A ratio above 1 means that the first row is faster.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
import transformers

import kvscope
from kvscope.engine.cache import Cache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
WORKLOAD = Path(__file__).parents[1] / "tests" / "data" / "workload.json"


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int
    salt: str | None = None


Waves = list[list[Job]]
Contender = Callable[[Waves], list[list[int]]]


class Unrecorded(Cache):
    def accesses(self, *args: Any) -> list[Any]:
        return []


def ours(model: str | None, *, record: bool = True, **options: Any) -> Contender:
    engine = kvscope.Engine(model, parts=[] if record else [Unrecorded], **options)
    if not record:
        engine.recorder.emit = lambda *events: None  # type: ignore[method-assign]

    def run(waves: Waves) -> list[list[int]]:
        requests, first_step = [], engine.steps
        for wave in waves:
            for job in wave:
                # A new identity for each repeat keeps it from reusing the last one's KV.
                identity = {"salt": job.salt, "repeat": first_step}
                requests.append(
                    engine.submit(job.prompt, identity=identity, max_tokens=job.max_tokens, ignore_eos=True)
                )
            engine.run()
        return [request.tokens for request in requests]

    return run


def our_variants(model: str | None, **options: Any) -> dict[str, Contender]:
    return {
        "kvscope": ours(model, **options),
        "kvscope, no digests": ours(model, digests=False, **options),
        "kvscope, no digests, no recording": ours(model, digests=False, record=False, **options),
    }


def generate(model: Any, waves: Waves) -> list[list[int]]:
    """One batch a wave, padded on the left."""
    replies = []
    for wave in waves:
        width = max(len(job.prompt) for job in wave)
        tokens = torch.tensor([[-1] * (width - len(job.prompt)) + job.prompt for job in wave])
        output = model.generate(
            tokens.clamp(min=0).to(model.device),
            attention_mask=(tokens >= 0).long().to(model.device),
            max_new_tokens=max(job.max_tokens for job in wave),
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
        replies += [row[width:][: job.max_tokens] for row, job in zip(output.tolist(), wave, strict=True)]
    return replies


def continuous_batching(model: Any, waves: Waves) -> list[list[int]]:
    (wave,) = waves
    count = wave[0].max_tokens
    # A kept manager keeps its graphs, as the engine does. It would also keep the last repeat's blocks.
    results = model.generate_batch(
        [job.prompt for job in wave],
        transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0),
        transformers.ContinuousBatchingConfig(
            use_cuda_graph=model.device.type == "cuda", allow_block_sharing=False, max_memory_percent=0.3
        ),
        persistent_manager=True,
    )
    return [result.generated_tokens for result in results.values()]


def race(title: str, contenders: dict[str, Contender], waves: Waves, repeats: int, on_gpu: bool) -> None:
    # With one thread, CPU time is the wall time of an idle machine, and other processes disturb it less.
    cpu_time = not on_gpu and torch.get_num_threads() == 1
    clock = time.process_time if cpu_time else time.perf_counter
    print(f"\n{title}; {'CPU' if cpu_time else 'wall'} time, best of {repeats}", flush=True)
    for contender in contenders.values():
        contender(waves if on_gpu else waves[:1])  # compiles kernels and captures graphs
    best, replies = dict.fromkeys(contenders, float("inf")), {}
    for _ in range(repeats):
        for name, contender in contenders.items():
            start = clock()
            replies[name] = contender(waves)
            best[name] = min(best[name], clock() - start)
    lengths, first = [job.max_tokens for wave in waves for job in wave], next(iter(contenders))
    print(f"  {'':<38}{'seconds':>9}{'tokens/s':>10}{'ratio':>8}  replies equal to the first row's")
    for name, seconds in best.items():
        if list(map(len, replies[name])) != lengths:
            raise RuntimeError(f"{name} did not generate the number of tokens that was asked for")
        same = sum(a == b for a, b in zip(replies[name], replies[first], strict=True))
        figures = f"{seconds:>9.3f}{sum(lengths) / seconds:>10,.1f}{seconds / best[first]:>8.2f}"
        print(f"  {name:<38}{figures}  {same}/{len(lengths)}", flush=True)


def random_wave(requests: int, length: int, max_tokens: int, vocabulary: int) -> Waves:
    rng = Random(0)
    return [[Job(rng.choices(range(vocabulary), k=length), max_tokens) for _ in range(requests)]]


def smollm_on_cpu(repeats: int) -> None:
    waves = [
        [Job(item["prompt"], item["max_tokens"], item["cache_salt"]) for item in wave]
        for _, wave in groupby(json.loads(WORKLOAD.read_text()), lambda item: item["wave"])
    ]
    contenders = our_variants(SMOLLM, device="cpu")
    contenders["kvscope, no reuse"] = ours(SMOLLM, device="cpu", reuse=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    contenders["transformers generate"] = partial(generate, model)
    title = f"SmolLM2-135M, float32, the 24 sample requests; CPU, threads: {torch.get_num_threads()}"
    race(title, contenders, waves, repeats, on_gpu=False)


def builtin_on_cpu(repeats: int) -> None:
    """The model is so small that the engine's own work is most of a step: the worst case for recording."""
    title = f"The built-in model, 16 x (64 in, 64 out); CPU, threads: {torch.get_num_threads()}"
    contenders = our_variants(None, device="cpu", device_blocks=128)
    race(title, contenders, random_wave(16, 64, 64, 256), 5 * repeats, on_gpu=False)


def smollm_shape_on_gpu(repeats: int) -> None:
    title = "SmolLM2-135M's shape, random weights, 64 x (256 in, 128 out)"
    if not torch.cuda.is_available():
        print(f"\n{title}; GPU: not measured")
        return
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM_SHAPE))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # Like its peers, it has no host tier, so no repeat pays to offload the one before.
        contenders = our_variants(folder, device="cuda", dtype=dtype, device_blocks=64 * 24, host_blocks=0)
        # Continuous batching changes its model's attention, so each peer has its own.
        load = partial(transformers.AutoModelForCausalLM.from_pretrained, folder, dtype=dtype)
        plain, batching = load().to("cuda"), load().to("cuda")
    contenders["transformers generate"] = partial(generate, plain)
    contenders["transformers continuous batching"] = partial(continuous_batching, batching)
    waves = random_wave(64, 256, 128, SMOLLM_SHAPE["vocab_size"])
    try:
        race(f"{title}; {torch.cuda.get_device_name()}, {dtype}", contenders, waves, repeats, on_gpu=True)
    finally:
        batching.destroy_cached_continuous_batching_manager()


def main() -> None:
    sections = {"cpu": smollm_on_cpu, "builtin": builtin_on_cpu, "gpu": smollm_shape_on_gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, metavar="N")
    parser.add_argument("--only", choices=sections)
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    for name, section in sections.items():
        if args.only in (None, name):
            section(args.repeats)


if __name__ == "__main__":
    main()
