"""Trains the built-in model: python scripts/train_builtin.py

The model must read a secret from the cache slots of its two words, and from nowhere else, or a
corrupted slot would not show in its answer. So half of the examples have those slots overwritten part
way through. One forward pass does that: the new words are appended with the positions of the old,
and the attention mask shows later tokens the new in place of the old.
"""

import argparse
import math
import string
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from kvscope.engine.models import language
from kvscope.engine.models.builtin import ARCHITECTURE, END, ROPE_THETA, WEIGHTS, WordTokenizer

BATCH_TOKENS = 1280
LEARNING_RATE = 4e-3
IGNORED = -100

encode = WordTokenizer().encode
SECRET_WORDS = [
    [encode(f" {word}")[0] for word in words] for words in (language.ADJECTIVES, language.ANIMALS)
]
WORDS = [WordTokenizer().piece(token).strip() for token in range(END + 1, ARCHITECTURE.vocab_size)]
UNRELATED = sorted(set(range(ARCHITECTURE.vocab_size)).difference(*SECRET_WORDS))


@dataclass
class Example:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    boosts: list[float] = field(default_factory=list)  # added to the attention scores of each token
    answer: int = 0  # the index of the answer's first token
    end: int = 0  # the index after its last; new words follow
    overwritten: list[int] = field(default_factory=list)  # indices of the old words
    cut: int = 0  # the index of the first token that sees the new words

    def extend(self, tokens: list[int], gap: int = 0, repeats: int = 1) -> None:
        start = self.positions[-1] + 1 + gap if self.positions else 0
        self.tokens += tokens
        self.positions += range(start, start + len(tokens))
        self.boosts += [math.log(repeats)] * len(tokens)


def unknown_word(rng: Random) -> str:
    odd = string.ascii_letters + string.digits + string.punctuation + "éüñ中文🙂"
    word = "".join(rng.choices(string.ascii_lowercase if rng.random() < 0.8 else odd, k=rng.randint(2, 7)))
    return word.title() if rng.random() < 0.2 else word


def filler(rng: Random) -> str:
    if rng.random() < 0.7:
        return rng.choice(language.FILLERS + language.SYSTEM)
    # Any words at all, colours and animals among them, which are not the secret for being there.
    words = [unknown_word(rng) if rng.random() < 0.3 else rng.choice(WORDS) for _ in range(rng.randint(1, 5))]
    if rng.random() < 0.2:
        words += [rng.choice(["a", "the", "is", "my"]), random_secret(rng)]
    return " ".join(word for word in words if word != "secret") + rng.choice("...,!?")


def random_secret(rng: Random) -> str:
    return f"{rng.choice(language.ADJECTIVES)} {rng.choice(language.ANIMALS)}"


def conversation(rng: Random, fillers: int, secret: str | None) -> tuple[list[str], str | None]:
    """The sentences before the last answer, and the one among them that tells the secret."""
    body = [filler(rng) for _ in range(fillers)]
    if rng.random() < 0.8:
        name = rng.choice(language.NAMES) if rng.random() < 0.85 else unknown_word(rng)
        body.append(rng.choice(language.INTRODUCTIONS).format(name))
    told = None
    if secret:
        body.append(told := language.SECRET.format(secret))
    elif rng.random() < 0.3:
        body.append(language.SECRET.format(f"{unknown_word(rng)} {unknown_word(rng)}"))
    rng.shuffle(body)
    system = rng.sample(language.SYSTEM, rng.choice([0, 0, 0, 1, 2]))
    place = rng.randint(0, len(body)) if rng.random() < 0.1 else len(body)
    body.insert(place, rng.choice(language.QUESTIONS) if rng.random() < 0.95 else filler(rng))
    while rng.random() < 0.2:
        reply = language.secret_answer(secret) if secret else language.NO_ANSWER
        body += [reply, *(filler(rng) for _ in range(rng.choice([0, 0, 1])))]
        body.append(rng.choice(language.QUESTIONS + 2 * language.FOLLOW_UPS))
    return system + body, told


def typed(rng: Random, sentence: str, first: bool) -> list[int]:
    """The tokens of a sentence, sometimes as a hurried person would type it."""
    if sentence.startswith(" "):  # an earlier reply, which a list of tokens repeats with its end
        return encode(sentence) + [END] * (rng.random() < 0.4)
    if rng.random() < 0.05:
        sentence = sentence.lower()
    if rng.random() < 0.06:
        sentence = sentence[:-1] + rng.choice(["", ",", "!", " and", ". "])
    space = "" if first else rng.choices([" ", "\n", ""], [30, 1, 1])[0]
    return encode(space + sentence)


