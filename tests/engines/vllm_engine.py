"""The whole engine, with a real model.

python vllm_engine.py FOLDER      an LLM in this process, without and then with a recording
python vllm_engine.py serve ...   `vllm serve ...`
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import vllm_standins
from vllm import SamplingParams
from vllm.v1.engine.core_client import SyncMPClient

import kvscope

vllm_standins.install()  # also in a server's engine process, which imports this module


def generate(llm, requests):
    replies = []
    for wave in requests[:1], requests[1:]:
        prompts = [{"prompt_token_ids": request["prompt"]} for request in wave]
        replies += llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
    return {
        "tokens": [list(reply.outputs[0].token_ids) for reply in replies],
        "hits": sum(reply.num_cached_tokens for reply in replies),
    }


def attached(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    requests = json.loads((Path(__file__).parents[1] / "data/workload.json").read_text())[:3]
    llm = vllm_standins.llm(**vllm_standins.SMALL)
    results = {"plain": generate(llm, requests)}
    with kvscope.attach(llm, folder / "engine.kvtrace"):
        llm.reset_prefix_cache()
        results["recorded"] = generate(llm, requests)
    client, llm.llm_engine.engine_core = llm.llm_engine.engine_core, object.__new__(SyncMPClient)
    try:
        kvscope.attach(llm)
    except ValueError as error:
        results["refusal"] = str(error)
    llm.llm_engine.engine_core = client
    model = client.engine_core.model_executor.driver_worker.get_model()
    crash = patch.object(model, "forward", side_effect=MemoryError)
    with kvscope.attach(llm, folder / "crash.kvtrace"), crash, suppress(MemoryError):
        generate(llm, requests)
    (folder / "results.json").write_text(json.dumps(results))


def serve():
    from vllm.entrypoints.cli.main import main

    sys.argv.insert(2, vllm_standins.MODEL)
    for name, value in (vllm_standins.SETTINGS | vllm_standins.SMALL).items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        sys.argv += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    main()


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else attached(Path(sys.argv[1]))
