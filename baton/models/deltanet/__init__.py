"""Hybrids of Gated DeltaNet and full attention: Qwen3.5 (dense and MoE, text only) and Qwen3-Next."""
