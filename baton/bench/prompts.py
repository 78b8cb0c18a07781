"""Spells out a request's prompt. A token depends only on the salt, its block's hash id and its place in the block."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.bench.workload import CHARACTERS_PER_TOKEN, Message, Request, estimate_tokens

DEFAULT_VOCAB_SIZE = 32_000
MIN_VOCAB_SIZE = 8

# With a space in front, each is one token in common vocabularies.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing world life hand part child eye place work week case point number group problem "
    "fact water room mother area money story month book job word side kind head house friend father power hour game "
    "line end law car city name team idea body back face level office door health art war party result change reason"
).split()


class Prompts(Struct, frozen=True):
    block_tokens: int
    vocab_size: int = DEFAULT_VOCAB_SIZE
    salt: int = 0  # prompts with different salts share nothing

    @property
    def id_range(self) -> range:
        margin = self.vocab_size // 8  # special tokens lie at either end of a vocabulary
        return range(margin, self.vocab_size - margin)

    def token_ids(self, request: Request) -> list[int]:
        return (self.id_range.start + self._noise(request) % np.uint64(len(self.id_range))).tolist()

    def text(self, request: Request) -> str:
        if request.has_text:
            return "\n\n".join(message["content"] for message in self.messages(request))
        return " ".join(self._words(request))

    def messages(self, request: Request) -> list[dict[str, str]]:
        """They end with one from the user, wherever the prompt is cut."""
        length, messages = request.prompt_tokens, request.messages or (Message("user", request.prompt_tokens),)
        if messages[-1].end > length:
            messages = messages[: 1 + sum(message.end < length for message in messages)]
        words, start = [] if request.has_text else self._words(request), 0
        spelt: list[dict[str, str]] = []
        for number, message in enumerate(messages, 1):
            end = min(message.end, length)
            size = max(1, end - start)  # scaling may leave a message no tokens of its own
            content = _fit(message.text, size) if message.text else " ".join(words[end - size : end])
            role = "user" if number == len(messages) else message.role
            if spelt and spelt[-1]["role"] == role:
                spelt[-1]["content"] += f" {content}"
            else:
                spelt.append({"role": role, "content": content})
            start = end
        if request.has_text:
            spelt[0]["content"] = f"[{self.salt}] {spelt[0]['content']}"
        return spelt

    def _words(self, request: Request) -> list[str]:
        return [_WORDS[choice] for choice in (self._noise(request) % np.uint64(len(_WORDS))).tolist()]

    def _noise(self, request: Request) -> NDArray[np.uint64]:
        salt, *ids = (value % 2**64 for value in (self.salt, *request.hash_ids))
        keys = _mix(np.array(ids, np.uint64) ^ _mix(np.array([salt], np.uint64)))
        places = np.arange(min(self.block_tokens, request.prompt_tokens), dtype=np.uint64)
        return _mix(keys[:, None] + places).ravel()[: request.prompt_tokens]


def _fit(text: str, tokens: int) -> str:
    """Cut or repeated to about so many tokens."""
    if estimate_tokens(text) == tokens:
        return text
    length = tokens * CHARACTERS_PER_TOKEN
    return (text * (length // len(text) + 1))[:length]


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