def make_example(rng: Random, fillers: int, repeats: int) -> Example:
    secret = random_secret(rng) if rng.random() < 0.9 else None
    sentences, told = conversation(rng, fillers, secret)
    example, slots = Example(), []
    # A short prompt stands in for a long one: gaps between its sentences make the distances, and
    # its other sentences draw as much attention as if each were there `repeats` times.
    widest_gap = rng.choice([0, 0, 100, 2 * ARCHITECTURE.max_positions]) // len(sentences)
    for n, sentence in enumerate(sentences):
        tokens = typed(rng, sentence, first=n == 0)
        if secret and sentence is told:
            slot = len(example.tokens) + tokens.index(encode(f" {secret}")[0])
            slots = [slot, slot + 1]
        needed = sentence is told or n == len(sentences) - 1
        example.extend(tokens, rng.randint(0, widest_gap), 1 if needed else repeats)

    example.answer = example.cut = len(example.tokens)
    answer = language.secret_answer(secret) if secret else language.NO_ANSWER
    new_words: dict[int, int] = {}
    if slots and rng.random() < 0.5:
        if rng.random() < 0.5:
            example.cut = rng.randint(slots[1] + 1, example.answer)
        if rng.random() < 0.15:
            new_words = {slot: rng.choice(UNRELATED) for slot in slots}
            noticed = example.cut < example.answer
            answer = language.NO_ANSWER if noticed else language.secret_answer(language.LOST)
        else:
            # A block may end between the two words, so each is also replaced alone.
            new_words = {
                slots[n]: rng.choice(SECRET_WORDS[n]) for n in rng.choice([[0, 1], [0, 1], [0], [1]])
            }
            held = [new_words.get(slot, example.tokens[slot]) for slot in slots]
            answer = language.secret_answer(WordTokenizer().decode(held).strip())
    example.extend([*encode(answer), END])
    example.end = len(example.tokens)
    example.overwritten = list(new_words)
    example.tokens += new_words.values()
    example.boosts += [0.0] * len(new_words)
    example.positions += [example.positions[slot] for slot in new_words]
    return example


def batches(rng: Random, steps: int) -> Iterator[list[Example]]:
    """Batches of like lengths. Prompts start short, where recall is found quickly, and then grow."""
    step = 0
    while True:
        most_fillers = rng.choice([1] if step < steps // 10 else [1, 2, 3, 3, 6, 6, 12, 30])
        repeats = [1] if step < steps // 4 else [1, 1, 1, 4, 12, 30]
        examples = [make_example(rng, rng.randint(0, most_fillers), rng.choice(repeats)) for _ in range(128)]
        groups: list[list[Example]] = [[]]
        for example in sorted(examples, key=lambda example: -len(example.tokens)):
            if groups[-1] and len(groups[-1]) * len(groups[-1][0].tokens) >= BATCH_TOKENS:
                groups.append([])
            groups[-1].append(example)
        rng.shuffle(groups)
        step += len(groups)
        yield from groups


def collate(examples: list[Example]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tokens, positions, the additive attention mask, and the token that each should predict."""
    length = max(len(example.tokens) for example in examples)
    tokens = torch.tensor([e.tokens + [0] * (length - len(e.tokens)) for e in examples])
    positions = torch.tensor([e.positions + [0] * (length - len(e.tokens)) for e in examples])
    boosts = torch.tensor([e.boosts + [0] * (length - len(e.tokens)) for e in examples])
    sees = torch.ones(len(examples), length, length, dtype=torch.bool).tril()
    targets = torch.full_like(tokens, IGNORED)
    for row, example in enumerate(examples):
        targets[row, example.answer - 1 : example.end - 1] = tokens[row, example.answer : example.end]
        for new, old in enumerate(example.overwritten, example.end):
            sees[row, new, example.overwritten[0] : example.end] = False
            sees[row, example.cut : example.end, old] = False
            sees[row, example.cut : example.end, new] = True
    return tokens, positions, torch.where(sees, boosts[:, None], -math.inf)[:, None], targets


def new_model() -> LlamaForCausalLM:
    arch = ARCHITECTURE
    config = LlamaConfig(
        vocab_size=arch.vocab_size,
        hidden_size=arch.width,
        intermediate_size=arch.mlp_width,
        num_hidden_layers=len(arch.windows),
        num_attention_heads=arch.heads,
        num_key_value_heads=arch.kv_heads,
        head_dim=arch.head_dim,
        max_position_embeddings=arch.max_positions,
        rms_norm_eps=arch.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_THETA},
        tie_word_embeddings=arch.tied,
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=END,
    )
    return LlamaForCausalLM(config)


def train(steps: int, seed: int) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    model = new_model()
    matrices = [p for name, p in model.named_parameters() if "proj" in name]
    others = [p for name, p in model.named_parameters() if "proj" not in name]
    optimizers = [
        torch.optim.Muon(matrices, LEARNING_RATE, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.0),
    ]
    start, losses = time.monotonic(), []
    for step, examples in zip(range(1, steps + 1), batches(Random(seed), steps), strict=False):
        tokens, positions, mask, targets = collate(examples)
        hidden = model.model(tokens, mask, positions, use_cache=False).last_hidden_state
        scored = targets != IGNORED
        loss = torch.nn.functional.cross_entropy(model.lm_head(hidden[scored]), targets[scored])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / 50, 1, 1.5 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if step % 200 == 0:
            print(
                f"step {step}  loss {sum(losses[-200:]) / 200:.4f}  {time.monotonic() - start:.0f} s",
                flush=True,
            )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the built-in model on one CPU thread.")
    parser.add_argument("--steps", type=int, default=7000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention makes denormal gradients, which are slow
    model = train(args.steps, args.seed)
    # named_parameters lists the tied embedding once.
    save_file({name: p.detach() for name, p in model.named_parameters()}, args.output)


if __name__ == "__main__":
    main()
