"""Gives sequences their blocks in every group, as the cache declaration requires."""

from collections.abc import Callable, Iterable, Sequence
from operator import or_

from baton.cache.hashing import BlockHashes
from baton.cache.matching import NO_MATCH, Holders, Match, match_prefix
from baton.cache.pool import BlockPool
from baton.cache.spec import CacheSpec, Group
from baton.images import Image

BlockIndices = dict[str, list[int]]  # by group: places in a sequence's block table
BlockNames = dict[str, dict[int, bytes]]  # by group, then by index: hashes


class BlockTable:
    """The blocks that one sequence has pinned."""

    def __init__(
        self, spec: CacheSpec, tokens: list[int], prompt_length: int, salt: str, images: tuple[Image, ...] = ()
    ) -> None:
        self.tokens = tokens
        self.prompt_length = prompt_length
        self.hashes = BlockHashes(tokens, spec.block_tokens, salt, images)
        self.blocks: dict[str, dict[int, int]] = {group.name: {} for group in spec.groups}  # index -> block
        self.unsent: list[tuple[int, int, int]] = []  # (group number, index, block) that the device has yet to learn
        self.match = NO_MATCH
        self.fork = 0  # where its tokens leave the history that the tiers hold
        self.complete = 0  # the blocks below this index are full and published
        self.capacity = 0  # every group has room for the positions below this

    @property
    def length(self) -> int:
        """A prefill worker's tokens may stop short of the prompt's end."""
        return max(len(self.tokens), self.prompt_length)


