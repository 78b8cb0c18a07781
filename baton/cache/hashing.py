"""Chained block hashes: equal in every process, and infeasible to collide on purpose."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from baton.images import Image

HASH_BYTES = 16


class BlockHashes:
    """The hashes of the full blocks of a token list that may grow."""

    def __init__(self, tokens: Sequence[int], block_tokens: int, salt: str, images: tuple[Image, ...] = ()) -> None:
        self._tokens = tokens
        self.block_tokens = block_tokens
        self._images = images
        self._root = sha256(b"salt:" + salt.encode()).digest()
        self._hashes: list[bytes] = []

    @property
    def full_blocks(self) -> int:
        return len(self._tokens) // self.block_tokens

    def __getitem__(self, index: int) -> bytes:
        hashes, size = self._hashes, self.block_tokens
        while len(hashes) <= index:
            start = len(hashes) * size
            if start + size > len(self._tokens):
                raise IndexError(index)
            block = array("i", self._tokens[start : start + size]).tobytes()
            # Hashed with the block where it starts; later blocks inherit that through the chain.
            for image in self._images:
                if start <= image.start < start + size:
                    block += image.start.to_bytes(8) + image.digest
            hashes.append(sha256((hashes[-1] if hashes else self._root) + block).digest()[:HASH_BYTES])
        return hashes[index]

    def span(self, start: int, stop: int) -> list[bytes]:
        if stop > len(self._hashes):
            self[stop - 1]
        return self._hashes[start:stop]

    def adopt(self, known: Sequence[bytes]) -> None:
        """Take the first blocks' hashes as given."""
        self._hashes = list(known)

    def splits_image(self, position: int) -> bool:
        return any(image.indivisible and image.start < position < image.stop for image in self._images)
