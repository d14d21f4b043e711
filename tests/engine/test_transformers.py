"""Real checkpoints under memory pressure, against transformers."""

import json
from itertools import groupby
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from checkpoints import make_checkpoint
from models.dense import SMOLLM
from transformers import AutoModelForCausalLM
from workloads import PRESSURES, count_pressures, pressures

import kvscope

WINDOW = {"use_sliding_window": True, "sliding_window": 6}
VARIANTS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen2-some-windows": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen2-all-windows": ("qwen2", WINDOW | {"max_window_layers": 0}),
    "qwen3": ("qwen3", {}),
}


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_small_checkpoints_match_under_pressure(make_engine, tmp_path, variant):
    family, config = VARIANTS[variant]
    model = make_checkpoint(tmp_path, family, **config)
    rng = Random(0)
    stems = [rng.choices(range(128), k=22) for _ in range(3)]
    requests = []
    with make_engine(tmp_path, device_blocks=15, host_blocks=40, max_batch_tokens=13) as engine:
        for _ in range(3):
            prompts = [stem[: rng.randint(9, 22)] + rng.choices(range(128), k=2) for stem in stems * 2]
            requests += engine.generate(prompts, max_tokens=11)
    assert [r.tokens for r in requests] == [greedy(model, r.prompt, 11) for r in requests]
    assert pressures(engine.trace) == set(PRESSURES)
    assert engine.trace.findings == []


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_values_are_the_kv_that_transformers_computes(make_engine, tmp_path, layout):
    model = make_checkpoint(tmp_path, "qwen3")
    engine = make_engine(tmp_path, layout=layout, write_policy="write-through")
    engine.generate(list(range(6)), max_tokens=1)
    request = engine.submit(list(range(10)))
    engine.step()
    engine.step()
    assert request.cached_tokens == 6

    with torch.no_grad():
        cache = model(torch.tensor([request.sequence[:-1]]), use_cache=True).past_key_values
    values = engine.values(request.name)
    for name in ("key", "value"):
        expected = torch.cat([getattr(layer, f"{name}s") for layer in cache.layers])
        found = values[name].transpose("layer", "head", "token", "dim")
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert values.text.values.tolist() == [f" {token}" for token in request.sequence[:-1]]
    assert values.slot.values.tolist() == [request.blocks[p // 4] * 4 + p % 4 for p in range(11)]

    copies = dict(request.path[0].blocks)
    engine.close()
    assert set(copies) == {"device", "host"}
    for pool, block in copies.items():
        np.testing.assert_array_equal(engine.values(block=block, pool=pool).key, values.key[:, :4])


@pytest.mark.full
def test_smollm2_matches_on_the_sample_workload(device):
    workload = json.loads((Path(__file__).parents[1] / "data" / "workload.json").read_text())
    requests = []
    with kvscope.Engine(SMOLLM, device=device, block_size=16, device_blocks=16, host_blocks=128) as engine:
        for _, wave in groupby(workload, lambda item: item["wave"]):
            for item in wave:
                identity = item["cache_salt"] and {"salt": item["cache_salt"]}
                options = {"max_tokens": item["max_tokens"], "ignore_eos": True}
                requests.append(engine.submit(item["prompt"], name=item["id"], identity=identity, **options))
            engine.run()
    print(f"\nSmolLM2 on {device}:", count_pressures(engine.trace))
    assert pressures(engine.trace) == set(PRESSURES)
    assert engine.trace.findings == []

    model = AutoModelForCausalLM.from_pretrained(engine.model.name, dtype=torch.float32)
    assert len(requests) == 24
    for request, item in zip(requests, workload, strict=True):
        assert request.tokens == greedy(model, item["prompt"], item["max_tokens"]), request.name
