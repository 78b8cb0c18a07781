"""Compiles requests' grammars beside the engine."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from baton.chat.grammar import compile_grammar, load_grammar_tokenizer
from baton.sampling import Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class GrammarCompiler:
    """Only the choices of one request share a compiled grammar.

    Copies of a matcher share its lexer. So they take turns at a lock, and all fail once one has filled the lexer.
    """

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(2, "grammar")
        self._in_use: WeakValueDictionary[tuple[int, str], Future[LLMatcher]] = WeakValueDictionary()

    def compile(self, sampling: Sampling) -> Future["LLMatcher"]:
        key = sampling.grammar_id, sampling.grammar
        if not (compiled := self._in_use.get(key)):
            compiled = self._threads.submit(lambda: compile_grammar(self._tokenizer, sampling.grammar))
            self._in_use[key] = compiled
        return compiled

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        return load_grammar_tokenizer(self._folder, self._vocab_size)
