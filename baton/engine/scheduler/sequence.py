"""One request inside an engine."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from baton.cache.manager import BlockIndices, BlockTable
from baton.cache.matching import Match
from baton.cache.spec import CacheSpec
from baton.messages import Bypass, Job, Loan
from baton.sampling import FinishReason, Logprobs, Sample

_RESTORES = 3  # for one sequence: a failed one may leave a shorter prefix to try, and a preemption may undo one


class State(Enum):
    WAITING = auto()  # holds nothing
    RESTORING = auto()  # holds reserved blocks, which will join the prefix cache; it then waits again
    FILLING = auto()  # holds reserved blocks, which a source is filling
    FILLED = auto()  # holds those blocks, and waits for a row
    RUNNING = auto()  # holds blocks and a row
    ENDED = auto()  # holds them only until its launched steps have run


class Rank(NamedTuple):
    """The lowest goes first."""

    priority: int
    yields: bool  # the router expects it to miss its first-token target anyway
    arrival: int


@dataclass
class Fill:
    """The state at `position`, which a sequence gets from a source unless `bypass` applies to its match."""

    position: int
    bypass: Bypass
    is_needed: bool = False  # going by the latest match
    wanted: BlockIndices = field(default_factory=dict)  # the reserved blocks that the source must fill
    first_token: Sample | None = None  # comes with the blocks if `position` is the end of the tokens


class Restore(NamedTuple):
    """A longer match than the pools have, in this worker's tiers or on a peer."""

    start: int  # the tokens that the pools have cached
    match: Match
    loan: Loan | None = None  # set if a peer has it


class Sequence:
    """A job whose tokens stop short of its prompt's length is computed that far, and never sampled."""

    def __init__(
        self,
        spec: CacheSpec,
        key: int,
        job: Job,
        *,
        fill: Fill | None = None,
        chunk_tokens: int | None = None,
        yields: bool = False,
        loan: Loan | None = None,
    ) -> None:
        self.key = key
        self.job = job
        self.tokens = list(job.tokens)  # the prompt, then whatever has been generated, here or elsewhere
        self.table = BlockTable(spec, self.tokens, job.prompt_length, job.cache_salt, job.images)
        self.end = job.prompt_length + job.sampling.max_tokens
        # Scoring a prompt takes every layer at every position: no replay, and no prefix hit.
        self.scores_prompt = job.sampling.prompt_logprobs is not None and len(self.tokens) == job.prompt_length
        self._reply_floor = spec.replay_floor(job.prompt_length)
        self.replay_floor = 0 if self.scores_prompt else self._reply_floor
        self.prompt_logprobs: list[Logprobs] = []
        self.grammar: Future[Any] | None = None  # compiled beside the engine; the sequence gets no row until it is
        self.fill = fill
        self.loan = loan  # until it has been used or passed over
        self.restore: Restore | None = None  # by its latest match
        self.restores_left = _RESTORES
        self.chunk_tokens = chunk_tokens  # the most prompt tokens in a step that holds it, unless it is alone
        self.rank = Rank(job.priority, yields, 0)
        self.state = State.WAITING
        self.leader: tuple[Sequence, int] | None = None  # another, and how many of its blocks this one waits for
        self.held = self.expected_tokens = 0  # by its latest match: the history cached, and the tokens to compute here
        self.row = 0  # in the device's tables; 0 is for padding
        self.computed = 0  # positions whose state is final
        self.in_flight = 0  # positions in launched steps; with drafts, at most this many

    @property
    def next_position(self) -> int:
        return self.computed + self.in_flight

    @property
    def tokens_to_compute(self) -> int:
        return len(self.tokens) - 1 - self.computed if self.state is State.RUNNING else self.expected_tokens

    @property
    def is_decoding(self) -> bool:
        reached = self.computed + self.in_flight
        return reached >= max(len(self.tokens) - 1, self.job.prompt_length) and not self.only_scores

    @property
    def only_scores(self) -> bool:
        """Whether this pass gives no reply, because one without replay would differ from the request's own."""
        return self.scores_prompt and self._reply_floor > 0

    def finish_scoring(self) -> None:
        self.scores_prompt, self.replay_floor = False, self._reply_floor

    @property
    def needs_fill(self) -> bool:
        return self.fill is not None and self.fill.is_needed

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.job.sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.end else None
