"""Attention over a paged cache: grouped-query, sparse, and multi-head latent."""
