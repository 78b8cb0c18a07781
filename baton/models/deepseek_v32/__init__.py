"""DeepSeek-V3.2, and V3, which is the same without an indexer."""
