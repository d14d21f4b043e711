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

import torch
import vllm.plugins
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm_rig import OLD, Rig, Scheduler, offloading

import kvscope
from kvscope.adapters.plugins import VARIABLE
from kvscope.adapters.vllm.observer import Observer

FOLDER = Path(sys.argv[1])
RESULTS = {}
PROMPT = list(range(100, 150))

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
        "offload-sync": {"connector": offloading(30, sync_load_budget_bytes=1 << 20)},
        "offload-uncached": {"connector": offloading(30, offload_prompt_only=False), "caching": False},
        "offload-preempted": {"connector": offloading(30, store_trigger="on_preemption")},
        "offload-hybrid": {"connector": offloading(50), "groups": ["full", "window"], "blocks": 36},
    }
SETUPS["external"] = {"connector": {"kv_connector": "Lender", "kv_connector_module_path": "vllm_lender"}}


class Run:
    """A recording, and vLLM's own tables and counts after each `schedule`."""

    def __init__(self, name, rig, **options):
        self.name, self.rig, self.states = name, rig, []
        self.recording = kvscope.attach(rig.scheduler, FOLDER / f"{name}.kvtrace", **options)
        rig.on_schedule = self.look

    def attended(self):
        """The blocks of group 0."""
        cache = self.rig.scheduler.kv_cache_manager
        tables = cache.coordinator.single_type_managers[0].req_to_blocks.values()
        hashed = [block for block in cache.block_pool.blocks if (block.block_hash or b"").endswith(bytes(4))]
        return {block.block_id for blocks in (*tables, hashed) for block in blocks}

    def look(self, output):
        cache = self.rig.scheduler.kv_cache_manager
        blocks = [block for block in cache.block_pool.blocks if not block.is_null]
        if self.rig.scheduler.has_mamba_layers:  # their blocks are not recorded
            attended = self.attended()
            blocks = [block for block in blocks if block.block_id in attended]
        self.states.append(
            {
                "events": len(self.recording.trace),
                "tables": {name: cache.get_block_ids(name) for name in output.num_scheduled_tokens},
                "references": {block.block_id: block.ref_cnt for block in blocks if block.ref_cnt},
                "cached": [block.block_id for block in blocks if block.block_hash],
            }
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.rig.drain()
        stopped = self.recording.stopped
        self.recording.close()
        RESULTS[self.name] = {"states": self.states, "stopped": stopped, **outcome(self.rig)}


def outcome(rig):
    replies = {name: list(tokens) for name, tokens in rig.replies.items()}
    return {"hits": rig.hits, "replies": replies, "overlaps": rig.overlaps}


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
        if chance.random() < 0.01:
            rig.scheduler.reset_prefix_cache(reset_running_requests=rig.scheduler.connector is None)
        rig.step()


def fuzz(seeds):
    for name, setup in SETUPS.items():
        for seed in range(seeds):
            chance, numbers = random.Random(seed), iter(range(10_000))
            rig = Rig(**{"blocks": 20, "size": 4, "budget": chance.choice([9, 16, 64]), "seed": seed} | setup)
            churn(rig, chance, seed % 2 * chance.randint(20, 60), numbers)  # odd seeds attach in mid-run
            with Run(f"fuzz-{name}-{seed}", rig, prompts=True):
                churn(rig, chance, 150, numbers)


def blind(rig, **changes):
    """vLLM hashes requests as if they had these fields instead."""
    hasher = rig.hasher

    def hash_blocks(request):
        real = {field: getattr(request, field) for field in changes}
        vars(request).update({field: change(real[field]) for field, change in changes.items()})
        hashes = hasher(request)
        vars(request).update(real)
        return hashes

    rig.hasher = hash_blocks


def pairs():
    """Two requests that differ in one thing: as vLLM hashes them, and with that thing left out of the hash."""

    def image(name):
        return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(20, 8))]

    def mend(tokens):
        return [PROMPT[47] if token == 7 else token for token in tokens]

    rows = torch.arange(50 * 64).view(50, 64).bfloat16()
    cases = {
        "token": (
            {},
            {"prompt": [*PROMPT[:47], 7, *PROMPT[48:]]},
            dict.fromkeys(("all_token_ids", "_all_token_ids"), mend),
        ),
        "salt": ({"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": lambda _: None}),
        "image": (
            {"mm_features": image("cat")},
            {"mm_features": image("dog")},
            {"mm_features": lambda _: []},
        ),
        "embeddings": (
            {"prompt": None, "prompt_embeds": rows},
            {"prompt": None, "prompt_embeds": rows.index_fill(0, torch.tensor(40), 0)},
            {"prompt_embeds": lambda _: None},
        ),
    }
    for name, (first, second, changes) in cases.items():
        for planted in False, True:
            with Run(f"{'planted' if planted else 'sound'}-{name}", rig := Rig()):
                if planted:
                    blind(rig, **changes)
                for request, fields in ("a", first), ("b", second):
                    rig.add(request, **{"prompt": PROMPT} | fields)
                    rig.scheduler.requests[request].mm_features = []  # hashed by now, and there is no encoder
                    rig.drain()


