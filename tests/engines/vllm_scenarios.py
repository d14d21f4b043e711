"""Drives vLLM's scheduler through many runs, in one process since it is slow to start.

python vllm_scenarios.py FOLDER SEEDS    leaves a trace for each run, and what vLLM itself knew, in FOLDER
"""

import gc
import json
import os
import random
import sys
from collections.abc import Sized
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import vllm.plugins
import vllm_verdicts
from vllm.lora.request import LoRARequest
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm_faults import faults, host_faults, pairs, patches
from vllm_rig import OLD, Rig, Scheduler, offloading
from vllm_runs import FOLDER, PROMPT, RESULTS, Run, outcome

import kvscope
from kvscope.adapters.plugins import VARIABLE
from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm import install
from kvscope.adapters.vllm.observer import Observer

SETUPS = {
    "plain": {},
    "priority": {"policy": "priority"},
    "uncached": {"caching": False},
    "async": {"depth": 2},
    "drafts": {"drafts": 3},
    "async-drafts": {"depth": 2, "drafts": 3},
    "window": {"groups": ["window"], "blocks": 14},
    "local": {"groups": ["local"], "blocks": 14},
    "hybrid": {"groups": ["window", "full", "window"], "blocks": 44},
    "async-hybrid": {"groups": ["full", "window"], "blocks": 36, "depth": 2, "drafts": 2},
}
if not OLD:
    SETUPS |= {
        "deep-drafts": {"depth": 3, "drafts": 2},
        "mamba": {"groups": ["full", "mamba"], "size": 8, "hashed": 2, "blocks": 26},
        "offload": {"connector": offloading(30, offload_prompt_only=False)},
        "offload-async": {"connector": offloading(30, offload_prompt_only=False), "depth": 2, "drafts": 2},
        "offload-chunks": {"connector": offloading(12, blocks_per_chunk=3, offload_prompt_only=False)},
        "offload-failing": {"connector": offloading(30), "failures": 0.2},
        "offload-sync": {"connector": offloading(30, sync_load_budget_bytes=1 << 20)},
        "offload-uncached": {"connector": offloading(30, offload_prompt_only=False), "caching": False},
        "offload-preempted": {"connector": offloading(30, store_trigger="on_preemption")},
        "offload-hybrid": {"connector": offloading(50), "groups": ["full", "window"], "blocks": 36},
    }
SETUPS["external"] = {"connector": {"kv_connector": "Lender", "kv_connector_module_path": "vllm_lender"}}


def notebook():
    """Its last cell has a whole script. This runs before any rig has prepared vLLM."""
    cells = json.loads((Path(__file__).parents[2] / "notebooks/vllm-adapters.ipynb").read_text())["cells"]
    script = "".join(cells[-1]["source"]).partition("```python\n")[2].removesuffix("```")
    with patch("sys.argv", ["two_adapters.py", str(FOLDER / "notebook.kvtrace")]):
        exec(compile(script, "two_adapters.py", "exec"), {})


def sample():
    for name, depth in ("sample", 1), ("sample-async", 2):
        with Run(name, rig := Rig(depth=depth)):
            rig.run_workload()
        (rig := Rig(depth=depth)).run_workload()
        RESULTS[f"{name}-unrecorded"] = outcome(rig)
    with Run("last-steps", rig := Rig(), last_steps=20):
        rig.run_workload()


def churn(rig, chance, steps, numbers):
    """Prompts that share prefixes and go on from earlier replies, with aborts and resets between."""
    stems = [[chance.randrange(10, 16) for _ in range(24)] for _ in range(3)]
    for _ in range(steps):
        requests = rig.scheduler.requests
        if len(requests) < 7 and chance.random() < 0.5:
            name, adapter = f"r{next(numbers)}", chance.choice([None, None, None, 1, 2])
            prompt = chance.choice(stems)[: chance.randint(1, 24)] + chance.choices(
                range(10, 16), k=chance.randint(0, 4)
            )
            rig.add(
                name,
                prompt,
                chance.randint(1, 18),
                stop=[15] if chance.random() < 0.3 else [],
                priority=chance.randrange(3),
                cache_salt=chance.choice([None, None, None, None, "salt"]),
                lora_request=adapter and LoRARequest(f"name{adapter}", adapter, f"/adapters/{adapter}"),
            )
        if requests and chance.random() < 0.04:
            rig.abort(chance.choice(list(requests)))
        if rig.scheduler.running and chance.random() < 0.1:
            stems[chance.randrange(3)] = list(chance.choice(rig.scheduler.running).all_token_ids)[:24]
        # 0.25.1 gets stuck if it is reset with drafts in flight: it then discards too many outputs.
        if chance.random() < 0.01 and not (vllm.__version__ == "0.25.1" and rig.depth > 1 and rig.drafts):
            rig.scheduler.reset_prefix_cache(rig.scheduler.connector is None, bool(rig.jobs))
        rig.step()


