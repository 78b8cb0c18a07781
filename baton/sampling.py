"""How a request's tokens are chosen, and when it ends."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True, kw_only=True):
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0  # below 2**63; the router folds the choice's index in
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int | None = None  # None reports nothing; 0, only the chosen token


class Logprobs(Struct, array_like=True):
    """Log-probabilities at one position, before temperature and truncation."""

    chosen: float
    top_ids: list[int]
    top_values: list[float]
