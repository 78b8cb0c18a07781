"""The tokens that each sequence's grammar allows, computed on the host's cores while the forward pass runs."""

import os
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from baton.engine.scheduler.sequence import Sequence
from baton.sampling import ReasoningLimit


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


class _Place(NamedTuple):
    """Where a reply, perhaps with some drafts, stands in its grammar. It follows from the tokens alone."""

    matcher: LLMatcher
    position: int  # in the reply
    limit: ReasoningLimit | None  # until the reasoning has ended

    def after(self, tokens: list[int], *, copy: bool = False) -> "_Place":
        matcher = self.matcher.deep_copy() if copy else self.matcher
        matcher.consume_tokens(tokens)
        limit = None if self.limit and self.limit.closing_token in tokens else self.limit
        return _Place(matcher, self.position + len(tokens), limit)

    def apply_limit(self, mask: NDArray[np.uint8]) -> None:
        if self.limit and self.position >= self.limit.position and _allows(mask, token := self.limit.closing_token):
            mask[:] = 0
            mask[token >> 3] = 1 << (token & 7)


class Masker:
    def __init__(self, outputs: int, vocab_size: int, threads: int) -> None:
        self._bits = np.empty((outputs, -(-vocab_size // 32)), np.int32)
        self._masks = list(self._bits.view(np.uint8))
        self._threads = threads
        self._places: WeakKeyDictionary[Sequence, _Place] = WeakKeyDictionary()

    def compute(self, constrained: list[Constrained]) -> Masks:
        """One draft depth at a time, for all sequences at once."""
        outputs: list[int] = []
        depth, errors, places = 0, {}, []
        for each in constrained:
            assert each.sequence.grammar
            if failure := each.sequence.grammar.exception():
                errors[each.sequence] = 0, str(failure)
            else:
                places.append((each, self._catch_up(each.sequence)))
        while places:
            rows, deeper = list(enumerate(places, len(outputs))), []
            for _, place in places:
                # A mask begins with these, by our tokenizer. Threads that called it would queue for the interpreter.
                place.matcher.compute_ff_tokens()
            fill_next_token_bitmask_par(self._executor, [(place.matcher, row) for row, (_, place) in rows], self._bits)
            for row, (each, place) in rows:
                outputs.append(each.first + depth)
                place.apply_limit(mask := self._masks[row])
                if place.matcher.is_error():  # its mask now ends the reply, which must not pass for success
                    errors[each.sequence] = depth, place.matcher.get_error().partition("\n")[0]
                elif depth < len(each.drafts):
                    draft = each.drafts[depth]
                    if _allows(mask, draft) and draft not in each.sequence.job.sampling.stop_token_ids:
                        # After llguidance's `rollback`, a mask can be that of a draft that was taken back.
                        deeper.append((each, place.after([draft], copy=not depth)))
            places, depth = deeper, depth + 1
        return Masks(outputs, self._bits[: len(outputs)], errors)

    def _catch_up(self, sequence: Sequence) -> _Place:
        assert sequence.grammar
        job, known = sequence.job, self._places.get(sequence)
        place = known or _Place(sequence.grammar.result(), 0, job.sampling.reasoning_limit)
        self._places[sequence] = place.after(sequence.tokens[job.prompt_length + place.position :], copy=not known)
        return self._places[sequence]

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self._threads)


def _allows(mask: NDArray[np.uint8], token: int) -> bool:
    return bool(mask.item(token >> 3) >> (token & 7) & 1)
