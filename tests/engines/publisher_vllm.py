"""vLLM's block pool and publisher. Nothing is looked up, so equal blocks are cached twice."""

from publisher_common import BLOCK_SIZE, BLOCKS, run
from vllm.distributed import kv_events
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request

init_none_hash(sha256)
hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
pool = BlockPool(BLOCKS, enable_caching=True, hash_block_size=BLOCK_SIZE, enable_kv_cache_events=True)


def serve(prompt, salt):
    request = Request("r", prompt, SamplingParams(max_tokens=1), None, cache_salt=salt, block_hasher=hasher)
    blocks = pool.get_new_blocks(len(prompt) // BLOCK_SIZE)
    pool.cache_full_blocks(request, blocks, 0, len(blocks), BLOCK_SIZE, 0)
    pool.free_blocks(reversed(blocks))
    return pool.take_events()


run(kv_events, serve, lambda: sum(block.block_hash is not None for block in pool.blocks))
