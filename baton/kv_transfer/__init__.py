"""Parcels, staging buffers and NIXL."""
