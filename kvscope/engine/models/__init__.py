"""The models that the engine runs: the built-in one, and Llama, Qwen2 and Qwen3 checkpoints."""

from kvscope.engine.models.language import secret_answer, secret_prompt
from kvscope.engine.models.llama import Llama, Workspace
from kvscope.engine.models.model import Model, load_model
from kvscope.engine.models.tokenizer import Chat, Tokenizer

__all__ = ["Chat", "Llama", "Model", "Tokenizer", "Workspace", "load_model", "secret_answer", "secret_prompt"]
