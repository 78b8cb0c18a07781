"""Spells out a request's prompt. A token depends only on the salt, its block's hash id and its place in the block."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.bench.workload import Request

# With a space in front, each is one token in common vocabularies.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing world life hand part child eye place work week case point number group problem "
    "fact water room mother area money story month book job word side kind head house friend father power hour game "
    "line end law car city name team idea body back face level office door health art war party result change reason"
).split()


class Prompts(Struct, frozen=True):
    block_tokens: int
    vocab_size: int = 32_000
    salt: int = 0  # prompts with different salts share nothing

    def token_ids(self, request: Request) -> list[int]:
        margin = self.vocab_size // 8  # special tokens lie at either end of a vocabulary
        return (margin + self._noise(request) % np.uint64(self.vocab_size - 2 * margin)).tolist()

    def text(self, request: Request) -> str:
        choices = (self._noise(request) % np.uint64(len(_WORDS))).tolist()
        return " ".join([_WORDS[choice] for choice in choices])

    def _noise(self, request: Request) -> NDArray[np.uint64]:
        salt, *ids = (value % 2**64 for value in (self.salt, *request.hash_ids))
        keys = _mix(np.array(ids, np.uint64) ^ _mix(np.array([salt], np.uint64)))
        places = np.arange(min(self.block_tokens, request.prompt_tokens), dtype=np.uint64)
        return _mix(keys[:, None] + places).ravel()[: request.prompt_tokens]


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
