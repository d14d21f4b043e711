"""SGLang's radix cache and publisher, with the keys of EAGLE: pairs of tokens."""

from array import array

import sglang_setup  # noqa: F401
import torch
from publisher_common import BLOCK_SIZE, BLOCKS, run
from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey

allocator = PagedTokenToKVPoolAllocator(BLOCKS * BLOCK_SIZE, BLOCK_SIZE, torch.float16, "cpu", None, False)
cache = RadixCache(
    CacheInitParams(
        disable=False,
        req_to_token_pool=None,
        token_to_kv_pool_allocator=allocator,
        page_size=BLOCK_SIZE,
        enable_kv_cache_events=True,
        is_eagle=True,
    )
)


def serve(prompt, salt):
    if (lacking := len(prompt) - allocator.available_size()) > 0:
        cache.evict(EvictParams(num_tokens=lacking))
    slots = allocator.alloc(len(prompt))
    result = cache.insert(InsertParams(key=RadixKey(array("q", [*prompt, 0]), cache_salt=salt), value=slots))
    allocator.free(slots[: result.prefix_len])
    return cache.take_events()


run(kv_events, serve, lambda: BLOCKS - allocator.available_size() // BLOCK_SIZE)
