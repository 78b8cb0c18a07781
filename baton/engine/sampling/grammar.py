"""What a request's own tokens do to its next logits: penalties, biases, a minimum length and a grammar."""

import math
from collections import Counter
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from baton.chat.grammar import compile_grammar, load_grammar_tokenizer
from baton.messages import Job

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_GRAMMARS_KEPT = 16


class Nudge(NamedTuple):
    """For the logits at one position, in this order."""

    repeated: list[int]  # scaled towards unlikely by the repetition penalty
    added: dict[int, float]
    allowed: bytes | None  # a bit for each token


class Steering:
    """It follows from the tokens so far, so any worker can take a request over."""

    def __init__(self, job: Job, matcher: "LLMatcher | None") -> None:
        self._sampling = job.sampling
        self._matcher = matcher
        self._prompt = set(job.tokens[: job.prompt_length]) if job.sampling.repetition_penalty != 1 else None
        self._reply = Counter(job.tokens[job.prompt_length :])
        self.error = ""  # why the grammar can no longer be followed, if it cannot
        if matcher:
            matcher.consume_tokens(list(job.tokens[job.prompt_length :]))

    def append(self, token: int) -> None:
        self._reply[token] += 1
        if self._matcher:
            self._matcher.consume_token(token)

    def nudges(self, drafts: list[int]) -> list[Nudge]:
        """For the next token, and then for the one after each draft."""
        matcher = self._matcher.deep_copy() if self._matcher and drafts else self._matcher
        nudges = [self._nudge(self._reply, self._matcher)]
        for count, draft in enumerate(drafts, 1):
            if matcher and (draft in self._sampling.stop_token_ids or not matcher.try_consume_tokens([draft])):
                matcher = None  # no token after this draft will be kept
            nudges.append(self._nudge(self._reply + Counter(drafts[:count]), matcher))
        return nudges

    def _nudge(self, reply: Counter[int], matcher: "LLMatcher | None") -> Nudge:
        sampling = self._sampling
        added = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in reply.items():
                added[token] = added.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        if reply.total() < sampling.min_tokens:
            added |= dict.fromkeys(sampling.stop_token_ids, -math.inf)
        repeated = [] if self._prompt is None else list(self._prompt.union(reply))
        allowed = matcher.compute_bitmask() if matcher else None
        if matcher and matcher.is_error():  # its mask now ends the reply, which must not pass for success
            self.error = matcher.get_error().partition("\n")[0]
        return Nudge(repeated, added, allowed)


class SteeringFactory:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        # Compiling can take a second of the step loop, and a request's choices all have one grammar.
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def __call__(self, job: Job) -> Steering | None:
        sampling = job.sampling
        if sampling.grammar:
            return Steering(job, self._compiled(sampling.grammar).deep_copy())
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        if penalised or sampling.logit_bias or (sampling.min_tokens and sampling.stop_token_ids):
            return Steering(job, None)
        return None

    def _compile(self, grammar: str) -> "LLMatcher":
        return compile_grammar(self._tokenizer, grammar)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        return load_grammar_tokenizer(self._folder, self._vocab_size)
