"""The whole engine, with a real model. python vllm_engine.py FOLDER [served]

`served` leaves the scheduler in a process of its own, as a server does, for `kvscope record` to find.
"""

import json
import os
import sys
from pathlib import Path

SERVED = sys.argv[2:] == ["served"]
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(SERVED))

import vllm_standins  # noqa: E402
from vllm import SamplingParams  # noqa: E402

import kvscope  # noqa: E402

vllm_standins.install()  # also in the engine's own process, which imports this module


def generate(llm, requests):
    replies = []
    for wave in requests[:1], requests[1:]:
        prompts = [{"prompt_token_ids": request["prompt"]} for request in wave]
        replies += llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
    return {
        "tokens": [list(reply.outputs[0].token_ids) for reply in replies],
        "hits": sum(reply.num_cached_tokens for reply in replies),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    requests = json.loads((Path(__file__).parents[1] / "data/workload.json").read_text())[:3]
    llm = vllm_standins.llm(num_gpu_blocks_override=17, max_num_seqs=4, max_num_batched_tokens=256)
    results = {"plain": generate(llm, requests)}
    try:
        with kvscope.attach(llm, folder / "engine.kvtrace"):
            llm.reset_prefix_cache()
            results["recorded"] = generate(llm, requests)
    except ValueError as error:
        results["refusal"] = str(error)
    (folder / "results.json").write_text(json.dumps(results))
