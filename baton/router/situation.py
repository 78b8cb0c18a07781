"""What a policy knows when it decides, and the first-token times that follow from it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from baton.messages import Pace


class Load(NamedTuple):
    """One worker, without the request that is being placed."""

    requests: int  # from every router
    max_running: int
    queued_tokens: int  # of prompts that it would compute first, if this one does not yield
    backlog_tokens: int  # of all its prompts
    step_tokens: int  # the most in one step
    decode_step_s: float  # of a step without a prompt; 0 until measured
    pace: Pace | None  # of steps with one: its own, or the other worker's until it has measured that
    filling: int = 0  # those of the requests that wait for a hand-off, which a slow step does not delay
    siblings: tuple[int, ...] = ()  # under attention DP: the running requests of each other rank, which share its steps

    @property
    def batch(self) -> int:
        """The requests by which a step's time goes: those of the rank that has most."""
        return max([min(self.requests, self.max_running), *self.siblings])

    @property
    def affected(self) -> int:
        """The requests that a slow step delays."""
        return min(self.requests, self.max_running) + sum(self.siblings)


class Stream(NamedTuple):
    """A request that a decode worker already has."""

    reply_tokens: int = 2  # expected in all; the defaults stand for another router's request
    tokens_left: int = 2
    stalls: int = 0  # gaps so far that were longer than policy.gap_ms
    first_token_s: float = 0.0  # as it was, or as estimated
    tokens_per_step: float = 1.0  # more with drafts; a step's tokens arrive together, after one gap


class Situation(NamedTuple):
    """The workers are those that the router would choose, and the matches are its predictions."""

    length: int
    uncached: int  # on the decode worker
    decode: Load
    prefill: Load
    prefill_work: int  # tokens that the prefill worker would compute; a pull counts as those that take as long
    transfer_s: float
    streams: Callable[[], list[Stream]]  # on the decode worker, its other ranks included

    def local_s(self, chunk_tokens: int | None = None) -> float | None:
        """None until a worker has measured its pace."""
        decode = self.decode
        if decode.pace is None:
            return None
        chunk = chunk_tokens if chunk_tokens and decode.batch else decode.step_tokens
        beside = decode.batch
        under_way = decode.decode_step_s if beside else 0
        return under_way + self._compute_s(decode.pace, decode.queued_tokens, self.uncached, chunk, beside)

    def remote_s(self) -> float | None:
        prefill = self.prefill
        if prefill.pace is None:
            return None
        compute_s = self._compute_s(prefill.pace, prefill.queued_tokens, self.prefill_work, prefill.step_tokens, 0)
        return compute_s + self.transfer_s

    def _compute_s(self, pace: Pace, queued: int, tokens: int, chunk: int, beside: int) -> float:
        steps = math.ceil((queued + tokens) / chunk)
        token_s = pace.token_s_at(self.length - min(tokens, self.length) / 2)
        return steps * (pace.step_s + beside * pace.decode_s) + (queued + tokens) * token_s
