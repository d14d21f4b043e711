"""Changes to a running scheduler: bugs to be found, and conditions that a CPU does not give by itself."""

import os
import random
import signal
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.managers import scheduler as scheduling
from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvscope.adapters import sglang as adapter
from kvscope.adapters.sglang import backlog, batches, requests

INPUTS = {
    "input_embeds": [[0.5] * 32] * 50,
    "positional_embed_overrides": PositionalEmbeds(torch.ones(1, 32), [20]),
    "token_type_ids": [0] * 20 + [1] * 30,
    "multi_item_delimiter_indices": [20, 30],
    "bidir_prefix_len": 20,
    "decision_layout": [20, 15, 15],
}
"""Fields that change KV, each with a value for a prompt of 50 tokens."""


def retractions(scheduler):
    scheduling.TEST_RETRACT, scheduling.TEST_RETRACT_INTERVAL = True, 7


def eager_prefetch(scheduler):
    cache = scheduler.tree_cache
    cache.prefetch_threshold = cache.cache_controller.prefetch_threshold = 16
    cache.cache_controller.storage_host_pool.pin_memory = False
    cache.prefetch_stop_policy = "wait_complete"


def unseen_decode(scheduler):
    """Decode batches pass as speculative ones do."""
    batches._plain = lambda batch: not batch.forward_mode.is_decode()
    batches._kind = lambda batch: "Speculative"


def wrong_load(scheduler):
    """Pages come back from the host in the wrong order."""
    core = scheduler.tree_cache.tree_core
    build = core.build_load_back_spec

    def rolled(*args, **kwargs):
        transfer, others = build(*args, **kwargs)
        transfer.host_indices = transfer.host_indices.roll(16)
        return transfer, others

    core.build_load_back_spec = rolled


def slow_copies(scheduler):
    """As on a GPU: a tensor's values reach the host some time after they are asked for."""
    rng = random.Random(0)

    def fetch(tensor):
        ready = scheduler.forward_ct + rng.randrange(3)

        def synchronize():
            assert scheduler.gracefully_exit or scheduler.is_fully_idle(), "a hook waited for the device"

        return tensor.clone(), SimpleNamespace(
            query=lambda: scheduler.forward_ct >= ready, synchronize=synchronize
        )

    backlog.fetch = fetch


def wrong_hit(scheduler):
    """The last slot of one request's hit is its neighbour's."""
    indices = scheduler.tree_cache.prefix_device_indices

    def shifted(req):
        slots = indices(req).clone()
        if len(slots) > 1 and req.rid == "r12":
            slots[-1] = slots[-2]
        return slots

    scheduler.tree_cache.prefix_device_indices = shifted


def ignored_identity(scheduler):
    """The keys lose the salt, and one request's adapter."""
    create = scheduler._create_generation_req

    def unsalted(*args, **kwargs):
        req = create(*args, **kwargs)
        req.cache_salt = None
        req.lora_id = "french" if req.rid == "r05" else None
        return req

    scheduler._create_generation_req = unsalted


def kept_lock(scheduler):
    release = scheduler.tree_cache.on_release

    def leaky(req, **kwargs):
        if req.rid == "r23":
            scheduler.tree_cache.lock(req.last_node)
        release(req, **kwargs)

    scheduler.tree_cache.on_release = leaky
    scheduler.on_idle = lambda *args: None  # its own check would raise


def crash(scheduler):
    def forward(*args, **kwargs):
        raise MemoryError("out of memory")

    scheduler.tp_worker.model_runner.forward = forward


def crash_outside_a_batch(scheduler):
    create = scheduler._create_generation_req

    def failing(message, *args, **kwargs):
        return 1 / 0 if message.rid == "r1" else create(message, *args, **kwargs)

    scheduler._create_generation_req = failing


def stop_when_idle(scheduler, number):
    """The server is stopped by a signal as it falls asleep, after its last request."""

    def sleep():
        if scheduler.forward_ct:
            os.kill(os.getpid(), number)

    scheduler.idle_sleeper = SimpleNamespace(maybe_sleep=sleep)


def killed(scheduler):
    """No copy is ever done when it is polled, so only a wait brings the events to the recording."""
    late = SimpleNamespace(query=lambda: False, synchronize=lambda: None)
    backlog.fetch = lambda tensor: (tensor.clone(), late)
    stop_when_idle(scheduler, signal.SIGKILL)


def interrupted(scheduler):
    stop_when_idle(scheduler, signal.SIGINT)


def draft_model(scheduler):
    """Only kvscope sees the draft model, which cannot run on a CPU."""
    attach = adapter.attach

    def attach_with_draft(*args):
        with patch.multiple(scheduler, draft_worker=object(), spec_algorithm=SpeculativeAlgorithm.EAGLE):
            attach(*args)

    adapter.attach = attach_with_draft


def shared_across_inputs(scheduler):
    """A request named "b+FIELD" has that field, and its key and its model get only its tokens."""
    create, inputs = scheduler._create_generation_req, {}

    def plain(message, *args, **kwargs):
        req = create(message, *args, **kwargs)
        if field := message.rid.partition("+")[2]:
            inputs[req] = field, INPUTS[field]
        return req

    def of_req(name, req, real=requests.of_req):
        with patch.object(req, *inputs[req]) if req in inputs else nullcontext():
            return real(name, req)

    scheduler._create_generation_req, requests.of_req = plain, of_req


def drift(scheduler):
    """The second stage drops its cache when the first does not."""
    if get_parallel().pp_rank:
        create = scheduler._create_generation_req

        def dropping(message, *args, **kwargs):
            if message.rid == "r1":
                scheduler.tree_cache.evict(EvictParams(512))
            return create(message, *args, **kwargs)

        scheduler._create_generation_req = dropping
