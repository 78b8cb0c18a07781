"""Writes and tries clients' grammars in a child process, since one can overflow llguidance's stack or never compile.

The two sides exchange pickles. The child ends when its input does.
"""

import asyncio
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from baton.chat.calls.parameters import outline
from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.grammar import compile_grammar, grammar_tokenizer
from baton.chat.lark import GrammarError
from baton.chat.loading import ModelText, load_model_text
from baton.chat.reply_grammar import reasoning_limit, reply_grammar
from baton.errors import UnavailableError
from baton.sampling import ReasoningLimit

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_CPU_SECONDS = 5.0

_STACK_BYTES = 2 * 2**20  # a quarter of what a worker usually has, so that what passes here is safe there
_MAX_REASON = 300  # characters
_GRAMMARS_KEPT = 16
_CHILDREN = 2  # so that one slow grammar holds up no other

Checked = tuple[str, ReasoningLimit | None]  # a grammar, and the limit that goes with it


class GrammarChecker:
    def __init__(self, folder: Path) -> None:
        self._threads = ThreadPoolExecutor(_CHILDREN, "grammars")
        self._idle = deque(_Child(folder) for _ in range(_CHILDREN))
        self._recent: dict[tuple[bytes, int], Checked] = {}  # an agent sends the same tools with every turn

    async def grammar(self, form: ReplyForm, constraints: Constraints, vocab_size: int) -> Checked:
        """A grammar that workers can follow, for a reply of this form under these constraints. Raises GrammarError."""
        key = pickle.dumps((form, constraints)), vocab_size
        if not (checked := self._recent.get(key)):
            checked = await asyncio.get_running_loop().run_in_executor(self._threads, self._check, key)
        self._recent.pop(key, None)
        self._recent[key] = checked
        if len(self._recent) > _GRAMMARS_KEPT:
            del self._recent[next(iter(self._recent))]
        return checked

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for child in self._idle:
            child.close()

    def _check(self, key: tuple[bytes, int]) -> Checked:
        child = self._idle.pop()  # the last one used, so that another starts only when checks overlap
        try:
            return self._recent.get(key) or child.ask(*key)
        finally:
            self._idle.append(child)


class _Child:
    """A process that starts when it is first asked. Its methods block, and are for one thread at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, question: bytes, vocab_size: int) -> Checked:
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-m", __name__, str(self._folder), str(vocab_size), str(MAX_CPU_SECONDS)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        try:
            process.stdin.write(question)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise _cause_of_death(process.wait()) from None
        if isinstance(answer, GrammarError):
            raise answer
        return answer

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def checked_grammar(text: ModelText, tokenizer: "LLTokenizer", form: ReplyForm, constraints: Constraints) -> Checked:
    """What the child does. If a tool that is not strict spoils the grammar, such tools are held only to an outline."""
    assert text.tokenizer is not None
    special = {
        added.content: token for token, added in text.tokenizer.added.items() if tokenizer.is_special_token(token)
    }
    strict = constraints.strict_tools
    outlines = {name: function if name in strict else outline(function) for name, function in form.functions.items()}
    for functions in [form.functions] if outlines == form.functions else [form.functions, outlines]:
        grammar = reply_grammar(replace(form, functions=functions), constraints, special, text.eos_token_ids)
        matcher = compile_grammar(tokenizer, grammar)
        if not matcher.is_error():
            return grammar, reasoning_limit(form, constraints, special, text.tokenizer)
    # The rest of an error points into our grammar, which the client has not seen.
    reason = matcher.get_error().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    raise GrammarError(reason[:_MAX_REASON] or "it cannot be compiled")


def _cause_of_death(status: int) -> Exception:
    if status == -signal.SIGPROF:
        return GrammarError(f"it takes more than the limit of {MAX_CPU_SECONDS:g} s to compile")
    if status in (-signal.SIGSEGV, -signal.SIGABRT):
        return GrammarError("it is too large or too deeply nested to compile, counting what its references point to")
    return UnavailableError(f"the process that checks grammars ended with status {status}")


def _serve(folder: Path, vocab_size: int, cpu_seconds: float) -> None:
    text, tokenizer = load_model_text(folder, with_chat=False), None
    while True:
        try:
            form, constraints = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer: Checked | GrammarError
        try:
            tokenizer = tokenizer or grammar_tokenizer(text, vocab_size)
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            answer = checked_grammar(text, tokenizer, form, constraints)
        except GrammarError as error:
            answer = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_serve, Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])).result()
