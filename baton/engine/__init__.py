"""One scheduler and one runner, shared by both roles."""
