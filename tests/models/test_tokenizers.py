from random import Random

import pytest
from checkpoints import make_checkpoint
from models.dense import SMOLLM, load
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvscope.engine.models import language, secret_answer, secret_prompt
from kvscope.engine.models.builtin import END, WordTokenizer

words = WordTokenizer()
CHAT = [{"role": "user", "content": "red fox"}]
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %} says{% endif %}"
)


def pieces(tokenizer, prompt):
    return [tokenizer.piece(token) for token in tokenizer.encode(prompt)]


def test_words_are_single_tokens_and_the_rest_is_spelled():
    assert "|".join(pieces(words, "I am Zo. My red foxy")) == "I| am| |Z|o|.| My| red| |f|o|x|y"
    assert all(
        len(words.encode(f" {w}")) == 1 for w in language.NAMES + language.ADJECTIVES + language.ANIMALS
    )


def test_any_text_round_trips():
    rng = Random(0)
    parts = [*"ab Z.\n\t\0é中🙂", "<end>", " red", "fox", "My", " secret", "  "]
    for _ in range(500):
        text = "".join(rng.choices(parts, k=rng.randrange(12)))
        assert words.decode(words.encode(text)) == text


def test_the_end_token_and_lone_bytes_are_shown():
    assert [words.piece(END), words.decode([END]), words.piece(0xE4)] == ["<end>", "", r"\xe4"]


def test_a_chat_continues_the_tokens_of_its_earlier_turns():
    turns = [language.SYSTEM[0], secret_prompt("bob", "red fox"), secret_answer("red fox"), "Say it again."]
    roles = ["system", "user", "assistant", "user"]
    chat = [{"role": role, "content": content} for role, content in zip(roles, turns, strict=True)]
    assert words.encode(chat) == words.encode(chat[:2]) + words.encode(turns[2] + " Say it again.")


@pytest.mark.parametrize(
    "prompt", [[], ["hi"], [{"role": "user"}], [{"role": "user", "content": 1}], CHAT[0], 7]
)
def test_a_malformed_chat_is_refused(prompt):
    with pytest.raises(ValueError, match="a prompt is a string or a list of"):
        words.encode(prompt)


def sentencepiece_like(folder, chat_template):
    """A tokenizer that, like Llama 2's, adds a start token and drops the space that begins a text."""
    vocabulary = {word: n for n, word in enumerate(["<unk>", "<s>", "▁a", "▁red", "▁fox", "▁says"])}
    inner = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    make_checkpoint(folder, "llama")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", chat_template=chat_template)
    wrapped.save_pretrained(folder)
    return load(folder).tokenizer


def test_a_checkpoint_brings_its_tokenizer(tmp_path):
    tokenizer = sentencepiece_like(tmp_path, TEMPLATE)
    assert pieces(tokenizer, "red fox") == ["<s>", " red", " fox"]
    assert pieces(tokenizer, CHAT) == ["<s>", " red", " fox", " says"]
    assert tokenizer.decode([1, 3, 4]) == "red fox"
    assert tokenizer.piece(100) == "<100>"


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('no users') }}", "no users")]
)
def test_a_chat_needs_a_template_that_accepts_it(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        sentencepiece_like(tmp_path, template).encode(CHAT)


def test_without_tokenizer_files_text_shows_as_ids(tmp_path):
    make_checkpoint(tmp_path, "qwen2")
    tokenizer = load(tmp_path).tokenizer
    assert tokenizer.decode([3, 14]) == tokenizer.piece(3) + tokenizer.piece(14) == " 3 14"
    for prompt in ("hello", CHAT):
        with pytest.raises(ValueError, match="no tokenizer files"):
            tokenizer.encode(prompt)


@pytest.mark.full
def test_smollm_tokenizes_as_transformers_does():
    ours, theirs = load(SMOLLM).tokenizer, AutoTokenizer.from_pretrained(SMOLLM)
    text = "Isn't it  odd ,\n\nthat 1+1 = 2?"
    assert ours.encode(text) == theirs(text).input_ids
    assert ours.decode(ours.encode(text)) == text == "".join(pieces(ours, text))
    assert "".join(pieces(ours, CHAT)) == theirs.apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=False
    )
