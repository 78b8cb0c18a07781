"""Tries clients' grammars in a process of its own, since one can overflow llguidance's stack or keep it busy for ever.

The two sides exchange lines of JSON. The child ends when its input does.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.grammar import compile_grammar, grammar_tokenizer
from baton.chat.lark import GrammarError
from baton.chat.loading import load_model_text
from baton.chat.reply_grammar import reply_grammar
from baton.errors import UnavailableError

MAX_CPU_SECONDS = 5.0

_STACK_BYTES = 2 * 2**20  # a quarter of what a worker usually has, so that what passes here is safe there
_MAX_REASON = 300  # characters


class GrammarChecker:
    """Its methods block, and are for one thread at a time. They raise GrammarError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._child: subprocess.Popen[bytes] | None = None
        self._special_tokens: dict[str, int] = {}

    def grammar(self, form: ReplyForm, constraints: Constraints, vocab_size: int) -> str:
        """A grammar that workers can follow, for a reply of this form under these constraints."""
        grammar = reply_grammar(form, constraints, self._start(vocab_size))
        self._check(grammar)
        return grammar

    def _start(self, vocab_size: int) -> dict[str, int]:
        """Start the child unless it is running. Returns the markers that llguidance matches only by id."""
        if self._child is None or self._child.poll() is not None:
            self.close()
            command = [sys.executable, "-m", __name__, str(self._folder), str(vocab_size), str(MAX_CPU_SECONDS)]
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            greeting = self._receive(self._child)
            if isinstance(greeting, str):
                self.close()
                raise GrammarError(f"replies cannot be constrained here: {greeting}")
            self._special_tokens = greeting
        return self._special_tokens

    def _check(self, grammar: str) -> None:
        child = self._child
        assert child is not None and child.stdin is not None
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(grammar).encode() + b"\n")
            child.stdin.flush()
        if problem := self._receive(child):
            raise GrammarError(problem)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()

    def _receive(self, child: subprocess.Popen[bytes]) -> Any:
        assert child.stdout is not None
        if line := child.stdout.readline():
            return json.loads(line)
        status = child.wait()
        if status == -signal.SIGPROF:
            raise GrammarError(f"it takes more than the limit of {MAX_CPU_SECONDS:g} s to compile")
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            raise GrammarError("it is too large or too deeply nested to compile, counting what its references point to")
        raise UnavailableError(f"the process that checks grammars ended with status {status}")


def _serve(folder: Path, vocab_size: int, cpu_seconds: float) -> None:
    text = load_model_text(folder, with_chat=False)
    try:
        tokenizer = grammar_tokenizer(text, vocab_size)
    except (ImportError, ValueError) as error:
        _answer(str(error))
        return
    markers = text.tokenizer.marker_ids if text.tokenizer else {}
    _answer({marker: token for marker, token in markers.items() if tokenizer.is_special_token(token)})
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        matcher = compile_grammar(tokenizer, json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        # The rest of an error points into our grammar, which the client has not seen.
        reason = matcher.get_error().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
        _answer((reason[:_MAX_REASON] or "it cannot be compiled") if matcher.is_error() else "")


def _answer(value: object) -> None:
    print(json.dumps(value), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_serve, Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])).result()
