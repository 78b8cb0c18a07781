"""Reads the options of a request, and makes each choice's `Sampling` from them."""

import hashlib
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.errors import RequestError
from baton.router.api import limits
from baton.router.api.fields import Fields
from baton.router.api.token_ids import check_token_ids
from baton.router.generation import Limits
from baton.sampling import Sampling

_Count = Annotated[int, Meta(ge=0)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature can overflow

# They describe the caller, and ask nothing of the reply.
_LABELS = {"user": str, "safety_identifier": str, "prompt_cache_key": str, "metadata": dict}

# Options that we lack, each with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "continue_final_message": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "service_tier": "auto",
    "skip_special_tokens": True,
    "store": False,
    "suffix": "",
    "use_beam_search": False,
}


class Options(Struct, frozen=True, kw_only=True):
    sampling: Sampling  # what all choices share
    n: int
    max_tokens: int | None  # 0 asks only for the echo
    max_tokens_field: str
    seed: int | None
    stop: list[str]
    ignore_eos: bool
    echo: bool
    cache_salt: str

    def reply_length(self, prompt_tokens: int, prompt_field: str, model: Limits, default: int) -> int:
        """The most tokens that a reply to this prompt may have."""
        room = model.max_length - prompt_tokens
        context = f"the maximum context length is {model.max_length} tokens and the prompt has {prompt_tokens}"
        if not prompt_tokens:
            raise RequestError(prompt_field, "is empty")
        if room < 1:
            raise RequestError(prompt_field, f"{context}, which leaves no room for a reply")
        length = min(default, room) if self.max_tokens is None else self.max_tokens
        if length > room:
            raise RequestError(self.max_tokens_field, f"{context}, which leaves room for {room}")
        if self.sampling.min_tokens > length:
            raise RequestError("min_tokens", f"is more than the reply's limit of {length} tokens")
        return length

    def choice_sampling(
        self, max_tokens: int, seed: int, choice: int, eos_token_ids: frozenset[int], grammar: str
    ) -> Sampling:
        stop_token_ids = {*self.sampling.stop_token_ids, *(() if self.ignore_eos else eos_token_ids)}
        return replace(
            self.sampling,
            max_tokens=max(max_tokens, 1),  # a worker always samples one
            seed=_choice_seed(seed, choice),
            stop_token_ids=tuple(sorted(stop_token_ids)),
            grammar=grammar,
        )


def read_options(request: Fields, model: Limits, max_top_logprobs: int, *, chat: bool) -> Options:
    for name, kind in _LABELS.items():
        request.take(name, kind)
    echo = not chat and request.take("echo", bool, False)
    names = [name for name in ("max_tokens", "max_completion_tokens") if name in request]
    max_tokens, max_tokens_field = min(((request.take(name, _Count), name) for name in names), default=(None, ""))
    if max_tokens == 0 and not echo:
        raise RequestError(max_tokens_field, "must be at least 1, except with echo")
    seed = request.take("seed", int)
    if seed is not None and not -(2**63) <= seed < 2**64:
        raise RequestError("seed", "must fit in 64 bits")
    top_logprobs = _read_top_logprobs(request, max_top_logprobs, chat)
    return Options(
        sampling=_read_sampling(request, model, top_logprobs and min(top_logprobs, model.vocab_size), echo),
        n=request.take("n", Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)], 1),
        max_tokens=max_tokens,
        max_tokens_field=max_tokens_field,
        seed=seed,
        stop=_read_stop(request),
        ignore_eos=request.take("ignore_eos", bool, False),
        echo=echo,
        cache_salt=request.take("cache_salt", Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)], ""),
    )


def _read_sampling(request: Fields, model: Limits, top_logprobs: int | None, echo: bool) -> Sampling:
    temperature = request.take("temperature", Annotated[float, Meta(ge=0, le=100)], 1.0)
    top_p = request.take("top_p", _Share, 1.0)
    top_k = request.take("top_k", Annotated[int, Meta(ge=-1)], 0)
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
        min_p=request.take("min_p", _Share, 0.0),
        stop_token_ids=tuple(stop_token_ids),
        top_logprobs=top_logprobs,
        prompt_logprobs=top_logprobs if echo else None,
        min_tokens=request.take("min_tokens", _Count, 0),
        logit_bias=_read_logit_bias(request, model),
        presence_penalty=request.take("presence_penalty", _Penalty, 0.0),
        frequency_penalty=request.take("frequency_penalty", _Penalty, 0.0),
        repetition_penalty=request.take("repetition_penalty", Annotated[float, Meta(ge=0.01, le=100)], 1.0),
    )


def _read_logit_bias(request: Fields, model: Limits) -> tuple[tuple[int, float], ...]:
    given = request.take("logit_bias", Annotated[dict, Meta(max_length=limits.MAX_BIASED_TOKENS)], {})
    if not all(key.isdecimal() and len(key) < 16 for key in given):
        raise RequestError("logit_bias", "its keys must be token ids")
    values = Fields(given, "logit_bias")
    biases = {int(key): values.take(key, _Bias, 0.0) for key in given}
    check_token_ids(list(biases), model, "logit_bias")
    return tuple(sorted((token, bias) for token, bias in biases.items() if bias))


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
