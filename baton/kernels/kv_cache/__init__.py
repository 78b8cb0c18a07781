"""Writes, addresses and copies cached rows."""
