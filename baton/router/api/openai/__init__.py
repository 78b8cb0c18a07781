"""OpenAI's HTTP APIs."""
