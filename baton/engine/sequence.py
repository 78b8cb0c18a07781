"""One request inside an engine."""

from collections.abc import Callable
from enum import Enum, auto

from baton.cache.manager import BlockIndices, Holding
from baton.cache.spec import CacheSpec
from baton.sampling import FinishReason, Sampling


class State(Enum):
    WAITING = auto()  # holds nothing
    RECEIVING = auto()  # holds a reservation, which a peer is filling
    RUNNING = auto()
    ENDED = auto()  # holds its blocks only until its launched steps have run


class Sequence:
    def __init__(
        self,
        spec: CacheSpec,
        request: int,
        tokens: list[int],
        prompt_length: int,
        sampling: Sampling,
        salt: str = "",
        local_limit: int | None = None,
    ) -> None:
        self.request = request
        self.tokens = tokens  # the prompt, then whatever has been generated, here or elsewhere
        self.sampling = sampling
        self.end = prompt_length + sampling.max_tokens
        self.replay_floor = spec.replay_floor(prompt_length)
        self.local_limit = local_limit  # with a longer uncached suffix, reserve for a hand-off; None never does
        self.holding = Holding(spec, tokens, prompt_length, salt)
        self.state = State.WAITING
        self.row = 0  # in the device's tables; 0 is for padding
        self.computed = 0  # positions whose state is final
        self.in_flight = 0  # positions in launched steps
        self.wanted: BlockIndices = {}  # while receiving
        self.on_computed: Callable[[Sequence], None] | None = None  # called before any window expires

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.end else None
