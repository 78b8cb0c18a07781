"""GLM-5: DeepSeek-V3.2's layers, of which some may share an indexer's selection."""
