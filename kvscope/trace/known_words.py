"""The words that an export may keep. A name made only of these tells nothing of a user or a client."""

_FIELD = """
abort accelerator acks activation adapter adopt agreed allocator api async attention attn aux back backend
backup base batch batched batches batching bf bfloat blocks buffer builtin cache cached caches caching
capacity chunk chunked client comm common complete compute config connector consumed contents context
controller coordinator copies copy core cpu cross cuda data dead decode default delay demo device digests
direct disk dma done dp draft drafts driver dsa embeddings embeds engine eos ep error eviction evictions
example exception executor external extra fail failed fetch fill first flash flashinfer float flush fn fnuz
forward fp full fused gather gemm gpu graph graphs hand handoff hi hicache hidden hiradix hit hits hybrid
ignore impl incomplete index indexer init int invalid io ipynb kernel kernels key keys kv kvscope latency
latent launch layers layouts leaks length line llm lmcache load loader loads local lock log lookup lora lru
main mamba manager max media mem memory message miss mixin mixins mla model models mooncake move moved mover
nccl net network nixl nodes num observed offload offloading onboard ops options order orphan output over
packed page paged pages parallel partial parts peer pin pinned pipeline pipelined policy poll pools post pp
preempt prefetch prefetched prefetcher prefill prefix processor ptr pull push py queue radix ready recv
remote removed repetition replaced replay replica req requests reset result reuse ring run runner runtime
salt sampler sampling save scales scatter sched schedule scheduler seed send seq seqs serve served server
session sglang side single size sliding source spec speculative srt stage stages state stop streams swa swap
table tables temperature tensor test tests through tier tiers timeout top torch tp transfer transfers tree
triton trt trtllm type uint unclaimed unified utils value vectorized version vllm watch weights window
worker workers write writer
"""

_LAYOUTS = "bhlnc blhnc blnhc fmt hnd lbhnc lbnhc lhbnc ltd nhd rt td axes dim dims itemsize part stride"

_FINDINGS = """
a after again against agreed ahead all alloc allocated already also an and another are at axis bad be been
before behind beyond block bounds but by byte bytes cached can cannot cause change changed changes checked
cleared comes content copied corrupt could cut decide decision decisions did differ digests divergence does
dtype earlier element end event events evict evicted files filled find finished flat flight following for
foreign found free freed from get go goes group had harmless has hash have head heads held hold holds host
id identities identity ids if in instead is it its itself kept kind known lacks lands last later layer
layout leak leaves left let lies loaded many match may meant mismatch missing more must name nan neither
never new no node none nor not nothing of off on one only or other out outside overwrite overwritten own
padding parted partly path permuted place pool position positions private put race raised rank ranks read
reader reads record recorded refcount reference release released releases request right rolled row rows
scrambled seen shared shifted shown since sink sizes slot slots so sooner span spans stale step steps still
storage store stray stream strides such sync take taken takes tell than that the their there they this those
though to token tokens too took trace two under until unwritten use values wait was were where which while
whose with withheld writes written yet zero
"""
"""Those of the checks' own sentences. A test holds this list to their source."""

KNOWN_WORDS = frozenset(f"{_FIELD} {_LAYOUTS} {_FINDINGS}".split())
