"""gpt-oss: sliding windows, attention sinks, and experts with biases."""
