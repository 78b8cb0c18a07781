"""One request inside an engine."""

from collections.abc import Callable
from enum import Enum, auto

from baton.cache.manager import BlockIndices, BlockTable
from baton.cache.spec import CacheSpec
from baton.engine.sampling.grammar import Steering
from baton.messages import Bypass, Job
from baton.sampling import FinishReason, Logprobs


class State(Enum):
    WAITING = auto()  # holds nothing
    RECEIVING = auto()  # holds a reservation, which a peer is filling
    RUNNING = auto()
    ENDED = auto()  # holds its blocks only until its launched steps have run


class Sequence:
    def __init__(self, spec: CacheSpec, request: int, job: Job, steering: Steering | None = None) -> None:
        self.request = request
        self.tokens = list(job.tokens)  # the prompt, then whatever has been generated, here or elsewhere
        self.prompt_length = job.prompt_length
        self.images = job.images
        self.sampling = job.sampling
        self.steering = steering
        self.end = job.prompt_length + job.sampling.max_tokens
        # Scoring a prompt takes every layer at every position: no replay, and no prefix hit.
        self.scores_prompt = job.sampling.prompt_logprobs is not None
        self.prompt_logprobs: list[Logprobs] = []
        self.replay_floor = 0 if self.scores_prompt else spec.replay_floor(job.prompt_length)
        self.table = BlockTable(spec, self.tokens, job.prompt_length, job.cache_salt, job.images)
        self.bypass: Bypass | None = None  # when to compute the prompt here rather than reserve for it; None is always
        self.handoff_at = len(job.tokens)  # short of the last token, a hand-off brings no sample
        self.chunk_tokens: int | None = None  # the most of its prompt in a step, unless it is alone
        self.yields = False  # prompts that do not are computed first
        self.expects_peer = False  # while waiting: whether it would be received, going by its match on arrival
        self.expected_tokens = 0  # until it runs: how many would be computed here, likewise
        self.lendable = 0  # while receiving: the prefix that was cached whole, windows included
        self.pause_at: int | None = None  # end here, without sampling
        self.state = State.WAITING
        self.row = 0  # in the device's tables; 0 is for padding
        self.row_is_set = False
        self.computed = 0  # positions whose state is final
        self.in_flight = 0  # positions in launched steps; with drafts, at most this many
        self.wanted: BlockIndices = {}  # while receiving
        self.on_computed: Callable[[Sequence], None] | None = None  # a sender's; called before any window expires

    @property
    def next_position(self) -> int:
        return self.computed + self.in_flight

    @property
    def tokens_to_compute(self) -> int:
        if self.state is State.RUNNING:
            return len(self.tokens) - 1 - self.computed
        return self.expected_tokens

    @property
    def is_decoding(self) -> bool:
        return self.next_position >= max(len(self.tokens) - 1, self.prompt_length)

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            return "stop"
        if self.steering:
            self.steering.append(token)
        return "length" if len(self.tokens) >= self.end else None
