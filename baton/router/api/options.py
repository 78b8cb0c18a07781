"""Reads the options that every API shares, and makes each choice's `Sampling` from them."""

import hashlib
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.errors import RequestError
from baton.router.api import limits
from baton.router.api.failures import ContextOverflowError
from baton.router.api.fields import Fields
from baton.router.api.token_ids import check_token_ids
from baton.router.generation import Limits
from baton.sampling import Sampling

Count = Annotated[int, Meta(ge=0)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature can overflow

# These fields describe the caller, and ask nothing of the reply.
_LABELS = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "metadata": dict}


class ModelInfo(Struct, frozen=True):
    """What a request's options are checked against and filled in from."""

    limits: Limits
    sampling_defaults: Mapping[str, float]
    max_top_logprobs: int


class MaxTokens(Struct, frozen=True):
    """How long a reply may be."""

    count: int | None = None  # None is all the room left; 0 asks only for the echo
    field: str = "max_tokens"
    clamp: bool = True  # a count over the room left is cut down to it, instead of being refused

    def fit(self, prompt_tokens: int, prompt_field: str, max_length: int) -> int:
        """The most tokens that a reply to this prompt may have."""
        room = max_length - prompt_tokens
        if not prompt_tokens:
            raise RequestError(prompt_field, "is empty")
        if room < 1:
            raise ContextOverflowError(prompt_field, prompt_tokens, max_length)
        if self.count is None or (self.count > room and self.clamp):
            return room
        if self.count > room:
            raise ContextOverflowError(self.field, prompt_tokens, max_length)
        return self.count


class Options(Struct, frozen=True, kw_only=True):
    sampling: Sampling  # what all choices share
    max_tokens: MaxTokens
    seed: int | None
    stop: list[str]
    ignore_eos: bool
    skip_special_tokens: bool
    cache_salt: str
    priority: int
    n: int = 1
    echo: bool = False

    def choice_sampling(self, max_tokens: int, seed: int, choice: int, eos_token_ids: frozenset[int]) -> Sampling:
        stop_token_ids = {*self.sampling.stop_token_ids, *(() if self.ignore_eos else eos_token_ids)}
        return replace(
            self.sampling,
            max_tokens=max(max_tokens, 1),  # a worker always samples one token
            seed=_choice_seed(seed, choice),
            stop_token_ids=tuple(sorted(stop_token_ids)),
        )


def read_options(request: Fields, model: ModelInfo, max_tokens: MaxTokens, stop_field: str = "stop") -> Options:
    for name, kind in _LABELS.items():
        request.take(name, kind)
    seed = request.take("seed", int)
    if seed is not None and not -(2**63) <= seed < 2**64:
        raise RequestError("seed", "must fit in 64 bits")
    return Options(
        sampling=_read_sampling(request, model.limits, model.sampling_defaults),
        max_tokens=max_tokens,
        seed=seed,
        stop=_read_stop(request, stop_field),
        ignore_eos=request.take("ignore_eos", bool, False),
        skip_special_tokens=request.take("skip_special_tokens", bool, True),
        cache_salt=request.take("cache_salt", Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)], ""),
        priority=request.take("priority", _Priority, 0),
    )


def _read_sampling(request: Fields, model: Limits, defaults: Mapping[str, float]) -> Sampling:
    def take(name: str, kind: object, neutral: float) -> float:
        return request.take(name, kind, defaults.get(name, neutral))

    temperature = take("temperature", Annotated[float, Meta(ge=0, le=100)], 1.0)
    top_p = take("top_p", _Share, 1.0)
    top_k = int(take("top_k", Annotated[int, Meta(ge=-1)], 0))
    if top_p == 0:  # the smallest nucleus is the likeliest token
        top_p, top_k = 1.0, 1
    stop_token_ids = request.take(
        "stop_token_ids", Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)], []
    )
    check_token_ids(stop_token_ids, model, "stop_token_ids")
    return Sampling(
        max_tokens=1,
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=top_p,
        min_p=take("min_p", _Share, 0.0),
        stop_token_ids=tuple(stop_token_ids),
        min_tokens=request.take("min_tokens", Count, 0),
        logit_bias=_read_logit_bias(request, model),
        presence_penalty=take("presence_penalty", _Penalty, 0.0),
        frequency_penalty=take("frequency_penalty", _Penalty, 0.0),
        repetition_penalty=take("repetition_penalty", Annotated[float, Meta(ge=0.01, le=100)], 1.0),
    )


def _read_logit_bias(request: Fields, model: Limits) -> tuple[tuple[int, float], ...]:
    given = request.take("logit_bias", Annotated[dict, Meta(max_length=limits.MAX_BIASED_TOKENS)], {})
    if not all(key.isdecimal() and len(key) < 16 for key in given):
        raise RequestError("logit_bias", "its keys must be token ids")
    values = Fields(given, "logit_bias")
    biases = {int(key): values.take(key, _Bias, 0.0) for key in given}
    check_token_ids(list(biases), model, "logit_bias")
    return tuple(sorted((token, bias) for token, bias in biases.items() if bias))


def _read_stop(request: Fields, field: str) -> list[str]:
    given = request.take(field, str | list[str], [])
    stop = [given] if isinstance(given, str) else given
    if len(stop) > limits.MAX_STOP_STRINGS or any(len(text) > limits.MAX_STOP_LENGTH for text in stop):
        problem = f"the limit is {limits.MAX_STOP_STRINGS} strings of {limits.MAX_STOP_LENGTH} characters each"
        raise RequestError(field, problem)
    return [text for text in stop if text]


def _choice_seed(seed: int, choice: int) -> int:
    """The choice's index is hashed in. If it were added, choice 1 of one seed would be choice 0 of the next."""
    if choice == 0 and 0 <= seed < 2**63:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed % 2**64} {choice}".encode(), digest_size=8).digest()) >> 1
