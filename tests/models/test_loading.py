import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
from checkpoints import make_checkpoint
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from models.dense import Sequence, load
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM

from kvscope.engine.models import checkpoint

COMMIT = "0123456789" * 4
QUERY = "model.layers.1.self_attn.q_proj"


@pytest.fixture
def folder(tmp_path):
    make_checkpoint(tmp_path / "model", "llama")
    return tmp_path / "model"


@pytest.fixture
def sharded(tmp_path):
    make_checkpoint(tmp_path / "model", "llama").save_pretrained(tmp_path / "shards", max_shard_size="60KB")
    return tmp_path / "shards"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty hub cache, with the hub out of reach. Returns where it would keep acme/tiny."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache" / "models--acme--tiny"


@pytest.fixture
def hub(cache, folder, monkeypatch):
    """Serves `folder` as acme/tiny, lists what was `fetched`, and raises `absent` for other files."""
    hub = SimpleNamespace(fetched=[], absent=http_error(RemoteEntryNotFoundError, 404))

    def download(repo, filename, revision):
        if repo != "acme/tiny":
            raise http_error(RepositoryNotFoundError, 404)
        if not (folder / filename).exists():
            raise hub.absent
        hub.fetched.append(filename)
        return str(folder / filename)

    monkeypatch.setattr(checkpoint, "hf_hub_download", download)
    return hub


def http_error(kind, status):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    return kind(str(status), response=response)


def failed_request(status):
    error = LocalEntryNotFoundError("not in the cache")
    error.__cause__ = http_error(HfHubHTTPError, status)
    return error


def logits(name):
    return Sequence(load(name).network, 8).feed([3, 1, 4, 1, 5])


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, changes):
    """A change to None removes the weight."""
    file = folder / "model.safetensors"
    weights = load_file(file) | changes
    save_file({name: weight.clone() for name, weight in weights.items() if weight is not None}, file)


def test_shards_load_as_one_file_does(sharded, folder):
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert torch.equal(logits(sharded), logits(folder))


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ValueError, match=f"has no {shard.name}"):
        load(sharded)


@pytest.mark.parametrize("changes", [{}, {"model.embed_tokens.weight": None}, {"lm_head.weight": None}])
def test_a_tied_table_is_read_as_transformers_reads_it(folder, changes):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, changes)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[3, 1, 4, 1, 5]])).logits[0]
    torch.testing.assert_close(logits(folder), expected, atol=5e-5, rtol=0)


def test_old_spellings_load(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
    make_checkpoint(tmp_path, "llama", rope_parameters=rope)
    expected = logits(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    edit_weights(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert torch.equal(logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("generation", "stops"), [([7, 9], {7, 9}), (0, {0}), (None, set()), ("absent", {5})]
)
def test_stop_tokens_are_those_of_generate(folder, generation, stops):
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=generation)
    if generation == "absent":
        (folder / "generation_config.json").unlink()
    theirs = AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id
    assert load(folder).stop_tokens == stops == set([theirs] if isinstance(theirs, int) else theirs or [])


def test_the_name_loads_again_from_elsewhere(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    name = load("model").name
    monkeypatch.chdir(folder)
    assert load(name).name == name == str(folder)
    assert load(load().name).name == "builtin"


def test_a_loaded_model_outlives_its_files(folder):
    network, expected = load(folder).network, logits(folder)
    file = folder / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert torch.equal(Sequence(network, 8).feed([3, 1, 4, 1, 5]), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2'; supported are llama, qwen2, qwen3"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "architecture is 'custom'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_act": "gelu"}, "activation is 'gelu'"),
        ({"is_causal": False}, "not causal"),
        ({"num_key_value_heads": 3}, "4 heads do not divide among its 3 KV heads"),
        ({"hidden_size": "wide"}, "config.json is invalid"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope type is 'dynamic'"),
        (
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}},
            "turns 8 of a head's 16 channels",
        ),
        (
            {"model_type": "qwen2", "architectures": None, "layer_types": ["chunked_attention"] * 2},
            "layers of type 'chunked_attention'",
        ),
    ],
)
def test_an_unsupported_config_is_refused_before_its_weights_are_fetched(folder, hub, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=f"(?s)cannot load the model 'acme/tiny': .*{message}"):
        load("acme/tiny")
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.weight": None}, f"{QUERY}.weight is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({f"{QUERY}.bias": torch.ones(64)}, f"unexpected weights, such as {QUERY}.bias"),
        ({f"{QUERY}.weight": torch.ones(32, 64)}, r"shape \(32, 64\); the config says \(64, 64\)"),
        ({f"{QUERY}.weight": torch.ones(64, 64, dtype=torch.int8)}, "stored as I8; quantised"),
        ({f"{QUERY}.weight": torch.ones(64, 64, dtype=torch.float8_e4m3fn)}, "stored as F8_E4M3"),
    ],
)
def test_wrong_weights_are_named(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json is unreadable"),
        ("config.json", "[]", "config.json is not a JSON object"),
        ("model.safetensors", None, "pickled weights are never loaded"),
        ("model.safetensors", "version https://git-lfs", "not a readable safetensors file"),
        ("tokenizer.json", "{}", "tokenizer does not load"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, filename, content, message):
    if content is None:
        (folder / filename).rename(folder / "pytorch_model.bin")
    else:
        (folder / filename).write_text(content)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["./nowhere", "/no/such/folder", Path("acme/tiny"), "", "acme/typo"])
def test_a_missing_model_is_named(hub, name):
    with pytest.raises(ValueError, match=f"cannot load the model '{name}': there is no such folder"):
        load(name)
    assert hub.fetched == []


def test_a_model_object_is_refused():
    with pytest.raises(ValueError, match="a hub id or a folder, not as Linear"):
        load(torch.nn.Linear(1, 1))


def test_a_hub_model_is_fetched(folder, hub):
    assert torch.equal(logits("acme/tiny"), logits(folder))
    assert hub.fetched == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_may_answer_plainly_for_files_that_it_lacks(folder, hub, status):
    hub.absent = failed_request(status)
    assert torch.equal(logits("acme/tiny"), logits(folder))


def test_an_outage_is_not_taken_for_a_model_without_a_tokenizer(hub):
    hub.absent = failed_request(503)
    with pytest.raises(ValueError, match="the hub is out of reach"):
        load("acme/tiny")


def fill(cache, folder):
    shutil.copytree(folder, cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)


def test_a_model_seen_before_asks_the_hub_nothing(cache, folder, hub):
    Tokenizer(WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    fill(cache, folder)
    hub.absent = AssertionError("asked the hub")
    assert load("acme/tiny").tokenizer.encode("a") == [0]
    assert hub.fetched == []


def test_a_cached_model_loads_offline(cache, sharded):
    with pytest.raises(ValueError, match=r"the hub is out of reach, and its cache has no config\.json"):
        load("acme/tiny")
    fill(cache, sharded)
    assert load("acme/tiny").name == "acme/tiny"
    assert torch.equal(logits("acme/tiny"), logits(sharded))


def test_loading_changes_no_global_state(folder):
    def state():
        settings = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
        return settings, torch.get_rng_state().tolist()

    before = state()
    load(folder, torch.bfloat16)
    load()
    assert state() == before


def test_the_builtin_model_needs_no_transformers():
    code = (
        "import sys, torch; from kvscope.engine.models import load_model;"
        "load_model(None, torch.device('cpu'), torch.float32);"
        "print({'transformers', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
