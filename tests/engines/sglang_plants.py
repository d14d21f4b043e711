"""Changes to a running scheduler: bugs to be found, and conditions that a CPU does not give by itself."""

import random
from types import SimpleNamespace

from sglang.srt.managers import scheduler as scheduling
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.runtime_context import get_parallel

from kvscope.adapters.sglang import backlog, batches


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
            assert scheduler.gracefully_exit, "a hook waited for the device"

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


def drift(scheduler):
    """The second stage drops its cache when the first does not."""
    if get_parallel().pp_rank:
        create = scheduler._create_generation_req

        def dropping(message, *args, **kwargs):
            if message.rid == "r1":
                scheduler.tree_cache.evict(EvictParams(512))
            return create(message, *args, **kwargs)

        scheduler._create_generation_req = dropping
