"""Llama-style dense models: Llama, SmolLM2, Qwen2 and Qwen3."""
