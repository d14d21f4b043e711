"""Runs that are easy to misjudge: crashes, warm caches, new weights, and stores from freed blocks."""

import gc
import inspect
import weakref
from contextlib import suppress
from functools import partial
from unittest.mock import MagicMock, patch

import torch
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.request import Request, StreamingUpdate
from vllm_faults import blind, image
from vllm_rig import OLD, Rig, offloading
from vllm_runs import FOLDER, PROMPT, RESULTS, Run

import kvscope


def core_of(rig):
    """vLLM's own EngineCore around the rig's scheduler, with made-up workers."""
    core = object.__new__(EngineCore)
    vars(core).update(scheduler=rig.scheduler, model_executor=MagicMock(), num_executed_steps=0)
    core.step_fn, core._should_throttle_prefills = core.step, lambda: False
    return core


def serve(rig, name, prompt=PROMPT, **fields):
    rig.add(name, prompt, **fields)
    rig.scheduler.requests[name].mm_features = []  # hashed by now, and there is no encoder
    rig.drain()


def crashes():
    for name in "core", "client", "scheduler", "another":
        core, client = core_of(rig := Rig()), object.__new__(InprocClient)
        client.engine_core = core
        core.model_executor.execute_model.side_effect = MemoryError("out of memory")
        target = {"core": core, "client": client, "scheduler": rig.scheduler, "another": Rig().scheduler}[
            name
        ]
        with kvscope.attach(target, FOLDER / f"crash-{name}.kvtrace"):
            rig.add("a", PROMPT)
            with suppress(MemoryError):
                core.step_fn() if name == "core" else client.get_output()

    # The request has left the scheduler by the time that its blocks are freed.
    with kvscope.attach((rig := Rig()).scheduler, FOLDER / "crash-freeing.kvtrace"):
        rig.scheduler.kv_cache_manager.free = MagicMock(side_effect=MemoryError)
        with suppress(MemoryError):
            serve(rig, "a")
        rig.scheduler.requests.clear()


def warm():
    """The hash leaves the salt out, and the writer came before the recording."""
    for name, salts in ("running", "b"), ("finished", "b"), ("two-readers", "ab"), ("sound", "aa"):
        blind(rig := Rig(), cache_salt=lambda _: None)
        rig.add("writer", PROMPT, 30, cache_salt="a")
        rig.step() if name == "running" else rig.drain()
        with Run(f"warm-{name}", rig):
            for number, salt in enumerate(salts):
                serve(rig, f"reader-{number}", cache_salt=salt)


def weights():
    adapter = partial(LoRARequest, "support", lora_path="/adapters/support")
    changes = {
        "model": lambda core: core.collective_rpc("reload_weights"),
        "inplace": lambda core: core.add_lora(adapter(1, load_inplace=True)),
        "removed": lambda core: core.remove_lora(1),
        "flushed": lambda core: (core.collective_rpc("reload_weights"), core.scheduler.reset_prefix_cache()),
        "emptied": lambda core: (core.scheduler.reset_prefix_cache(), core.collective_rpc("reload_weights")),
        "unrelated": lambda core: (core.collective_rpc("get_model_inspection"), core.remove_lora(2)),
    }
    for name, change in changes.items():
        with Run(f"weights-{name}", rig := Rig()):
            serve(rig, "a", lora_request=adapter(1))
            change(core_of(rig))
            serve(rig, "b", lora_request=adapter(1))
    for name, second in ("weights-request", adapter(1, load_inplace=True)), ("adapter-again", adapter(2)):
        with Run(name, rig := Rig()):
            serve(rig, "a", lora_request=adapter(1))
            serve(rig, "b", lora_request=second)


def old_kv():
    """Whether KV from before a change is read decides, and not whether the cache has some."""
    plain = LoRARequest("support", 1, "/adapters/support")
    inplace = LoRARequest("support", 1, "/adapters/support", load_inplace=True)

    serve(rig := Rig(), "a", lora_request=plain)
    with kvscope.attach(core := core_of(rig), FOLDER / "old-warm.kvtrace"):
        core.add_lora(inplace)
        serve(rig, "b", lora_request=plain)
    with Run("old-running", rig := Rig(caching=False)):
        rig.add("a", PROMPT)
        rig.step()
        core_of(rig).collective_rpc("reload_weights")
    with Run("fresh-batch", rig := Rig(caching=False, seqs=2)):
        for tokens in range(2, 6):  # two at once, and the others while one runs
            rig.add(f"r{tokens}", PROMPT, tokens, lora_request=inplace)
    with Run("fresh-reset", rig := Rig()):
        serve(rig, "a", lora_request=plain)
        core_of(rig).add_lora(inplace)
        rig.scheduler.reset_prefix_cache()
        serve(rig, "b", lora_request=inplace)
        serve(rig, "c", [9] * 40, lora_request=inplace)
    with Run("fresh-salt", rig := Rig(blocks=6)):
        for version in "123":
            core_of(rig).collective_rpc("reload_weights")
            for name in "ab":  # the second hits
                serve(rig, name + version, cache_salt=version)
    for name, prompt in () if OLD else (("old-host", PROMPT), ("fresh-host", PROMPT[::-1])):
        with Run(name, rig := Rig(blocks=6, connector=offloading(30))):
            serve(rig, "a")
            core_of(rig).collective_rpc("reload_weights")
            for turn in "12":
                rig.scheduler.reset_prefix_cache()  # of the device alone
                serve(rig, turn, prompt)


