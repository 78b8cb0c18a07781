"""DeepSeek's indexer: scores cached keys, and selects the rows that attention reads."""
