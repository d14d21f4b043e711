"""Small random-weight checkpoints, with the transformers model that is their oracle."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Qwen3's heads need not add up to its width.
FAMILIES = {"llama": {}, "qwen2": {}, "qwen3": {"head_dim": 32}}


def make_checkpoint(folder, family, **config_overrides):
    """Saves a seeded fp32 model with no tokenizer and no stop token to `folder`, and returns it."""
    config = AutoConfig.for_model(family, **SMALL | FAMILIES[family] | config_overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        # The usual small weights, unit norms and zero biases would hide most mistakes.
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            elif name.endswith("bias"):
                parameter.normal_(std=0.2)
            else:
                parameter.normal_(std=1.5 * parameter.shape[1] ** -0.5)
    model.save_pretrained(folder)
    return model
