"""The vocabulary as llguidance sees it. The router checks grammars against it, and workers follow them."""

from typing import TYPE_CHECKING

from baton.chat.loading import ModelText

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def grammar_tokenizer(text: ModelText, vocab_size: int) -> "LLTokenizer":
    """Takes about a second for a large vocabulary. Raises ValueError if the model cannot follow a grammar."""
    from llguidance import LLTokenizer

    if text.tokenizer is None or not text.eos_token_ids:
        raise ValueError("the model has no tokenizer or no end-of-sequence token")
    return LLTokenizer(text.tokenizer.pipeline.to_str(), vocab_size, sorted(text.eos_token_ids))
