"""Drafts: how many a step verifies, and how they join it."""
