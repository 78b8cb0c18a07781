"""Quantised matrix products, and the activations that feed them."""
