"""Checks lists of token ids, in slices, because a pass over millions would hold the GIL."""

from array import array
from collections.abc import Sequence

import numpy as np

from baton.errors import RequestError
from baton.router.api.fields import Fields
from baton.router.generation import Limits

_SLICE = 2**16


def take_token_ids(request: Fields, name: str) -> Sequence[int]:
    """In a large request the ids are already an array, which msgspec cannot check."""
    given = request.require(name, object)
    if isinstance(given, array):
        return given
    return Fields({request.path(name): given}).require(request.path(name), list[int])


def check_token_ids(tokens: Sequence[int], model: Limits, field: str) -> None:
    for start in range(0, len(tokens), _SLICE):
        some = tokens[start : start + _SLICE]
        for token in _extremes(some):
            if not 0 <= token < model.vocab_size:
                raise RequestError(field, f"token id {token} is outside the vocabulary, 0 to {model.vocab_size - 1}")


def _extremes(tokens: Sequence[int]) -> tuple[int, int]:
    if isinstance(tokens, array):
        view = np.asarray(tokens)
        return int(view.min()), int(view.max())
    return min(tokens), max(tokens)


def to_array(tokens: Sequence[int]) -> "array[int]":
    """Raises OverflowError for an id that takes more than 31 bits."""
    token_ids = array("i")
    for start in range(0, len(tokens), _SLICE):
        token_ids.extend(tokens[start : start + _SLICE])
    return token_ids
