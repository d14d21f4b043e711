"""Torch in place of vLLM 0.36.0's compiled CPU ops, which its wheel lacks. Greedy, with no drafts."""

import torch
from torch.nn import functional
from vllm import _cpu_ops
from vllm.model_executor.layers import utils
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 384,
    "block_size": 32,
    "kv_cache_memory_bytes": 1 << 28,
    # By its short name, vLLM would swap it in a server.
    "distributed_executor_backend": "vllm.v1.executor.uniproc_executor.UniProcExecutor",
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
SMALL = {"num_gpu_blocks_override": 17, "max_num_seqs": 4, "max_num_batched_tokens": 256}


def _tokens(rows, bounds):
    """For each token of a batch: its request's row in the runner's state, and its place in its chunk."""
    bounds = bounds[: len(rows) + 1].long()
    counts = bounds.diff()
    owners = rows.long().repeat_interleave(counts)
    return owners, torch.arange(len(owners)) - bounds[:-1].repeat_interleave(counts)


class Ops:
    def gather_block_table_cpu(tables, output, rows, *_):
        output[: len(rows)] = tables[rows.long()]

    def compute_slot_mapping_cpu(tables, slots, rows, bounds, positions, size, enabled, padding):
        owners, _ = _tokens(rows, bounds)
        own = positions[: len(owners)].long()
        slots[:] = padding
        if enabled:
            slots[: len(owners)] = tables[owners, own // size] * size + own % size

    def prepare_prefill_inputs_cpu(inputs, _, rows, bounds, tokens, prefill, computed):
        owners, places = _tokens(rows, bounds)
        inputs[: len(owners)] = tokens[owners, computed[owners] + places]

    def prepare_pos_seq_lens_cpu(rows, bounds, computed, positions, lengths):
        owners, places = _tokens(rows, bounds)
        positions[: len(owners)] = computed[owners] + places
        lengths[:] = 0
        lengths[: len(rows)] = computed[rows.long()] + bounds[: len(rows) + 1].diff()

    def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, bounds, lengths, prefill, *_):
        rows, last = rows.long(), bounds[1 : len(rows) + 1].long() - 1
        decoding = lengths[: len(rows)] > prefill[rows]
        inputs[last[decoding]] = sampled.flatten()[rows[decoding]].to(inputs.dtype)
        return last

    def post_update_cpu(rows, computed, last, _, sampled, counts, rejected, bounds, tokens, lengths):
        computed[rows.long()] += bounds[: len(rows) + 1].diff() - rejected
        rows, new = rows.long()[counts > 0], sampled[counts > 0, 0]
        last.view(-1)[rows] = new.to(last.dtype)
        tokens[rows, lengths[rows].long()] = new.to(tokens.dtype)
        lengths[rows] += 1

    def gumbel_sample_cpu(logits, *_):
        return torch.argmax(logits, dim=-1)

    def cpu_attn_get_scheduler_metadata(**_):
        return None

    def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_, **__):
        real, size = slots >= 0, keys.shape[2]
        for pool, rows in (keys, key), (values, value):
            pool[slots[real] // size, :, slots[real] % size] = rows[: len(slots)][real]

    def cpu_attention_with_kv_cache(*, query, key_cache, value_cache, output, scale, block_table, **batch):
        bounds, size = batch["query_start_loc"].tolist(), key_cache.shape[2]
        for table, length, start, stop in zip(
            block_table, batch["seq_lens"].tolist(), bounds, bounds[1:], strict=False
        ):
            positions = torch.arange(length)
            keys, values = (
                pool[table[positions // size], :, positions % size] for pool in (key_cache, value_cache)
            )
            visible = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
            by_head = (rows.transpose(0, 1) for rows in (query[start:stop], keys, values))
            mixed = functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
            output[start:stop] = mixed.transpose(0, 1)


def _plain_linear(layer, remove_weight):
    layer.cpu_linear = functional.linear


def install():
    # On x86, vLLM asks for Triton's CPU back end. Elsewhere it has a runner that calls the ops above.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    utils.dispatch_cpu_unquantized_gemm = _plain_linear
    for name, function in vars(Ops).items():
        if not name.startswith("_"):
            setattr(_cpu_ops, name, function)


def llm(**options):
    from vllm import LLM

    install()
    return LLM(MODEL, **SETTINGS | options)
