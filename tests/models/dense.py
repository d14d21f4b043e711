"""Runs a network's stages around plain attention over a dense cache."""

import torch
import torch.nn.functional as F

from kvscope.engine.models import load_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name=None, dtype=torch.float32, device="cpu"):
    return load_model(name, torch.device(device), dtype)


def run_stages(network, work, tokens, positions, rows, out, attend):
    network.embed(work, tokens, positions)
    for layer in range(network.layers):
        network.project(work, layer)
        attend(layer)
        network.mix(work, layer)
    network.score(work, rows, out)


class Sequence:
    """One request. `kv` is (layer, key or value, position, head, channel), and tests may damage it."""

    def __init__(self, network, capacity):
        self.network = network
        self.length = 0
        shape = (network.layers, 2, capacity, network.kv_heads, network.head_dim)
        self.kv = torch.zeros(shape, dtype=network.dtype, device=network.device)

    @torch.inference_mode()
    def feed(self, tokens):
        """The logits after each of `tokens`."""
        network, device = self.network, self.network.device
        start, self.length = self.length, self.length + len(tokens)
        rows = torch.arange(len(tokens), device=device)
        distance = (start + rows)[:, None] - torch.arange(self.length, device=device)
        work = network.workspace(len(tokens))

        def attend(layer):
            self.kv[layer, :, start : self.length] = torch.stack([work.key, work.value])
            keys, values = self.kv[layer, :, None, : self.length].transpose(2, 3)
            visible = (distance >= 0) & (distance < (network.windows[layer] or self.length))
            attended = F.scaled_dot_product_attention(
                work.query.transpose(0, 1)[None], keys, values, visible, scale=network.scale, enable_gqa=True
            )
            work.attended.copy_(attended[0].transpose(0, 1))

        out = torch.empty(len(tokens), network.vocab_size, device=device)
        run_stages(network, work, torch.tensor(tokens, device=device), start + rows, rows, out, attend)
        return out

    def complete(self, tokens, count, stop_tokens=()):
        """Feeds `tokens`, and continues them greedily."""
        output = []
        while len(output) < count and not (output and output[-1] in stop_tokens):
            output.append(int(self.feed(output[-1:] or tokens)[-1].argmax()))
        return output
