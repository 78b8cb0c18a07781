"""Reads weights from a checkpoint, or draws random ones, and checks them."""
