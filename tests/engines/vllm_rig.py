"""vLLM's real scheduler with made-up workers. Runs inside vLLM's environment, and needs no model."""

import functools
import itertools
import json
import random
import tempfile
from collections import deque
from pathlib import Path

import torch
import vllm
from vllm import ModelRegistry, SamplingParams, config
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1 import outputs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

OLD = vllm.__version__ != "0.36.0"
WORKLOAD = json.loads((Path(__file__).parents[1] / "data/workload.json").read_text())
PAGE = 4096  # bytes in a block

ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)  # or a subprocess inspects it


@functools.cache
def _model():
    # The CPU platform's check asks for compiled ops, and a scheduler uses none.
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    kv_cache_utils.init_none_hash(sha256)
    sizes = {
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 8192,
    }
    with tempfile.TemporaryDirectory() as folder:
        text = json.dumps({"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes})
        Path(folder, "config.json").write_text(text)
        return config.ModelConfig(model=folder, dtype="float32", skip_tokenizer_init=True, enforce_eager=True)


def _group(number, kind, size, reach):
    layer, shape = (
        f"layers.{number}",
        {"num_kv_heads": 2, "head_size": 128 * 2 // size, "dtype": torch.float32},
    )
    if OLD:
        spec = {
            "full": lambda: kv.FullAttentionSpec(block_size=size, **shape),
            "window": lambda: kv.SlidingWindowSpec(block_size=size, sliding_window=reach, **shape),
            "local": lambda: kv.ChunkedLocalAttentionSpec(
                block_size=size, attention_chunk_size=reach, **shape
            ),
        }
        return kv.KVCacheGroupSpec([layer], spec[kind]())
    if kind == "mamba":
        spec = kv.MambaSpec(block_size=size, shapes=((PAGE // 4,),), dtypes=(torch.float32,))
        return kv.KVCacheGroup({layer: spec}, managers.MambaManager.config(enable_prefix_caching=True), size)
    manager = {
        "full": managers.FullAttentionManager.config(),
        "window": managers.SlidingWindowManager.config(sliding_window=reach),
        "local": managers.ChunkedLocalAttentionManager.config(attention_chunk_size=reach),
    }
    return kv.KVCacheGroup({layer: kv.AttentionSpec(block_size=size, **shape)}, manager[kind], size)


class Rig:
    """`depth` is how many steps may be in flight: above 1, the scheduler is the async one."""

    def __init__(
        self,
        *,
        blocks=33,
        size=16,
        hashed=None,
        groups=("full",),
        reach=8,
        seqs=4,
        budget=256,
        depth=1,
        drafts=0,
        caching=True,
        policy="fcfs",
        connector=None,
        failures=0,
        seed=0,
    ):
        model = _model()
        settings = config.VllmConfig(
            model_config=model,
            device_config=config.DeviceConfig("cpu"),
            scheduler_config=config.SchedulerConfig(
                max_num_seqs=seqs,
                max_num_batched_tokens=budget,
                max_model_len=model.max_model_len,
                enable_chunked_prefill=True,
                is_encoder_decoder=False,
                async_scheduling=False,
                policy=policy,
            ),
            cache_config=config.CacheConfig(block_size=size, enable_prefix_caching=caching),
        )
        settings.cache_config.num_gpu_blocks = blocks
        settings.cache_config.prefix_match_unit = hashed
        if depth > 1:
            settings.scheduler_config.async_scheduling = True
            settings.scheduler_config.async_scheduling_depth = depth
        if connector:
            settings.scheduler_config.disable_hybrid_kv_cache_manager = len(groups) == 1
            settings.kv_transfer_config = config.KVTransferConfig(
                kv_role="kv_both", kv_load_failure_policy="recompute", **connector
            )
        layers = [_group(number, kind, size, reach) for number, kind in enumerate(groups)]
        tensors = [] if OLD else [kv.KVCacheTensor(blocks * PAGE, ["layers.0"], blocks * PAGE, PAGE)]
        kind = AsyncScheduler if depth > 1 else Scheduler
        cache = kv.KVCacheConfig(blocks, tensors, layers)
        if not OLD:
            cache.global_kv_cache_groups = tuple(layers)
            cache.pipeline_stages = (
                kv.KVCacheStage(PAGE, frozenset(name for group in layers for name in group.layer_names)),
            )
        self.scheduler = kind(settings, cache, StructuredOutputManager(settings), size, hashed or size)
        self.scheduler.num_spec_tokens = self.drafts = drafts  # the workers below are the proposer
        self.hasher = kv_cache_utils.get_request_block_hasher(hashed or size, sha256)
        self.random, self.depth, self.failures = random.Random(seed), depth, failures
        self.flights, self.jobs = deque(), {}
        self.hits, self.replies = {}, {}
        self.overlaps = 0
        self.on_schedule = lambda output: None

    def add(self, name, prompt, max_tokens=4, stop=(), **fields):
        params = SamplingParams(max_tokens=max_tokens, stop_token_ids=list(stop))
        request = Request(name, prompt, params, None, block_hasher=self.hasher, **fields)
        self.scheduler.add_request(request)
        self.replies[name] = self.scheduler.requests[name].output_token_ids

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        output = self.scheduler.schedule()
        for new in output.scheduled_new_reqs:
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
        self.on_schedule(output)
        requests = self.scheduler.requests
        self.overlaps += any(output.num_scheduled_tokens.keys() & earlier for _, earlier in self.flights)
        self.flights.append(
            (output, {name for name in output.num_scheduled_tokens if not requests[name].is_prefill_chunk})
        )
        if len(self.flights) >= self.depth:
            self.land()

    def land(self):
        output, sampling = self.flights.popleft()
        names = list(output.num_scheduled_tokens)
        tokens = [self.sample(output, name) if name in sampling else [] for name in names]
        more = {"req_id_to_index": {name: row for row, name in enumerate(names)}} if OLD else {}
        result = outputs.ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens, **more)
        result.kv_connector_output = self._transfer(output.kv_connector_metadata)
        self.scheduler.update_from_output(output, result)
        if self.drafts and self.depth == 1:
            drafts = [self._tokens(self.random.randint(0, self.drafts)) for _ in names]
            self.scheduler.update_draft_token_ids(outputs.DraftTokenIds(names, drafts))

    def drain(self):
        for _ in range(20_000):
            if not (self.scheduler.has_requests() or self.jobs):
                break
            self.step()
        while self.flights:
            self.land()
        assert not self.scheduler.requests, "the scheduler is stuck"

    def run_workload(self):
        for _, wave in itertools.groupby(WORKLOAD, lambda request: request["wave"]):
            for request in wave:
                self.add(
                    request["id"], request["prompt"], request["max_tokens"], cache_salt=request["cache_salt"]
                )
            self.drain()

    def _tokens(self, count):
        return self.random.choices(range(10, 16), k=count)

    def sample(self, output, name):
        drafts = output.scheduled_spec_decode_tokens.get(name)
        if not drafts:
            return self._tokens(1)
        accepted = self.random.randint(0, len(drafts))
        if drafts[0] != -1:
            return drafts[:accepted] + self._tokens(1)
        return self._tokens(accepted + 1 if self.depth > 1 else 1)

    def _transfer(self, meta):
        """Offloading's jobs end some steps after they are given, or at once if the step needs them."""
        if not hasattr(meta, "load_jobs"):
            return None
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata

        self.jobs |= dict.fromkeys(meta.store_jobs) | meta.load_jobs
        done, loaded, lost = OffloadingWorkerMetadata(), set(), set()
        for number, load in list(self.jobs.items()):
            at_once = number in (meta.jobs_to_flush or ()) or getattr(load, "sync", False)
            if at_once or self.random.random() < 0.5:
                del self.jobs[number]
                failed = not at_once and self.random.random() < self.failures
                done.mark_completed(number, success=not failed)
                if load and failed:
                    lost.add(load.req_id)
                if load and not getattr(load, "sync", False):
                    loaded.add(load.req_id)
        return outputs.KVConnectorOutput(
            finished_recving=loaded, failed_recving=lost, kv_connector_worker_meta=done
        )


def offloading(chunks, **extra):
    room = chunks * PAGE * extra.get("blocks_per_chunk", 1)
    return {
        "kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": room, **extra},
    }
