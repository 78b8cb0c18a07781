"""The context role: compute, pack, offer."""
