import pytest
import torch
from checkpoints import make_checkpoint
from models.dense import SMOLLM, Sequence, load, run_stages
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

TOKENS = torch.randint(128, (48,), generator=torch.Generator().manual_seed(0)).tolist()
SHORT = {"original_max_position_embeddings": 32, "factor": 8.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


CONFIGS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "head-dim": ("llama", {"head_dim": 24, "num_key_value_heads": 4, "rms_norm_eps": 0.01}),
    "llama3-rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear-rope": ("llama", rope("linear", factor=4.0)),
    "packed-on-cpu": ("llama", {"intermediate_size": 2048, "vocab_size": 2048, "mlp_bias": True}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen2-window": ("qwen2", SLIDING),
    "qwen2-window-off": ("qwen2", SLIDING | {"use_sliding_window": False}),
    "qwen2-yarn": ("qwen2", rope("yarn", **SHORT)),
    "qwen3": ("qwen3", {}),
    "qwen3-biases-window": ("qwen3", {"attention_bias": True, **SLIDING}),
}


@torch.inference_mode()
def logits(oracle, tokens=TOKENS):
    return oracle(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("config", CONFIGS)
def test_prefill_and_decode_equal_transformers(tmp_path, config, device):
    family, overrides = CONFIGS[config]
    oracle = make_checkpoint(tmp_path, family, **overrides)
    sequence = Sequence(load(tmp_path, device=device).network, len(TOKENS))
    chunks = [TOKENS[:30], TOKENS[30:44], TOKENS[44:47], TOKENS[47:]]
    ours = torch.cat([sequence.feed(chunk) for chunk in chunks])
    assert_close(ours.cpu(), logits(oracle), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.03), (torch.bfloat16, 0.25)])
def test_half_precision_stays_near_float32(tmp_path, dtype, tolerance):
    oracle = make_checkpoint(tmp_path, "qwen3", attention_bias=True, **rope("yarn", **SHORT))
    ours = Sequence(load(tmp_path, dtype).network, len(TOKENS)).feed(TOKENS)
    assert_close(ours, logits(oracle), atol=tolerance, rtol=0)


def test_random_checkpoints_depend_on_distant_context(tmp_path):
    oracle = make_checkpoint(tmp_path, "llama")
    changed = logits(oracle, TOKENS[8:16] + TOKENS[8:])
    assert (changed.argmax(1) != logits(oracle).argmax(1))[16:].sum() >= 8


def step(network, work, tokens, out):
    """A pass whose attention hands each query on, which is enough to reach every buffer."""
    positions = torch.arange(len(tokens), device=tokens.device)
    rows = positions[: len(out)]
    run_stages(network, work, tokens, positions, rows, out, lambda _: work.attended.copy_(work.query))


@pytest.mark.parametrize("rows", [0, 3])
def test_a_workspace_keeps_nothing_between_passes(tmp_path, rows):
    make_checkpoint(tmp_path, "qwen3", vocab_size=2048)
    network = load(tmp_path).network
    used, tokens = network.workspace(5), torch.tensor(TOKENS[:5])
    for buffer in vars(used).values():
        buffer.fill_(torch.nan)
    addresses = {name: buffer.data_ptr() for name, buffer in vars(used).items()}
    expected, out = torch.zeros(rows, 2048), torch.ones(rows, 2048)
    with torch.inference_mode():
        step(network, network.workspace(5), tokens, expected)
        step(network, used, tokens.flip(0), out)
        step(network, used, tokens, out)
    assert torch.equal(out, expected)
    assert {name: buffer.data_ptr() for name, buffer in vars(used).items()} == addresses


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_stages_never_read_values_on_the_host(tmp_path, dtype):
    # Meta tensors have no values, and do not mix with host ones: either would break a graph capture.
    make_checkpoint(tmp_path, "qwen3", attention_bias=True)
    network = load(tmp_path, dtype, "meta").network
    work = network.workspace(5)
    step(network, work, torch.tensor(TOKENS[:5], device="meta"), torch.empty(2, 128, device="meta"))
    assert all(buffer.is_meta for buffer in vars(work).values())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.inference_mode()
def test_a_captured_graph_follows_its_inputs(dtype):
    network = load(None, dtype, "cuda").network
    work, tokens = network.workspace(5), torch.tensor(TOKENS[:5], device="cuda")
    expected, out = torch.empty(2, 3, network.vocab_size, device="cuda")
    step(network, work, tokens + 1, expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(network, work, tokens, out)
    tokens += 1
    graph.replay()
    assert_close(out, expected)


@pytest.mark.full
def test_smollm_equals_transformers():
    model = load(SMOLLM)
    oracle = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    prompt = model.tokenizer.encode([{"role": "user", "content": "What is the capital of France?"}])
    assert_close(Sequence(model.network, 64).feed(prompt), logits(oracle, prompt), atol=1e-3, rtol=0)
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    assert Sequence(model.network, 96).complete(prompt, 24, model.stop_tokens) == expected.tolist()
    assert expected[-1].item() in model.stop_tokens
