"""Reads the options of a request, and makes each choice's `Sampling` from them."""

import hashlib
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.errors import RequestError
from baton.router.api import limits
from baton.router.api.fields import Fields
from baton.router.generation import Limits
from baton.sampling import Sampling

_Positive = Annotated[int, Meta(ge=1)]
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature can overflow

# They describe the caller, and ask nothing of the reply.
_LABELS = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "metadata": dict}

# Options that we lack, each with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "continue_final_message": False,
    "echo": False,
    "frequency_penalty": 0,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "modalities": ["text"],
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "service_tier": "auto",
    "skip_special_tokens": True,
    "store": False,
    "suffix": "",
    "use_beam_search": False,
}


class Options(Struct, frozen=True, kw_only=True):
    n: int
    max_tokens: int | None
    max_tokens_field: str
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    stop: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    top_logprobs: int | None
    cache_salt: str

    def sampling(self, max_tokens: int, seed: int, choice: int, eos_token_ids: frozenset[int]) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=_choice_seed(seed, choice),
            stop_token_ids=tuple(sorted({*self.stop_token_ids, *(() if self.ignore_eos else eos_token_ids)})),
            top_logprobs=self.top_logprobs,
        )


def read_options(request: Fields, model: Limits, max_top_logprobs: int, *, chat: bool) -> Options:
    for name, kind in _LABELS.items():
        request.take(name, kind)
    token_limits = [(request.take(name, _Positive), name) for name in ("max_tokens", "max_completion_tokens")]
    max_tokens, max_tokens_field = min((limit for limit in token_limits if limit[0]), default=(None, ""))
    temperature = request.take("temperature", Annotated[float, Meta(ge=0, le=100)], 1.0)
    top_p = request.take("top_p", Annotated[float, Meta(ge=0, le=1)], 1.0)
    top_k = request.take("top_k", Annotated[int, Meta(ge=-1)], 0)
    if top_p == 0:  # the smallest nucleus is the likeliest token
        top_p, top_k = 1.0, 1
    seed = request.take("seed", int)
    if seed is not None and not -(2**63) <= seed < 2**64:
        raise RequestError("seed", "must fit in 64 bits")
    stop_token_ids = request.take(
        "stop_token_ids", Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)], []
    )
    check_token_ids(stop_token_ids, model, "stop_token_ids")
    top_logprobs = _read_top_logprobs(request, max_top_logprobs, chat)
    return Options(
        n=request.take("n", Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)], 1),
        max_tokens=max_tokens,
        max_tokens_field=max_tokens_field,
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=top_p,
        seed=seed,
        stop=_read_stop(request),
        stop_token_ids=stop_token_ids,
        ignore_eos=request.take("ignore_eos", bool, False),
        top_logprobs=top_logprobs and min(top_logprobs, model.vocab_size),
        cache_salt=request.take("cache_salt", Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)], ""),
    )


def check_token_ids(tokens: list[int], model: Limits, field: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < model.vocab_size:
            raise RequestError(field, f"token id {token} is outside the vocabulary, 0 to {model.vocab_size - 1}")


def _read_stop(request: Fields) -> list[str]:
    given = request.take("stop", str | list[str], [])
    stop = [given] if isinstance(given, str) else given
    if len(stop) > limits.MAX_STOP_STRINGS or any(len(text) > limits.MAX_STOP_LENGTH for text in stop):
        problem = f"the limit is {limits.MAX_STOP_STRINGS} strings of {limits.MAX_STOP_LENGTH} characters each"
        raise RequestError("stop", problem)
    return [text for text in stop if text]


def _read_top_logprobs(request: Fields, limit: int, chat: bool) -> int | None:
    """Chat has a switch and a count. Completions have only a count, under the switch's name."""
    field = "top_logprobs" if chat else "logprobs"
    count = request.take(field, Annotated[int, Meta(ge=0)] | bool)
    if count is True:
        raise RequestError(field, "must be a number of tokens")
    if count and count > limit:
        raise RequestError(field, f"must be at most {limit} (router.max_top_logprobs)")
    if not chat:
        return None if count is False else count
    if request.take("logprobs", bool, False):
        return count or 0
    if count:
        raise RequestError(field, "needs logprobs to be true")
    return None


def _choice_seed(seed: int, choice: int) -> int:
    """Hashed, not added, so that choice 1 of one seed is not choice 0 of the next."""
    if choice == 0 and 0 <= seed < 2**63:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed % 2**64} {choice}".encode(), digest_size=8).digest()) >> 1
