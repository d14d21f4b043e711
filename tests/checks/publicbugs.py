"""Public bug reports, each as a small log of its mechanism, broken or mended."""

import msgspec
from checks.logs import slots

from kvscope.layouts import named_layout

ROWS = {}


def row(kind, report, finding):
    def register(build):
        ROWS[report] = (kind, finding, build)
        return build

    return register


@row("Stream race", "vLLM #31341", "race")
def offload_does_not_wait_for_compute(log, mended):
    log.prefill("a", 0, stream="compute")
    log.alloc("cache", 0, pool="cpu")
    if mended:
        log.fence("compute", "offload")
    log.copy("gpu", slots(0), "cpu", slots(0), stream="offload")


@row("Stream race", "SGLang #22811", "race")
def one_accessor_lacks_the_wait_for_its_layer(log, mended):
    for pool in "index", "index-host":
        log.pool(pool, layers=[0, 1])
    log.prefill("a", 0, pool="index-host")
    log.alloc("a", 0, pool="index")
    for layer in 0, 1:
        log.copy("index-host", slots(0), "index", slots(0), stream="load", layers=[layer])
        log.add("record", stream="load", event=f"layer {layer}")
    for layer in 0, 1:
        if mended:
            log.add("wait", stream="compute", event=f"layer {layer}")
        log.read("a", slots(0), pool="index", stream="compute", layers=[layer])
        log.add("wait", stream="compute", event=f"layer {layer}")  # the ordinary accessor's, which comes next


@row("Stream race", "TRT-LLM #15272", "race")
def device_and_host_slots_share_a_pending_entry(log, mended):
    log.prefill("a", 3)
    log.prefill("b", 3, pool="cpu")
    log.alloc("cache", 0, pool="cpu")
    log.alloc("b", 5)
    log.copy("gpu", slots(3), "cpu", slots(0), stream="offload")
    log.add("record", stream="offload", event="reads gpu 3" if mended else "reads 3")
    log.copy("cpu", slots(3), "gpu", slots(5), stream="onboard")
    log.add("record", stream="onboard", event="reads cpu 3" if mended else "reads 3")
    log.release("a", 3)
    log.alloc("b", 3)
    log.add("wait", stream="onboard", event="reads gpu 3" if mended else "reads 3")
    log.copy("gpu", slots(5), "gpu", slots(3), stream="onboard")


@row("Freed while in flight", "SGLang #35049", "stray-write")
def pages_are_released_while_prefill_still_writes(log, mended):
    log.alloc("a", 0)
    log.add("finish", request="a")
    if mended:
        log.write("a", slots(0))
    log.release("a", 0)
    log.prefill("b", 0)
    if not mended:
        log.write("a", slots(0))
    log.read("b", slots(0))


@row("Freed while in flight", "vLLM #47728", "race")
def a_window_block_is_released_when_scheduled(log, mended):
    log.prefill("b", 0, pool="cpu")
    log.prefill("a", 0, 1, stream="compute")
    log.read("a", slots(0, 1), stream="compute")
    if mended:
        log.add("sync", stream="compute")
    log.release("a", 0)
    log.alloc("b", 0)
    log.copy("cpu", slots(0), "gpu", slots(0), stream="load")


@row("Freed while in flight", "Mooncake #3996", "use-after-free")
def a_get_outlives_its_lease(log, mended):
    log.prefill("a", 0, pool="cpu")
    log.hold("lease", 0, pool="cpu")
    log.release("a", 0, pool="cpu")
    log.release("lease", 0, pool="cpu")
    log.alloc("a", 0)
    if mended:  # the get fails, and the request computes the block itself
        log.write("a", slots(0))
    else:
        log.copy("cpu", slots(0), "gpu", slots(0))
    log.read("a", slots(0))


@row("Refcount / accounting", "LMCache #3884", "leak")
def retrieve_keeps_its_pin(log, mended):
    log.alloc("cache", 0, pool="cpu")
    log.hold("retrieve", 0, pool="cpu")
    log.alloc("a", 0)
    log.copy("cpu", slots(0), "gpu", slots(0))
    if mended:
        log.release("retrieve", 0, pool="cpu")
    log.release("a", 0)
    log.add("end")


@row("Refcount / accounting", "vLLM #46289", "leak")
def release_waits_for_a_peer_that_aborted(log, mended):
    log.alloc("a", 0, 1)
    log.add("finish", request="a", reason="abort")
    if mended:
        log.release("a", 0, 1)
    log.add("end")


