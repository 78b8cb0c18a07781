"""Mixtures of experts: routing, and the grouped products of the routed experts."""
