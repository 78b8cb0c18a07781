"""The chat format of DeepSeek-V4.1, which ships no template."""
