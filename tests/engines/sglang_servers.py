"""Scenarios that run SGLang's real scheduler processes, with a small Llama of random weights, on a CPU."""

import faulthandler
import json
import multiprocessing
import os
import random
from array import array
from collections import deque
from contextlib import contextmanager
from functools import partial
from unittest.mock import MagicMock

import psutil
import sglang.srt.models.registry  # noqa: F401 (slow to import, so do it once, before the forks)
import sglang_plants as plants
import torch
from safetensors.torch import save_file
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.mem_cache.pool_host import common, mha
from sglang.srt.plugins import GENERAL_PLUGINS_GROUP, load_plugins_by_group
from sglang.srt.runtime_context import get_model, get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang_setup import WORKLOAD, sample
from transformers import Gemma2Config, LlamaConfig

import kvscope

CONSTRUCTOR = Scheduler.__init__
SIZES = {"vocab_size": 49152, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
SERVER = {"device": "cpu", "load_format": "dummy", "dtype": "float32", "attention_backend": "torch_native"}
SERVER |= {"skip_tokenizer_init": True, "grammar_backend": "none", "random_seed": 0, "log_level": "error"}
SERVER |= {"page_size": 16, "max_total_tokens": 512, "max_running_requests": 6, "mem_fraction_static": 0.9}
SERVER |= {"nccl_port": 1}  # never used: the ranks meet in a file
HICACHE = {"enable_hierarchical_cache": True, "hicache_ratio": 1.5, "hicache_io_backend": "direct"}
HICACHE |= {"hicache_mem_layout": "layer_first"}


def generate(rid, prompt, tokens, **identity):
    params = SamplingParams(max_new_tokens=tokens, temperature=0, ignore_eos=True)
    params.normalize(None)
    unused = dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"))
    unused |= {"stream": False, "return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0}
    return io_struct.TokenizedGenerateReqInput(
        rid=rid, input_ids=array("q", prompt), sampling_params=params, **unused, **identity
    )


def workload():
    """Each item is what arrives in one turn of the loop. None waits until the server is idle."""
    for wave in sorted({request["wave"] for request in WORKLOAD}):
        requests = [request for request in WORKLOAD if request["wave"] == wave]
        yield [generate(r["id"], r["prompt"], r["max_tokens"], cache_salt=r["cache_salt"]) for r in requests]
        yield None


def shuffled():
    rng = random.Random(0)
    stems = [rng.choices(range(100), k=110) for _ in range(4)]
    for n in range(36):
        prompt = rng.choice(stems)[: rng.randrange(40, 110)] + rng.choices(range(3), k=rng.randrange(20))
        identity = rng.choice([{}, {}, {}, {"cache_salt": "a"}, {"extra_key": "a"}])
        yield [generate(f"r{n}", prompt, rng.randrange(1, 24), **identity)]
        yield from [[]] * rng.randrange(4)
        if n % 7 == 3:
            yield [io_struct.AbortReq(rid=f"r{n}")]
        if n == 27:
            yield from (None, [io_struct.FlushCacheReqInput()])
    yield None


def brief():
    """Few batches, since each makes the ranks wait for each other. The last two prompts were evicted."""
    for n, first in enumerate([0, 0, 1, 2, 3, 0, 1]):
        yield from ([generate(f"r{n}" if n else "lock", [first] * 100 + [n], 2)], None)


def sessions():
    for name, streaming in ("kept", True), ("plain", False):
        yield [io_struct.OpenSessionReqInput(capacity_of_str_len=999, session_id=name, streaming=streaming)]
        for turn in range(3):
            params = io_struct.SessionParams(id=name, rid=f"{name}-{turn - 1}" if turn else None)
            yield [generate(f"{name}-{turn}", range(37), 5, session_params=params)]
            yield None
        yield from ([io_struct.CloseSessionReqInput(session_id=name)], None)


def lone():
    yield from ([generate("r0", range(100), 2)], None)
    yield from [[]] * 9  # long enough to fall asleep


def inputs(field):
    yield from ([generate("a", range(50), 2)], None, [generate(f"b+{field}", range(50), 2)], None)


def own_inputs():
    """Requests with inputs besides tokens, which SGLang itself keeps apart."""
    for n, field in enumerate(["positional_embed_overrides"] * 2 + ["bidir_prefix_len"] * 2):
        yield from ([generate(f"r{n}", range(50), 1, **{field: plants.INPUTS[field]})], None)
    yield from ([generate("plain", range(50), 2)], None)


def salted(*salts):
    for n, salt in enumerate(salts):
        yield from ([generate(f"r{n}", range(50), 2, cache_salt=salt)], None)


def new_weights(flush):
    yield from ([generate("a", range(50), 2)], None)
    yield [io_struct.BeginWeightUpdateReqInput(), io_struct.EndWeightUpdateReqInput()]
    yield from ([io_struct.FlushCacheReqInput()] * flush, [generate("b", range(50), 2)], None)


def salted_weights():
    """Each version has a salt of its own, so nothing old is read, though nothing is flushed."""
    for version in "12":
        yield [io_struct.BeginWeightUpdateReqInput(), io_struct.EndWeightUpdateReqInput()]
        yield from salted(version, version)


def offloaded_weights():
    """The first prompt is only on the host by the time of the update."""
    for n in range(4):
        yield from ([generate(f"r{n}", [n] * 100, 2)], None)
    yield [io_struct.BeginWeightUpdateReqInput(), io_struct.EndWeightUpdateReqInput()]
    yield from ([generate("again", [0] * 100, 2)], None)


def reloaded(flush):
    yield from ([generate("a", range(50), 2)], None)
    path = get_model().model_path
    save_file({"model.norm.weight": torch.ones(32)}, f"{path}/model.safetensors")
    yield [
        io_struct.UpdateWeightFromDiskReqInput(model_path=path, load_format="safetensors", flush_cache=flush)
    ]
    yield from ([generate("b", range(50), 2)], None)


def copy_with_torch():
    """HiCache's own copies are CUDA kernels."""

    def backup(host, device, host_slots, slots, *_):
        for layer in range(host.layer_num):
            host.k_buffer[layer][host_slots] = device.k_buffer[layer][slots]
            host.v_buffer[layer][host_slots] = device.v_buffer[layer][slots]

    def load(host, device, host_slots, slots, layer, *_, **__):
        device.k_buffer[layer][slots] = host.k_buffer[layer][host_slots]
        device.v_buffer[layer][slots] = host.v_buffer[layer][host_slots]

    common._cuda_host_register = common._cuda_host_unregister = lambda *args, **kwargs: None
    mha.MHATokenToKVPoolHost.backup_from_device_all_layer = backup
    mha.MHATokenToKVPoolHost.load_to_device_per_layer = load
    torch.cpu.Stream.synchronize = lambda stream: None


@contextmanager
def script(scheduler, stem, turns, attach_at, plant, target, barrier):
    """Feed the scheduler in place of a tokenizer's socket, and note what it does."""
    result = {"samples": [], "slots": [], "requests": {}, "stopped": None}
    result["plugins"] = list(load_plugins_by_group(GENERAL_PLUGINS_GROUP))
    result["patched"] = Scheduler.__init__ is not CONSTRUCTOR
    turns, reqs, recordings = deque(turns), [], []
    receiver, create, run = (
        type(scheduler.request_receiver),
        scheduler._create_generation_req,
        scheduler.run_batch,
    )
    pull = receiver._pull_raw_reqs

    def arrivals(receiver):
        if scheduler.gracefully_exit:  # a pipeline's loop does not end by itself
            barrier.wait()
            raise SystemExit(0)
        if attach_at is not None and scheduler.forward_ct >= attach_at and not recordings:
            recordings.append(kvscope.attach(target(scheduler), f"{stem}.kvtrace", key=bytes(16)))
        if get_parallel().pp_rank or get_parallel().tp_rank:
            return pull(receiver)
        if turns and turns[0] is None and not scheduler.is_fully_idle():
            return []
        return turns.popleft() or [] if turns else [io_struct.ShutdownReq()]

    def created(*args, **kwargs):
        reqs.append(create(*args, **kwargs))
        return reqs[-1]

    def running(batch, *args, **kwargs):
        result["slots"].append(batch.out_cache_loc.tolist())
        table, page = scheduler.req_to_token_pool.req_to_token, scheduler.page_size
        pairs = zip(batch.reqs, batch.seq_lens.tolist(), strict=True)
        tables = {req.rid: (table[req.kv.req_pool_idx, :n:page] // page).tolist() for req, n in pairs}
        result["samples"] += [sample(one, scheduler.tree_cache, tables=tables) for one in recordings]
        return run(batch, *args, **kwargs)  # the recording's hook, which is around this, has seen the batch

    receiver._pull_raw_reqs, scheduler._create_generation_req, scheduler.run_batch = (
        arrivals,
        created,
        running,
    )
    if plant:
        plant(scheduler)
    try:
        yield
    finally:
        for req in reqs:
            result["requests"][req.rid] = {"output": list(req.output_ids), "hit": req.cached_tokens}
        for recording in recordings:
            result["stopped"] = recording.stopped
            recording.close()
        with open(f"{stem}.json", "w") as file:
            json.dump(result, file)


def serve(folder, name, turns, attach_at=0, plant=None, target=lambda s: s, config=None, **options):
    """Run a server until its requests are done. Returns each rank's result."""
    home = folder / f"{name}-model"
    (config or LlamaConfig(architectures=["LlamaForCausalLM"], **SIZES)).save_pretrained(home)
    args = ServerArgs(model_path=str(home), **{**SERVER, **options})
    ports, tp_size = PortArgs.init_new(args), options.get("tp_size", 1)
    ranks = range(tp_size * options.get("pp_size", 1))
    stems = [folder / (f"{name}-{rank}" if len(ranks) > 1 else name) for rank in ranks]
    forks = multiprocessing.get_context("fork")
    barrier = forks.Barrier(len(ranks))

    def process(rank):
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{home}/store"
        os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(home / "pages")
        faulthandler.dump_traceback_later(600, exit=True)  # a hang fails, and says where
        loop = Scheduler.run_event_loop

        def scripted(scheduler):
            with script(scheduler, stems[rank], turns(), attach_at, plant, target, barrier):
                loop(scheduler)

        Scheduler.run_event_loop = scripted
        copy_with_torch()
        psutil.Process.parent = MagicMock()  # a scheduler that fails signals its parent
        run_scheduler_process(args, ports, 0, rank % tp_size, rank // tp_size, None, MagicMock())

    processes = [forks.Process(target=process, args=[rank]) for rank in ranks]
    for one in processes:
        one.start()
    for one in processes:
        one.join()
    for stem, one in zip(stems, processes, strict=True):
        saved = stem.with_suffix(".json")
        yield stem.name, {**(json.loads(saved.read_text()) if saved.exists() else {}), "status": one.exitcode}


CHUNKED, SMALL = {"chunked_prefill_size": 32}, {"max_total_tokens": 320}
WINDOW = Gemma2Config(
    architectures=["Gemma2ForCausalLM"], sliding_window=32, hidden_act="gelu_pytorch_tanh", **SIZES
)
SERVERS = {
    "server-unrecorded": (workload, {"attach_at": None}),
    "server": (workload, {}),
    "server-slow-copies": (workload, {"plant": plants.slow_copies}),
    "server-tokens": (shuffled, {"page_size": 1, "disable_overlap_schedule": True, **SMALL}),
    "server-retracts": (shuffled, {"plant": plants.retractions, "enable_mixed_chunk": True, **CHUNKED}),
    "server-late": (shuffled, {"attach_at": 31, **CHUNKED, **HICACHE}),
    "server-cache-only": (shuffled, {"target": lambda scheduler: scheduler.tree_cache, **CHUNKED}),
    "server-write-through": (shuffled, {**SMALL, **HICACHE}),
    "server-write-back": (shuffled, {"hicache_write_policy": "write_back", **SMALL, **HICACHE}),
    "server-storage": (
        shuffled,
        {"hicache_storage_backend": "file", "plant": plants.eager_prefetch, **SMALL, **HICACHE},
    ),
    "server-no-reuse": (shuffled, {"disable_radix_cache": True, **CHUNKED}),
    "server-window": (shuffled, {"config": WINDOW, "swa_full_tokens_ratio": 1.0}),
    "server-sessions": (sessions, {"enable_streaming_session": True}),
    "server-unseen-decode": (shuffled, {"plant": plants.unseen_decode}),
    "server-wrong-hit": (workload, {"plant": plants.wrong_hit}),
    "server-wrong-load": (shuffled, {"plant": plants.wrong_load, **SMALL, **HICACHE}),
    "server-ignored-identity": (workload, {"plant": plants.ignored_identity}),
    "server-kept-lock": (workload, {"plant": plants.kept_lock}),
    "server-crash": (lone, {"plant": plants.crash}),
    "server-crash-outside": (brief, {"plant": plants.crash_outside_a_batch}),
    "server-killed": (lone, {"plant": plants.killed}),
    "server-interrupted": (lone, {"plant": plants.interrupted, "attach_at": None}),
    "server-draft": (lone, {"plant": plants.draft_model}),
    **{
        f"server-{field}": (partial(inputs, field), {"plant": plants.shared_across_inputs})
        for field in plants.INPUTS
    },
    "server-own-inputs": (own_inputs, {}),
    "server-warm": (partial(salted, "ann", "ann", "ann"), {"attach_at": 2}),
    "server-warm-salt": (partial(salted, None, "bob"), {"attach_at": 2, "plant": plants.ignored_identity}),
    "server-weights-sent": (partial(new_weights, False), {}),
    "server-weights-sent-flushed": (partial(new_weights, True), {}),
    "server-weights-read": (partial(reloaded, False), {}),
    "server-weights-read-flushed": (partial(reloaded, True), {}),
    "server-weights-salted": (salted_weights, {}),
    "server-weights-host": (offloaded_weights, {**SMALL, **HICACHE}),
    "stages-drift": (brief, {"pp_size": 2, "plant": plants.drift}),
    "stages": (brief, {"pp_size": 2, "attach_at": None, **SMALL, **HICACHE}),
    "shards": (brief, {"tp_size": 2, **SMALL}),
}