class CacheManager:
    def __init__(self, spec: CacheSpec, block_counts: dict[str, int]) -> None:
        self.spec = spec
        self.pools = {
            group.name: BlockPool(block_counts[group.name], favours_all=group.retention == "history")
            for group in spec.groups
        }
        self._shared = {group.name for group in spec.groups if spec.is_shared(group)}
        self._histories = [group for group in spec.groups if group.retention == "history"]

    @property
    def pinned(self) -> int:
        return sum(pool.pinned for pool in self.pools.values())

    @property
    def usage(self) -> float:
        return max(self.pools[group.name].pinned / self.pools[group.name].capacity for group in self._histories)

    @property
    def history_tokens(self) -> int:
        """The longest sequence that fits."""
        return min(self.pools[group.name].capacity for group in self._histories) * self.spec.block_tokens

    def match(self, table: BlockTable, tiers: Sequence[Holders] = ()) -> Match:
        """With `tiers`, as if their blocks were in the pools."""

        def holders(group: str, hashes: list[bytes]) -> Iterable[int]:
            held: Iterable[int] = self.pools[group].has(hashes)
            for tier in tiers:
                held = map(or_, held, tier(group, hashes))
            return held

        return next(match_prefix(self.spec, table.hashes, len(table.tokens), table.prompt_length, holders))[1]

    def holds(self, table: BlockTable, position: int) -> bool:
        """Whether a match could use the block of history at `position`. It is far cheaper than matching again."""
        index = position // self.spec.block_tokens
        if index >= (len(table.tokens) - 1) // self.spec.block_tokens:
            return False
        return all(self.pools[group.name].lookup(table.hashes[index]) is not None for group in self._histories)

    def missing(self, table: BlockTable, match: Match) -> BlockNames:
        """The blocks of a match elsewhere that the pools lack."""
        return {
            group.name: {i: table.hashes[i] for i in indices if self.pools[group.name].lookup(table.hashes[i]) is None}
            for group, indices in self._blocks_of(match).items()
        }

    def worth_keeping(self, table: BlockTable) -> dict[str, list[bytes]]:
        """By group, the hashes of the blocks from which a later turn could continue this sequence."""
        kept = {}
        for group in self.spec.groups:
            indices: Iterable[int] = (shareable := self._shareable(table, group))
            if group.retention == "window":  # a hand-off or a prefix hit skips the earlier ones
                own, pool = table.blocks[group.name], self.pools[group.name]
                favoured = sorted(index for index in self._favoured(table, group) if index in shareable)
                indices = [index for index in favoured if index in own or pool.lookup(table.hashes[index]) is not None]
            if hashes := [table.hashes[index] for index in indices]:
                kept[group.name] = hashes
        return kept

    def find(self, hashes: BlockNames) -> dict[str, dict[int, int]]:
        """The blocks with these hashes, likewise by group and index. Empty unless all are cached."""
        found: dict[str, dict[int, int]] = {}
        for name, places in hashes.items():
            for index, block_hash in places.items():
                if (block := self.pools[name].lookup(block_hash)) is None:
                    return {}
                found.setdefault(name, {})[index] = block
        return found

    def pin(self, blocks: dict[str, list[int]]) -> None:
        for name, ids in blocks.items():
            for block in ids:
                self.pools[name].pin(block)

    def unpin(self, blocks: dict[str, list[int]]) -> None:
        for name, ids in blocks.items():
            for block in reversed(ids):
                self.pools[name].unpin(block)

    def resume(self, table: BlockTable, match: Match, spare: int) -> bool:
        """Pin a match, and history for all known tokens, if that leaves `spare` blocks in every pool."""
        spec = self.spec
        ranges = self._ranges(table, lambda group: spec.needed(group, match.resumable))
        # Windows that are about to be rebuilt get written to, so they cannot be shared blocks.
        reusable = self._histories if match.window_floor else spec.groups
        if self._claim(table, ranges, dict.fromkeys(reusable, match.held), spare) is None:
            return False
        table.match, table.capacity = match, match.resumable
        table.complete = match.resumable // spec.block_tokens
        return True

    def lacks(self, table: BlockTable, match: Match, position: int) -> bool:
        """Whether a fill at `position` would bring anything."""
        return position > match.held or any(
            self.pools[group.name].lookup(table.hashes[index]) is None
            for group in self.spec.groups
            if group.retention == "window" and not group.private
            for index in self.spec.retained(group, position, table.length)
        )

    def reserve(self, table: BlockTable, match: Match, position: int, spare: int) -> BlockIndices | None:
        """Like `resume`, for the state at `position`. Returns the blocks that a source must fill."""
        spec, length = self.spec, table.length
        ranges = self._ranges(table, lambda group: spec.retained(group, position, length))
        # Windows are written to from `position` on, so their block there cannot be a shared one.
        reusable = dict.fromkeys(spec.groups, min(match.held, position)) | dict.fromkeys(self._histories, match.held)
        fresh = self._claim(table, ranges, reusable, spare)
        if fresh is None:
            return None
        stop = spec.blocks_for(position)
        table.match, table.capacity = match._replace(window_floor=0), stop * spec.block_tokens
        # A hand-off that stops short does so at the replay floor, where private groups are still empty.
        sent = [group.name for group in spec.groups if position == length or not group.private]
        return {name: [index for index in fresh[name] if index < stop] for name in sent}

    def reserve_match(self, table: BlockTable, match: Match, spare: int) -> BlockIndices | None:
        """Like `reserve`, for a match elsewhere. Every block is a whole one, which `publish_match` will share."""
        ranges = self._blocks_of(match)
        return self._claim(table, ranges, dict.fromkeys(ranges, match.held), spare)

    def publish_match(self, table: BlockTable) -> None:
        for name, blocks in table.blocks.items():
            for index, block in blocks.items():
                self.pools[name].publish(block, table.hashes[index], evict_last=True)

    def extend(self, table: BlockTable, stop: int) -> bool:
        """Make room for the positions below `stop`, in every group or in none."""
        if stop <= table.capacity:
            return True
        spec = self.spec
        indices = range(table.capacity // spec.block_tokens, spec.blocks_for(stop))
        if self._claim(table, dict.fromkeys(spec.groups, indices), reuse_below={}, spare=0) is None:
            return False
        table.capacity = indices.stop * spec.block_tokens
        return True

    def commit(self, table: BlockTable, position: int) -> None:
        """The positions below `position` are final: publish full blocks, and let windows expire."""
        complete = position // self.spec.block_tokens
        if complete == table.complete:
            return
        previous, table.complete = table.complete, complete
        for group in self.spec.groups:
            blocks, pool = table.blocks[group.name], self.pools[group.name]
            shareable = self._shareable(table, group)
            first = max(previous, shareable.start)
            for index, block_hash in enumerate(table.hashes.span(first, shareable.stop), first):
                if index in blocks:
                    pool.publish(blocks[index], block_hash)
            if group.retention == "window":
                first = self.spec.retained(group, position, table.length).start
                self._let_go(table, group, [index for index in blocks if index < first])

    def release(self, table: BlockTable) -> None:
        for group in self.spec.groups:
            # Last block first, because a history block is useless once an earlier one has been evicted.
            self._let_go(table, group, sorted(table.blocks[group.name], reverse=True))
        table.unsent.clear()
        table.complete = table.capacity = 0

    def _ranges(self, table: BlockTable, of_window: Callable[[Group], range]) -> dict[Group, range]:
        every_block = range(self.spec.blocks_for(len(table.tokens)))
        return {group: every_block if group.retention == "history" else of_window(group) for group in self.spec.groups}

    def _blocks_of(self, match: Match) -> dict[Group, range]:
        spec = self.spec
        windows = [group for group in spec.groups if group.retention == "window" and group.name in self._shared]
        ranges = {group: spec.needed(group, match.resumable) for group in windows if not match.window_floor}
        return dict.fromkeys(self._histories, range(spec.blocks_for(match.cached))) | ranges

    def _favoured(self, table: BlockTable, group: Group) -> set[int]:
        """Windows worth keeping: where follow-up turns diverge, and where this prompt left an earlier one."""
        spec, match = self.spec, table.match
        positions = [spec.anchor(table.prompt_length), spec.anchor(table.length), match.held, match.resumable]
        positions += [table.fork, *spec.checkpoints(table.prompt_length)]
        return {index for position in positions for index in spec.needed(group, position)}

    def _shareable(self, table: BlockTable, group: Group) -> range:
        first = table.match.window_floor // self.spec.block_tokens if group.retention == "window" else 0
        return range(first, table.complete if group.name in self._shared else 0)

    def _claim(
        self, table: BlockTable, ranges: dict[Group, range], reuse_below: dict[Group, int], spare: int
    ) -> BlockIndices | None:
        """Fill the empty places in `ranges`, all or none. Returns those that got a new block and not a cached one."""
        found: dict[str, dict[int, int | None]] = {}
        for group, indices in ranges.items():
            pool, blocks = self.pools[group.name], table.blocks[group.name]
            reusable = reuse_below.get(group, 0) // self.spec.block_tokens
            found[group.name] = {
                index: pool.lookup(table.hashes[index]) if index < reusable else None
                for index in indices
                if index not in blocks
            }
            demand = sum(block is None or not pool.is_pinned(block) for block in found[group.name].values())
            if demand + spare > pool.available:
                return None
        for number, (name, places) in enumerate(found.items()):
            pool = self.pools[name]
            for block in places.values():  # before any allocation, which might evict them
                if block is not None:
                    pool.pin(block)
            for index, cached in places.items():
                block = table.blocks[name][index] = pool.allocate() if cached is None else cached
                table.unsent.append((number, index, block))
        return {name: [index for index, block in places.items() if block is None] for name, places in found.items()}

    def _let_go(self, table: BlockTable, group: Group, indices: list[int]) -> None:
        pool, blocks, shareable = self.pools[group.name], table.blocks[group.name], self._shareable(table, group)
        favoured = self._favoured(table, group) if indices and shareable and group.retention == "window" else set()
        for index in indices:
            block = blocks.pop(index)
            if index in shareable and (index in favoured or not pool.is_published(block)):
                # Again, since an equal block that was published first may have been evicted by now.
                pool.publish(block, table.hashes[index], evict_last=index in favoured)
            pool.unpin(block)