def fuzz(seeds):
    for name, setup in SETUPS.items():
        for seed in range(seeds):
            chance, numbers = random.Random(seed), iter(range(10_000))
            rig = Rig(**{"blocks": 20, "size": 4, "budget": chance.choice([9, 16, 64]), "seed": seed} | setup)
            churn(rig, chance, seed % 2 * chance.randint(20, 60), numbers)  # odd seeds attach in mid-run
            with Run(f"fuzz-{name}-{seed}", rig, prompts=True):
                churn(rig, chance, 150, numbers)


def streaming():
    with Run("streaming", rig := Rig(size=4)):
        for turn in range(3):
            rig.add("a", PROMPT[turn * 10 : turn * 10 + 10], 5, resumable=True)
            for _ in range(8):
                rig.step()
        rig.abort("a")
        rig.add("a", PROMPT)  # the same id again


def layouts():
    """Tensors in each of vLLM's orders, in place of a GPU model's."""
    from vllm.v1.kv_cache_layout import KVCacheLayout

    found = {}
    for order in KVCacheLayout:
        rig = Rig()
        rig.scheduler.kv_cache_config.kv_cache_groups[0].kv_cache_specs["layers.1"] = next(
            iter(rig.scheduler.kv_cache_config.kv_cache_groups[0].kv_cache_specs.values())
        )
        tensor = torch.empty_permuted((2, 33, 2, 16, 32), order.stride_order)
        backend = SimpleNamespace(get_name=lambda: "FLASH_ATTN")
        layer = SimpleNamespace(kv_cache=tensor[0], get_attn_backend=lambda backend=backend: backend)
        rig.scheduler.vllm_config.compilation_config.static_forward_context["layers.0"] = layer
        with kvscope.attach(rig.scheduler) as recording:
            layout = next(event.layout for event in recording.trace.log if event.op == "pool")
        offset = layout.offset({"layer": 1, "block": 5, "head": 1, "token": 3, "kv": 1, "dim": 2})
        found[order.name] = [offset, tensor[1, 5, 1, 3, 16 + 2].storage_offset() * 4]
    RESULTS["layouts"] = found


def attributes(scheduler):
    cache = scheduler.kv_cache_manager
    owners = scheduler, cache, cache.block_pool, cache.coordinator, *cache.coordinator.single_type_managers
    return {name for owner in owners for name in vars(owner)}


def refusal(obj):
    try:
        kvscope.attach(obj)
    except (TypeError, ValueError) as error:
        return str(error)


def hooks():
    rig = Rig()
    before = attributes(rig.scheduler)
    kvscope.attach(rig.scheduler).close()
    RESULTS["left-behind"] = sorted(attributes(rig.scheduler) - before)
    RESULTS["refusal"] = refusal(KVCacheBlock(0))

    # Two at once, of which the first is closed first.
    first = kvscope.attach(rig.scheduler, FOLDER / "first.kvtrace")
    rig.add("a", PROMPT, 9)
    rig.step()
    with Run("second", rig):
        rig.step()
        first.close()
        rig.run_workload()


def versions():
    """A version that kvscope does not know, and then one that also lacks the last method to be hooked."""
    with patch("vllm.__version__", "9.9"):
        with Run("newer", rig := Rig()):
            rig.add("a", PROMPT)
        scheduler = Rig().scheduler
        before = attributes(scheduler)
        with patch.object(Scheduler, "_free_blocks", None):
            error = refusal(scheduler)
            with patch.object(Scheduler, "__init__", Scheduler.__init__):  # which undoes `install`
                install(lambda: Recording(FOLDER / "different.kvtrace"))
                served = Rig().scheduler
        hooked = (attributes(scheduler) | attributes(served)) - before
        RESULTS["different"] = {"error": error, "hooks": sorted(hooked)}


def growth():
    """How many objects the adapter keeps, after a short run and after a long one."""
    rig, chance, numbers = Rig(blocks=20, size=4), random.Random(0), iter(range(10_000))
    RESULTS["objects"] = []
    with kvscope.attach(rig.scheduler, last_steps=5):
        (observer,) = (
            found
            for found in gc.get_objects()
            if type(found) is Observer and found.scheduler is rig.scheduler
        )
        for steps in 100, 900:
            churn(rig, chance, steps, numbers)
            rig.drain()
            rig.replies.clear()
            parts = observer.blocks, observer.blocks.tier, observer.steps, observer.requests
            held = [value for part in parts for value in vars(part).values() if isinstance(value, Sized)]
            RESULTS["objects"].append(sum(map(len, held)))


def load_plugins():
    construct = Scheduler.__init__
    vllm.plugins.plugins_loaded = False
    vllm.plugins.load_general_plugins()
    return Scheduler.__init__ is not construct


if __name__ == "__main__":
    order = os.environ.pop(VARIABLE, None)
    RESULTS["patched-unasked"] = load_plugins()
    for scenario in notebook, sample, pairs, faults, patches, streaming, hooks, versions, growth:
        scenario()
    vllm_verdicts.run()
    if not OLD:
        host_faults()
        layouts()
    fuzz(int(sys.argv[2]))
    if order:  # `kvscope record` started this, and gets the last run
        os.environ[VARIABLE] = order
        RESULTS["patched-asked"] = load_plugins()
        Rig().run_workload()
    (FOLDER / "results.json").write_text(json.dumps(RESULTS))
