"""The KV events that vLLM, SGLang and TensorRT-LLM publish, as kvscope events. See docs/kv-events.md."""
