"""Harmony, gpt-oss's chat format, in which a reply is a series of messages, each on a channel."""
