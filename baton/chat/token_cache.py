"""Remembers the tokens of recent prompts' segments, so that a conversation's next turn tokenises only what is new."""

import hashlib
import threading
from array import array
from collections import OrderedDict

MAX_BYTES = 128 * 2**20  # about 30 million tokens

_ENTRY_BYTES = 256  # what an entry takes besides its tokens


class TokenCache:
    """Drops the least recently used entries. Any thread may call any method."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, array] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes = 0

    @staticmethod
    def key(salt: str, text: str) -> bytes:
        """Tenants with different salts share no entry, so that one cannot tell by timing what another has sent."""
        digest = hashlib.blake2b(f"{len(salt)}:{salt}".encode(), digest_size=32)
        digest.update(text.encode())
        return digest.digest()

    def get(self, key: bytes) -> array | None:
        with self._lock:
            tokens = self._entries.get(key)
            if tokens is not None:
                self._entries.move_to_end(key)
            return tokens

    def put(self, key: bytes, tokens: array) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = tokens
                self.bytes += _size(tokens)
            while self.bytes > self._max_bytes:
                self.bytes -= _size(self._entries.popitem(last=False)[1])


def _size(tokens: array) -> int:
    return _ENTRY_BYTES + len(tokens) * tokens.itemsize
