"""Compiles requests' grammars beside the engine."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from weakref import WeakValueDictionary

from llguidance import LLMatcher

from baton.chat.grammar import compile_grammar, load_grammar_tokenizer
from baton.sampling import Sampling


class GrammarCompiler:
    """Only the choices of one request share a compiled grammar.

    Copies of a matcher share its lexer. So they take turns at a lock, and all fail once one has filled the lexer.
    """

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._threads = ThreadPoolExecutor(2, "grammar")
        # Now, since llguidance holds the interpreter for this, which would pause every stream for a second.
        # If it fails, so do only the requests that have a grammar.
        self._tokenizer = self._threads.submit(load_grammar_tokenizer, folder, vocab_size)
        wait([self._tokenizer])
        self._in_use: WeakValueDictionary[tuple[int, str], Future[LLMatcher]] = WeakValueDictionary()

    def compile(self, sampling: Sampling) -> Future[LLMatcher]:
        key = sampling.grammar_id, sampling.grammar
        if not (compiled := self._in_use.get(key)):
            compiled = self._threads.submit(lambda: compile_grammar(self._tokenizer.result(), sampling.grammar))
            self._in_use[key] = compiled
        return compiled
