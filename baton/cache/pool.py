"""The blocks of one cache group."""

from collections import OrderedDict
from collections.abc import Iterator

SCRATCH_BLOCK = 0


class BlockPool:
    """Each block is pinned, evictable (published and unpinned) or free. Favoured blocks are evicted last."""

    def __init__(self, blocks: int, *, favours_all: bool = False) -> None:
        self.capacity = blocks - 1  # block 0 is scratch, and is never allocated
        self._free = list(range(blocks - 1, SCRATCH_BLOCK, -1))
        self._pins: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.allocations = [0] * blocks  # by block; a copy is sound if its block's count has not changed meanwhile
        self._favours_all = favours_all
        self._favoured: set[int] = set()
        # In order of eviction, each with the least recently used first:
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._spilled: OrderedDict[int, None] = OrderedDict()
        self._evictable_last: OrderedDict[int, None] = OrderedDict()
        self._changes: dict[bytes, bool] = {}

    @property
    def pinned(self) -> int:
        return len(self._pins)

    @property
    def available(self) -> int:
        return self.capacity - len(self._pins)

    def lookup(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def has(self, hashes: list[bytes]) -> Iterator[bool]:
        return map(self._block_of.__contains__, hashes)

    def is_pinned(self, block: int) -> bool:
        return block in self._pins

    def is_published(self, block: int) -> bool:
        return block in self._hash_of

    def is_free(self, block: int) -> bool:
        return block != SCRATCH_BLOCK and block not in self._pins and block not in self._hash_of

    def allocate(self) -> int:
        """A pinned block with undefined content. The caller has checked `available`."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = (self._evictable or self._spilled or self._evictable_last).popitem(last=False)
            block_hash = self._hash_of.pop(block)
            del self._block_of[block_hash]
            self._favoured.discard(block)
            self._changes[block_hash] = False
        self._pins[block] = 1
        self.allocations[block] += 1
        return block

    def pin(self, block: int) -> None:
        if block not in self._pins:
            del (self._spilled if block in self._spilled else self._queue_of(block))[block]
        self._pins[block] = self._pins.get(block, 0) + 1

    def unpin(self, block: int) -> None:
        if pins := self._pins.pop(block) - 1:
            self._pins[block] = pins
        elif block in self._hash_of:
            self._queue_of(block)[block] = None
        else:
            self._free.append(block)

    def publish(self, block: int, block_hash: bytes, *, evict_last: bool = False) -> None:
        """Make a pinned, complete block findable.

        If another block already has this hash, that block is marked as recently used instead.
        """
        published = self._block_of.setdefault(block_hash, block)
        if published not in self._hash_of:
            self._hash_of[block] = block_hash
            self._changes[block_hash] = True
        if published == block and not evict_last:
            return
        self.pin(published)
        if evict_last:
            self._favoured.add(published)
        self.unpin(published)

    def spill(self, horizon: int) -> list[bytes]:
        """The favoured blocks that the next `horizon` allocations would evict, and that no earlier call has named."""
        due = horizon - len(self._free) - len(self._evictable) - len(self._spilled)
        if due < horizon / 8 or not self._evictable_last:  # so that they come in batches
            return []
        blocks = [self._evictable_last.popitem(last=False)[0] for _ in range(min(due, len(self._evictable_last)))]
        self._spilled.update(dict.fromkeys(blocks))
        return [self._hash_of[block] for block in blocks]

    def flush(self) -> None:
        """No block can be found any more. Pinned ones stay with their holders."""
        for queue in (self._evictable, self._spilled, self._evictable_last):
            self._free += queue
            queue.clear()
        self._changes |= dict.fromkeys(self._block_of, False)
        self._block_of, self._hash_of, self._favoured = {}, {}, set()

    def published(self) -> list[bytes]:
        return list(self._block_of)

    def take_changes(self) -> dict[bytes, bool]:
        """Whether each hash that changed since the last call is now present."""
        changes, self._changes = self._changes, {}
        return changes

    def _queue_of(self, block: int) -> OrderedDict[int, None]:
        return self._evictable_last if self._favours_all or block in self._favoured else self._evictable
