"""Conditional prefill/decode serving for language models."""