def pins():
    """With the CPU tier: a pin that nothing will release, and closes while work is under way."""
    with Run("pin-kept", rig := Rig(connector=offloading(30))):
        rig.add("a", PROMPT)
        rig.step()
        cache = rig.scheduler.kv_cache_manager
        cache.block_pool.touch(cache.get_blocks("a").blocks[0][:2])
    for name, depth in ("store", 1), ("load", 1), ("step", 2):
        rig = Rig(connector=offloading(30), depth=depth)
        with kvscope.attach(rig.scheduler, FOLDER / f"pin-{name}.kvtrace"):
            if name == "load":
                serve(rig, "a")
                rig.scheduler.reset_prefix_cache()
            rig.random.random = lambda: 0.9  # no transfer ends
            rig.add("b", PROMPT)
            rig.step()
            rig.abort("b")
            assert rig.scheduler.deferred_frees if name == "step" else rig.jobs


def lifetimes():
    """What stays alive when an engine is dropped unclosed, and what two recordings leave when closed."""
    gc.collect()
    step, alive = EngineCore.step, {}
    for name in "core", "scheduler", "file":
        core = core_of(rig := Rig())
        path = FOLDER / "unclosed.kvtrace" if name == "file" else None
        recording = kvscope.attach(rig.scheduler if name == "scheduler" else core, path)
        serve(rig, "a")
        parts = {"executor": weakref.ref(core.model_executor), "scheduler": weakref.ref(rig.scheduler)}
        kept = recording if path else None
        del rig, core, recording
        gc.collect()
        alive[name] = [part for part, reference in parts.items() if reference() is not None]
    kept.close()
    scheduler = Rig().scheduler
    for recording in [kvscope.attach(scheduler) for _ in range(3)]:
        recording.close()
    left = EngineCore.step is not step, "free_blocks" in vars(scheduler.kv_cache_manager.block_pool)
    RESULTS["lifetimes"] = {"alive": alive, "wrappers": left}


def inputs():
    """Pairs that vLLM hashes alike, though the model is given different things."""
    rows, tokens = torch.zeros(50, 64, dtype=torch.bfloat16), [0] * 50
    mixed = {"prompt": tokens, "prompt_embeds": rows}
    pairs = {
        "length": ({"mm_features": image("cat", 20, 16)}, {"mm_features": image("cat", 20, 20)}),
        "mask": (
            mixed | {"prompt_is_token_ids": [False] * 50},
            mixed | {"prompt_is_token_ids": [n == 20 for n in range(50)]},
        ),
    }
    for name, (first, second) in pairs.items():
        with Run(f"inputs-{name}", rig := Rig()):
            serve(rig, "a", **first)
            serve(rig, "b", **second)


def streamed_media():
    """A streaming request gains an image. Then a plain request has its tokens, and that image or another."""
    for name in "cat", "dog":
        no_encoder = patch.object(Request, "has_encoder_inputs", False)
        with no_encoder, Run(f"streamed-{name}", rig := Rig(size=4)):
            rig.scheduler._free_encoder_inputs = lambda request: None
            if name == "dog":
                blind(rig, mm_features=lambda _: [])
            for prompt, media in (PROMPT[:10], None), (PROMPT[10:30], image("cat", 4)):
                rig.add("a", prompt, 3, resumable=True, mm_features=media)
                for _ in range(6):
                    rig.step()
            session = rig.scheduler.requests["a"]
            tokens, offset = list(session.all_token_ids), session.mm_features[0].mm_position.offset
            rig.abort("a")
            serve(rig, "b", tokens, mm_features=image(name, offset))


def draft_model():
    rig = Rig(drafts=2)
    rig.scheduler.num_lookahead_tokens = 2
    with Run("draft-model", rig):
        rig.add("a", PROMPT)


def last_token():
    """A request ends on a block boundary. Its last token has no KV, so that block must not be offloaded."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading import state

    (owner,) = (kind for kind in vars(state).values() if hasattr(kind, "num_offloadable_tokens"))
    count = owner.num_offloadable_tokens

    def one_too_many(self, computed):
        return count(self, self.req.num_tokens if self.req.is_finished() else computed)

    for name, counter in ("sound", count), ("planted", one_too_many):
        rig = Rig(blocks=6, connector=offloading(30, offload_prompt_only=False))
        with patch.object(owner, "num_offloadable_tokens", counter), Run(f"{name}-last-token", rig):
            serve(rig, "first", PROMPT[:28])
            serve(rig, "other", [7] * 70, max_tokens=1)  # which empties the device
            serve(rig, "second", [*PROMPT[:28], *rig.replies["first"], 1, 2, 3])


def request_fields():
    kinds = Request, EngineCoreRequest, StreamingUpdate, SamplingParams, PoolingParams, LoRARequest
    kinds += MultiModalFeatureSpec, PlaceholderRange
    RESULTS["fields"] = {kind.__name__: list(inspect.signature(kind).parameters) for kind in kinds}


def run():
    for scenario in (
        crashes,
        warm,
        weights,
        old_kv,
        lifetimes,
        inputs,
        streamed_media,
        draft_model,
        request_fields,
    ):
        scenario()
    if not OLD:
        last_token()
        pins()
