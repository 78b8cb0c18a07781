"""Model families, their common layers and checkpoint loading."""