def hit(log, key, first, second):
    """Two requests with the same tokens, in an engine whose cache key for each is `key` of it."""
    for name, fields in ("first", first), ("second", second):
        log.request(name, [1, 2, 3, 4], **fields)
    log.prefill("first", 0, 1)
    if key(first) == key(second):
        log.hold("second", 0, 1)
        log.read("second", slots(0, 1))
    else:
        log.prefill("second", 2, 3)
        log.read("second", slots(2, 3))


@row("Cache key / identity", "vLLM #30931", "foreign-read")
def adapters_are_keyed_by_name(log, mended):
    adapters = [{"identity": {"adapter": "sql", "weights": weights}} for weights in ("v1", "v2")]
    hit(log, lambda request: request["identity"]["weights" if mended else "adapter"], *adapters)


@row("Cache key / identity", "LMCache #4086", "foreign-read")
def image_hashes_are_cut_to_16_bits(log, mended):
    images = [{"spans": [[2, image]]} for image in (0x1BEEF, 0x2BEEF)]
    hit(log, lambda request: request["spans"][0][1] & (-1 if mended else 0xFFFF), *images)


def layout(name):
    sizes = {"layers": 1, "blocks": 8, "block_size": 2, "heads": 4, "head_dim": 8}
    return msgspec.to_builtins(named_layout(name, dtype="float16", **sizes))


@row("Layout / stride", "vLLM #49012", "layout-mismatch")
def a_kernel_assumes_token_major(log, mended):
    log.pool("fp4", layout=layout("HND"), heads=[0, 1, 2, 3])
    log.prefill("a", 0, pool="fp4", layout=layout("HND" if mended else "NHD"))


@row("Layout / stride", "LMCache #5010", "layout-mismatch")
def indexer_tensors_pass_for_attention_layers(log, mended):
    log.pool("indexer", layout="indexer-fp8")
    log.pool("indexer-host", layout="indexer-fp8")
    log.prefill("a", 0, pool="indexer")
    log.alloc("cache", 0, pool="indexer-host")
    log.copy("indexer", slots(0), "indexer-host", slots(0), src_layout="indexer-fp8" if mended else "MLA")


