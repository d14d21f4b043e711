"""The built-in model's shape and tokenizer. It loads without transformers or the network."""

import re
from collections.abc import Sequence
from pathlib import Path

from kvscope.engine.models import language
from kvscope.engine.models.architecture import Architecture, plain_rope
from kvscope.engine.models.tokenizer import Chat, Tokenizer

WEIGHTS = Path(__file__).with_name("builtin.safetensors")
END = 256  # the first token after the single bytes
ROPE_THETA = 1e6  # half of each head then barely turns in 1,024 positions, and can match at any distance


def _words() -> list[bytes]:
    sentences = [
        *language.SYSTEM,
        *language.FILLERS,
        *language.INTRODUCTIONS,
        *language.QUESTIONS,
        *language.FOLLOW_UPS,
        language.SECRET,
        language.ANSWER,
        language.NO_ANSWER,
    ]
    words = {*language.NAMES, *language.ADJECTIVES, *language.ANIMALS, language.LOST}
    words.update(re.findall(r"\w+", " ".join(sentences)))
    # The first word of a sentence may also be typed in lower case, and may have no space before it.
    openers = {form for word in words if word.istitle() for form in (word, word.lower())}
    forms = {f" {word}" for word in words | openers} | {word for word in openers if len(word) > 1}
    return sorted(form.encode() for form in forms)


_PIECES = [*(bytes([byte]) for byte in range(END)), b"<end>", *_words()]
_TOKENS = {piece: token for token, piece in enumerate(_PIECES)}
_CHUNK = re.compile(rb" ?[A-Za-z]+|.", re.DOTALL)

ARCHITECTURE = Architecture(
    vocab_size=len(_PIECES),
    width=64,
    mlp_width=128,
    heads=4,
    kv_heads=2,
    head_dim=16,
    max_positions=1024,
    windows=(None,) * 4,
    norm_eps=1e-6,
    rope_frequencies=plain_rope(ROPE_THETA, 16),
    tied=True,
)


class WordTokenizer(Tokenizer):
    """One token for each word of the language. Anything else is spelled out in UTF-8 bytes."""

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(_PIECES[token] for token in tokens if token != END).decode(errors="replace")

    def piece(self, token: int) -> str:
        return _PIECES[token].decode(errors="backslashreplace")

    def _encode_text(self, text: str) -> list[int]:
        tokens: list[int] = []
        for chunk in _CHUNK.findall(text.encode()):
            tokens.extend([_TOKENS[chunk]] if chunk in _TOKENS else chunk)
        return tokens

    def _encode_chat(self, chat: Chat) -> list[int]:
        # A reply starts with a space, so a chat that repeats one has the tokens that were generated.
        return self._encode_text(" ".join(filter(None, (turn["content"].strip() for turn in chat))))
