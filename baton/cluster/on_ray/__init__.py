"""Runs the ordinary router and worker programs on a Ray cluster."""
