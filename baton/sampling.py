"""How a request's tokens are chosen, and when it ends."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]


class ReasoningLimit(Struct, frozen=True, array_like=True):
    """From this position in a reply that lacks the token so far, it is forced as soon as the grammar allows it.

    A grammar that counted tokens would keep a row for each, and be slow to copy for drafts.
    """

    position: int
    closing_token: int


class Sampling(Struct, frozen=True, kw_only=True):
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0  # after temperature, top-k and top-p, drop tokens below this share of the likeliest
    seed: int = 0  # below 2**63; the router folds the choice's index in
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int | None = None  # None reports nothing; 0, only the chosen token
    prompt_logprobs: int | None = None  # the same, for every prompt token but the first
    min_tokens: int = 0  # stop tokens are barred until the reply is this long
    logit_bias: tuple[tuple[int, float], ...] = ()
    presence_penalty: float = 0.0  # these two count the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one, the prompt's too
    grammar: str = ""  # in a form that llguidance takes; the reply follows it from its first token
    grammar_id: int = 0  # the same for a request's choices, which then share one compiled grammar
    reasoning_limit: ReasoningLimit | None = None  # only with a grammar


class Logprobs(Struct, array_like=True):
    """Log-probabilities at one position, before penalties, grammar, temperature and truncation."""

    chosen: float
    top_ids: list[int]
    top_values: list[float]


class Sample(Struct, array_like=True, gc=False):
    """What one step drew for one sequence: the drafts that it accepted, and one token more."""

    tokens: list[int]
    logprobs: list[Logprobs] = []  # one for each token, if they were asked for
    drafted: int = 0
    accepted: int = 0  # also those past the sequence's end
