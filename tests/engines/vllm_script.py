"""A user's script for `kvscope record`. It leaks a request's blocks, and exits with nothing closed."""

import vllm.plugins
from vllm_rig import Rig

vllm.plugins.load_general_plugins()
rig = Rig()
manager = rig.scheduler.kv_cache_manager.coordinator.single_type_managers[0]
manager.free = manager.pop_blocks_for_free
rig.add("a", list(range(50)))
rig.drain()
