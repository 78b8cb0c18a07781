"""The tokens that each sequence's grammar allows, computed on the host's cores while the forward pass runs."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from baton.engine.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher


def mask_threads() -> int:
    """Not the rank's share of the cores: only a worker's first rank needs them, and only in short bursts."""
    return min(16, len(os.sched_getaffinity(0)))


class Constrained(NamedTuple):
    sequence: Sequence
    first: int  # the step's output for its next token; one follows for each draft
    drafts: list[int]


class Masks(NamedTuple):
    outputs: list[int]  # none lies behind a draft that the grammar bars, since that draft cannot be accepted
    bits: NDArray[np.int32]  # for each of them, a bit for each token; the next step overwrites it
    errors: dict[Sequence, tuple[int, str]]  # the draft depth at which its grammar failed, and why


class Masker:
    """A mask follows from the reply so far, so any worker can take a request over."""

    def __init__(self, outputs: int, vocab_size: int, threads: int) -> None:
        self._bits = np.empty((outputs, -(-vocab_size // 32)), np.int32)
        self._threads = threads
        self._matchers: WeakKeyDictionary[Sequence, tuple[LLMatcher, int]] = WeakKeyDictionary()

    def compute(self, constrained: list[Constrained]) -> Masks:
        """One draft depth at a time, for all sequences at once."""
        from llguidance.numpy import fill_next_token_bitmask_par

        outputs: list[int] = []
        errors, matchers = {}, []
        for each in constrained:
            assert each.sequence.grammar
            if failure := each.sequence.grammar.exception():
                errors[each.sequence] = 0, str(failure)
            else:
                matchers.append((each, self._caught_up(each.sequence)))
        depth, octets = 0, self._bits.view(np.uint8)
        while matchers:
            rows, deeper = list(enumerate(matchers, len(outputs))), []
            fill_next_token_bitmask_par(self._executor, [(matcher, row) for row, (_, matcher) in rows], self._bits)
            for row, (each, matcher) in rows:
                outputs.append(each.first + depth)
                if matcher.is_error():  # its mask now ends the reply, which must not pass for success
                    errors[each.sequence] = depth, matcher.get_error().partition("\n")[0]
                elif depth < len(each.drafts):
                    draft = each.drafts[depth]
                    is_allowed = octets.item(row, draft >> 3) >> (draft & 7) & 1
                    if is_allowed and draft not in each.sequence.job.sampling.stop_token_ids:
                        # A copy, since `rollback` fails for some grammars, and leaves llguidance's last mask cached.
                        ahead = matcher if depth else matcher.deep_copy()
                        ahead.consume_token(draft)
                        deeper.append((each, ahead))
            matchers, depth = deeper, depth + 1
        return Masks(outputs, self._bits[: len(outputs)], errors)

    def _caught_up(self, sequence: Sequence) -> "LLMatcher":
        assert sequence.grammar
        known = self._matchers.get(sequence)
        matcher, consumed = known or (sequence.grammar.result().deep_copy(), sequence.job.prompt_length)
        matcher.consume_tokens(sequence.tokens[consumed:])
        self._matchers[sequence] = matcher, len(sequence.tokens)
        return matcher

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(self._threads)
