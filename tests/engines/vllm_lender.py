"""A connector that kvscope does not model. It claims to have one more block of every prompt."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Lender(KVConnectorBase_V1):
    """It also pins a finished request's blocks for a step, as one that saves them would."""

    pinned = ()

    def bind_kv_cache_manager(self, manager):
        self.pool = manager.block_pool

    def bind_gpu_block_pool(self, pool):  # in 0.25.1
        self.pool = pool

    def request_finished(self, request, block_ids):
        self.pool.touch([self.pool.blocks[block] for block in block_ids])
        self.pinned = (*self.pinned, *block_ids)
        return False, None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        size = self._vllm_config.cache_config.block_size
        return size * (num_computed_tokens + size < request.num_tokens), False

    def build_connector_meta(self, scheduler_output):
        self.pool.free_blocks(self.pool.blocks[block] for block in self.pinned)
        self.pinned = ()
        return KVConnectorMetadata()

    def _nothing(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
