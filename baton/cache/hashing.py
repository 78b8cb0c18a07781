"""Chained block hashes: equal in every process, and infeasible to collide on purpose."""

from array import array
from hashlib import sha256

_HASH_BYTES = 16


class BlockHashes:
    """The hashes of the full blocks of a token list that may grow."""

    def __init__(self, tokens: list[int], block_tokens: int, salt: str) -> None:
        self._tokens = tokens
        self._block_tokens = block_tokens
        self._root = sha256(b"salt:" + salt.encode()).digest()
        self._hashes: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        hashes, size = self._hashes, self._block_tokens
        if index >= len(self._tokens) // size:
            raise IndexError(index)
        while len(hashes) <= index:
            start = len(hashes) * size
            block = array("i", self._tokens[start : start + size]).tobytes()
            hashes.append(sha256((hashes[-1] if hashes else self._root) + block).digest()[:_HASH_BYTES])
        return hashes[index]
