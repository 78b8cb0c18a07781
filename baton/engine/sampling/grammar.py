"""Grammars: compiled beside the engine, and followed on the host while the forward pass runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from baton.chat.grammar import compile_grammar, load_grammar_tokenizer
from baton.engine.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_GRAMMARS_KEPT = 16


class GrammarCompiler:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(2, "grammar")
        self.compile = lru_cache(_GRAMMARS_KEPT)(self._submit)  # a request's choices all have one grammar

    def _submit(self, grammar: str) -> Future["LLMatcher"]:
        return self._threads.submit(lambda: compile_grammar(self._tokenizer, grammar))

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        return load_grammar_tokenizer(self._folder, self._vocab_size)


class GrammarMask:
    """It follows from the reply so far, so any worker can take a request over."""

    def __init__(self, sequence: Sequence) -> None:
        assert sequence.grammar
        self._sequence = sequence
        self._consumed = sequence.job.prompt_length
        self._failure = sequence.grammar.exception()
        self._matcher: LLMatcher | None = None if self._failure else sequence.grammar.result().deep_copy()

    def compute(self, drafts: list[int]) -> tuple[list[bytes], str]:
        """Masks for the next token and for the one after each allowed draft, and why they stop short, if they fail."""
        sequence, matcher, masks = self._sequence, self._matcher, list[bytes]()
        if matcher is None:
            return masks, str(self._failure)
        matcher.consume_tokens(sequence.tokens[self._consumed :])
        self._consumed = len(sequence.tokens)
        for draft in [*drafts, None]:
            mask = matcher.compute_bitmask()
            if matcher.is_error():  # its mask now ends the reply, which must not pass for success
                return masks, matcher.get_error().partition("\n")[0]
            masks.append(mask)
            is_allowed = draft is not None and mask[draft >> 3] >> (draft & 7) & 1
            if draft is None or not is_allowed or draft in sequence.job.sampling.stop_token_ids:
                break
            matcher = matcher.deep_copy() if matcher is self._matcher else matcher
            matcher.consume_token(draft)
        return masks, ""
