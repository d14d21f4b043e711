"""Runs with a fault planted in vLLM, or in the recording."""

from unittest.mock import patch

import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm_rig import Rig, offloading
from vllm_runs import PROMPT, Run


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


def image(name, offset=20, length=8):
    return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, length))]


def pairs():
    """Two requests that differ in one thing: as vLLM hashes them, and with that left out of the hash."""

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


def patches():
    """Faults that a user would patch in, with the recording already attached."""
    with Run("planted-collision", rig := Rig()):
        rig.hasher = get_request_block_hasher(16, lambda _: bytes(range(32)))
        for name, prompt in ("a", PROMPT), ("b", PROMPT[::-1]):
            rig.add(name, prompt)
            rig.drain()

    with Run("planted-class", rig := Rig()):  # to the class, of a method that is hooked on the instance
        rig.add("a", PROMPT, 9)
        rig.step()
        taken = rig.scheduler.kv_cache_manager.get_blocks("a").blocks[0][-1]
        with patch.object(BlockPool, "get_new_blocks", lambda *_, **__: [taken]):
            rig.add("b", [5, 6, 7], 2)
            rig.step()
        taken.ref_cnt += 1  # so that vLLM gets to the end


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
