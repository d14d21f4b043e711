"""Text to tokens and back: what every tokenizer offers, and those of checkpoints."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

Chat = Sequence[Mapping[str, str]]


class Tokenizer(ABC):
    def encode(self, prompt: str | Chat) -> list[int]:
        """The tokens of a text, or of a chat that the assistant is about to continue."""
        if isinstance(prompt, str):
            return self._encode_text(prompt)
        if not _is_chat(prompt):
            raise ValueError(
                f'a prompt is a string or a list of {{"role": str, "content": str}} turns, not {prompt!r:.80}'
            )
        return self._encode_chat(prompt)

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without the special ones."""

    @abstractmethod
    def piece(self, token: int) -> str:
        """One token for display, special or not, with its leading space."""

    @abstractmethod
    def _encode_text(self, text: str) -> list[int]: ...

    @abstractmethod
    def _encode_chat(self, chat: Chat) -> list[int]: ...


def _bytes_of(spelling: str) -> bytes | None:
    """A token's bytes, if it is a SentencePiece byte or is spelled in byte-level BPE's alphabet."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
        return bytes.fromhex(byte[1])
    alphabet = {letter: value for value, letter in bytes_to_unicode().items()}
    return bytes(map(alphabet.__getitem__, spelling)) if alphabet.keys() >= set(spelling) else None


def _is_chat(prompt: object) -> bool:
    def is_turn(turn: object) -> bool:
        return isinstance(turn, Mapping) and all(isinstance(turn.get(k), str) for k in ("role", "content"))

    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(map(is_turn, prompt))


class PretrainedTokenizer(Tokenizer):
    """Wraps a tokenizer from transformers."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        # SentencePiece decoders drop the space that starts a text, so pieces are decoded after this.
        self._lead = inner.encode("a", add_special_tokens=False)
        self._lead_length = len(self._spell(self._lead))

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(list(tokens), skip_special_tokens=True)

    def piece(self, token: int) -> str:
        text = self._spell([*self._lead, token])[self._lead_length :]
        if "\ufffd" in text and (data := _bytes_of(self._inner.convert_ids_to_tokens(token))):
            return data.decode(errors="backslashreplace")  # part of a character, which views join up
        # Embedding tables are often padded past the tokenizer's last token.
        return text or f"<{token}>"

    def _spell(self, tokens: list[int]) -> str:
        return self._inner.decode(tokens, clean_up_tokenization_spaces=False)

    def _encode_text(self, text: str) -> list[int]:
        return self._inner(text)["input_ids"]

    def _encode_chat(self, chat: Chat) -> list[int]:
        if self._inner.chat_template is None:
            raise ValueError("this model has no chat template: give the prompt as a string or as tokens")
        turns = [dict(turn) for turn in chat]
        try:
            return self._inner.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template refused this chat: {error}") from error


class IdTokenizer(Tokenizer):
    """For a checkpoint with no tokenizer files: shows tokens as their ids."""

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(map(self.piece, tokens))

    def piece(self, token: int) -> str:
        return f" {token}"

    def _encode_text(self, text: str) -> list[int]:
        raise ValueError("this model has no tokenizer files: give the prompt as a list of token ids")

    def _encode_chat(self, chat: Chat) -> list[int]:
        return self._encode_text("")