def faults():
    with Run("planted-length", rig := Rig()):  # a hit that is one token too long
        rig.add("a", PROMPT)
        rig.drain()
        schedule = rig.scheduler._update_after_schedule

        def skip_a_token(output):
            for new in output.scheduled_new_reqs:
                new.num_computed_tokens += 1
            schedule(output)

        rig.scheduler._update_after_schedule = skip_a_token
        rig.add("b", PROMPT)

    for name, groups in ("free", ["full"]), ("groups", ["full", "window"]):
        with Run(f"planted-{name}", rig := Rig(groups=groups)):  # a block is freed under its running request
            rig.add("a", PROMPT, 9)
            rig.step()
            cache = rig.scheduler.kv_cache_manager
            block = cache.get_blocks("a").blocks[-1][-1]
            block.ref_cnt = 0
            cache.block_pool.free_block_queue.prepend_n([block])
            rig.add("b", [5, 6, 7], 2)
            rig.step()
            block.ref_cnt += 1  # so that vLLM gets to the end

    for name, depth in ("draft", 1), ("async-draft", 2):  # a rejected draft is counted as computed
        with Run(f"planted-{name}", rig := Rig(drafts=3, depth=depth)):
            rig.scheduler._make_cached_request_data = late(rig.scheduler._make_cached_request_data)
            rig.sample = lambda output, name: [9]
            rig.add("a", PROMPT, 30)

    with Run("planted-leak", rig := Rig()):
        manager = rig.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
        manager.free = manager.pop_blocks_for_free
        rig.add("a", PROMPT)

    with Run("planted-window", rig := Rig(groups=["window"], size=4, reach=9)):  # it keeps one token too few
        manager = rig.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
        manager.get_num_skipped_tokens = lambda computed: max(0, computed - 7)
        rig.add("a", PROMPT[:6], 20)

    with Run("failing-hook", rig := Rig()) as run:
        run.recording._recorder.emit = fail_once(run.recording._recorder.emit, 200)
        rig.run_workload()


def host_faults():
    for name in "sound-load", "planted-load", "planted-early":
        with Run(name, rig := Rig(blocks=6, connector=offloading(30))):
            for request, prompt in ("a", PROMPT), ("b", [7] * 70):
                rig.add(request, prompt)
                rig.drain()
            manager = rig.scheduler.connector.connector_scheduler.manager
            if name == "planted-load":
                load = manager.prepare_load
                manager.prepare_load = lambda keys, context, load=load: load(keys[::-1], context)
            rig.add("c", PROMPT)
            if name == "planted-early":  # it runs before the workers have reported its load
                rig.scheduler.schedule()
                rig.scheduler.finished_recving_kv_req_ids.add("c")


def late(describe):
    """Workers are told to start one position late, once a request has drafts behind it."""

    def wrong(*args, **kwargs):
        data = describe(*args, **kwargs)
        data.num_computed_tokens = [start + (56 < start < 60) for start in data.num_computed_tokens]
        return data

    return wrong


def fail_once(function, after):
    calls = iter(range(1, 1 << 30))
    return lambda *args: 1 / 0 if next(calls) == after else function(*args)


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


def hooks():
    rig = Rig()
    cache = rig.scheduler.kv_cache_manager
    owners = (
        rig.scheduler,
        cache,
        cache.block_pool,
        cache.coordinator,
        *cache.coordinator.single_type_managers,
    )
    before = [set(vars(owner)) for owner in owners]
    kvscope.attach(rig.scheduler).close()
    RESULTS["left-behind"] = [
        sorted(set(vars(owner)) - names) for owner, names in zip(owners, before, strict=True)
    ]
    try:
        kvscope.attach(KVCacheBlock(0))
    except TypeError as error:
        RESULTS["refusal"] = str(error)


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
    for scenario in sample, pairs, faults, streaming, hooks, growth, *([] if OLD else [host_faults, layouts]):
        scenario()
    fuzz(int(sys.argv[2]))
    if order:  # `kvscope record` started this, and gets the last run
        os.environ[VARIABLE] = order
        RESULTS["patched-asked"] = load_plugins()
        Rig().run_workload()
    (FOLDER / "results.json").write_text(json.dumps(RESULTS))