@row("TP head resharding", "SGLang #23744", "foreign-read")
def ranks_take_heads_by_remainder(log, mended):
    log.pool("prefill", heads=[0, 1])
    log.prefill("a", 0, pool="prefill")
    log.add("record", event="ready")
    for rank in range(4):
        log.add("sync", event="ready", rank=rank)
        log.pool(f"decode {rank}", heads=[rank // 2])
        log.alloc("a", 0, pool=f"decode {rank}")
        head = rank // 2 if mended else rank % 2
        log.copy("prefill", slots(0), f"decode {rank}", slots(0), src_heads=[head], rank=rank, at="conn.py:1")
        log.read("a", slots(0), pool=f"decode {rank}", rank=rank, at="attention.py:1")


@row("Integer overflow", "vLLM #1514", "out-of-bounds")
def signed_offsets_wrap(log, mended):
    block, stride = 600_000, 2048  # elements a slot
    log.pool("big", blocks=1_000_000)
    log.alloc("a", block, pool="big")
    offsets = [slot * stride if mended else (slot * stride + 2**31) % 2**32 - 2**31 for slot in slots(block)]
    log.write("a", [offset // stride for offset in offsets], pool="big")
    log.read("a", slots(block), pool="big")


@row("Integer overflow", "vLLM #35275", "corrupt-bytes")
def an_unsigned_offset_wraps_inside_the_kernel(log, mended):
    log.pool("state", blocks=5000, block_size=1, digest="kvscope-1")
    log.alloc("a", 4097, pool="state")
    log.write("a", [4097], 3, pool="state", digests=[1 << 40])
    log.read("a", [4097], 3, pool="state", digests=[1 << 40 if mended else 0])


@row("Padding / dummy rows", "vLLM #43810", "stray-write")
def the_pad_marker_indexes_from_the_end(log, mended):
    log.prefill("a", 7)
    log.write(None, [-1 if mended else range(16)[-1]])
    log.read("a", slots(7))


@row("Padding / dummy rows", "vLLM #56734", "stray-write")
def a_dummy_batch_uses_a_leftover_table_row(log, mended):
    log.prefill("a", 2)
    log.add("table", pool="gpu", request="a", row=0, start=0, blocks=[2])
    log.hold("cache", 2)
    log.release("a", 2)
    if mended:
        log.add("table", pool="gpu", request="a", row=0, start=0, blocks=[-1])
    log.add("write", pool="gpu", request=None, row=0, start=0, length=1)


@row("Stale / NaN read", "vLLM #47574", "unwritten-read")
def a_kernel_reads_the_unwritten_tail_of_a_reused_page(log, mended):
    log.prefill("b", 0)
    log.release("b", 0)
    log.alloc("a", 0)
    log.write("a", [0])
    log.read("a", [0] if mended else [0, 1])


@row("Stale / NaN read", "vLLM #32118", "unwritten-read")
def a_one_token_prompt_is_taken_for_a_decode(log, mended):
    log.pool("state", block_size=1)
    log.alloc("b", 0, pool="state")
    log.write("b", [0], 3, pool="state")
    log.release("b", 0, pool="state")
    log.alloc("a", 0, pool="state")
    if not mended:  # a decode starts from the state in its slot; a prefill from zero
        log.read("a", [0], pool="state")
    log.write("a", [0], pool="state")


@row("False hit", "Dynamo #15079", "unwritten-read")
def a_failed_copy_counts_as_done(log, mended):
    log.prefill("a", 0, pool="cpu")
    log.prefill("b", 0)
    log.release("b", 0)
    log.alloc("a", 0)
    if mended:  # the failure is seen, and the copy is tried again
        log.copy("cpu", slots(0), "gpu", slots(0))
    log.read("a", slots(0))


@row("Side state lost", "SGLang #30393", "unwritten-read")
def only_the_target_models_pool_is_restored(log, mended):
    log.pool("draft")
    log.pool("draft-host")
    for host, device in ("cpu", "gpu"), ("draft-host", "draft"):
        log.prefill("a", 0, pool=host)
        log.alloc("a", 0, pool=device)
        if mended or device == "gpu":
            log.copy(host, slots(0), device, slots(0))
        log.read("a", slots(0), pool=device)


@row("Rank divergence", "SGLang #29258", "rank-divergence")
def one_budget_gives_stages_different_capacities(log, mended):
    capacities = [4000 // layers for layers in (20, 21)]
    for used in 100, 195:
        for rank, capacity in enumerate(capacities):
            log.decide(rank, "evict", max(0, used - (min(capacities) if mended else capacity)))


@row("Rank divergence", "SGLang #26923", "rank-divergence")
def one_rank_skips_a_collective(log, mended):
    log.add("group", group="all", ranks=[0, 1])
    for rank, copy_done in enumerate([True, False]):
        log.decide(rank, "batch", ["a"])
        if mended or copy_done:
            log.decide(rank, "all-reduce", "prefetch")
    log.add("end")


@row("Window boundary", "transformers #47708", "foreign-read")
def the_ring_starts_as_if_it_were_full(log, mended):
    log.pool("ring", block_size=4)
    log.alloc("a", 0, pool="ring")
    log.write("a", [0, 1, 2], pool="ring")
    first = 0 if mended else 1  # right only once the ring has wrapped
    log.read("a", [(first + position) % 3 for position in range(3)], pool="ring")


@row("Speculative decode", "vLLM #16370", "length-mismatch")
def no_slots_are_reserved_for_drafts(log, mended):
    log.prefill("a", 0, 1)
    log.add("append", request="a", tokens=[9, 9])
    if mended:
        log.alloc("a", 2)
    log.add("table", pool="gpu", request="a", start=0, blocks=[0, 1, 2] if mended else [0, 1])
    log.add("write", pool="gpu", request="a", start=4, length=2)
    log.add("read", pool="gpu", request="a", start=0, length=6)


@row("Speculative decode", "transformers #48280", "length-mismatch")
def a_window_returns_more_keys_than_the_mask_has(log, mended):
    log.prefill("a", 0, 1)
    start = 1 if mended else 0
    log.read("a", slots(0, 1)[start:], start, count=3)


@row("Position / index arithmetic", "llama.cpp #3835", "foreign-read")
def a_second_shift_replaces_the_first(log, mended):
    log.prefill("a", 0, 1)
    log.request("shifted", [3, 4])
    log.hold("shifted", 1)
    log.release("a", 0, 1)
    deltas = [-1, -1]
    # Rotating keys in place rewrites them, for the positions that the rotation leads to.
    log.write("shifted", slots(1), 2 + (sum(deltas) if mended else deltas[-1]))
    log.read("shifted", slots(1))
