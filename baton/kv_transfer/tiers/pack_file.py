"""A pack as a file. docs/cache-tiers.md documents this format, and every later release must read it."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from baton.cache.hashing import HASH_BYTES
from baton.kv_transfer.staging import Rows
from baton.kv_transfer.tiers.tier import MOST_IN_A_PACK, DamagedError

VERSION = 1
_MAGIC = b"BATON-KV"
_FIXED = struct.Struct("<8sIIQ16s64s")  # magic, version, blocks, bytes in a block, namespace, group
_ENTRY_BYTES = HASH_BYTES + 8


class Header(NamedTuple):
    namespace: bytes
    group: str
    block_bytes: int
    hashes: bytes
    checksums: bytes

    @property
    def file_bytes(self) -> int:
        return _FIXED.size + len(self.hashes) // HASH_BYTES * (_ENTRY_BYTES + self.block_bytes)


def write(path: str, header: Header, rows: Rows) -> None:
    """Not synced: what a power cut leaves of the file fails its checks."""
    fixed = _FIXED.pack(_MAGIC, VERSION, len(rows), header.block_bytes, header.namespace, header.group.encode())
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(fixed + header.hashes + header.checksums)
        file.write(rows.data)


def read_header(path: str, size: int) -> Header:
    """`size` is the file's."""
    with _opened(path) as descriptor:
        fixed = os.pread(descriptor, _FIXED.size, 0).ljust(_FIXED.size, b"\0")
        magic, version, blocks, block_bytes, namespace, group = _FIXED.unpack(fixed)
        is_whole = 0 < blocks <= MOST_IN_A_PACK and size == _FIXED.size + blocks * (_ENTRY_BYTES + block_bytes)
        if (magic, version) != (_MAGIC, VERSION) or not is_whole:
            raise DamagedError(f"{path} is not a whole pack")
        entries = os.pread(descriptor, blocks * _ENTRY_BYTES, _FIXED.size)
    hashes, checksums = entries[: blocks * HASH_BYTES], entries[blocks * HASH_BYTES :]
    return Header(namespace, group.rstrip(b"\0").decode(errors="replace"), block_bytes, hashes, checksums)


def read_rows(path: str, blocks: int, first: int, rows: Rows) -> None:
    """`blocks` is how many the file holds."""
    with _opened(path) as descriptor:
        if os.preadv(descriptor, [rows.data], _FIXED.size + blocks * _ENTRY_BYTES + first * rows.shape[1]) < rows.size:
            raise DamagedError(f"{path} has been cut short")


@contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)  # a pipe in its place must not hold us
    try:
        yield descriptor
    finally:
        os.close(descriptor)
