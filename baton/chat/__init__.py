"""Text in and out: tokenising, chat formats and streaming output."""
