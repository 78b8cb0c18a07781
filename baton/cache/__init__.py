"""Cache declarations, block pools and prefix hashing, all in plain integers."""
