"""Which bytes of a parcel each of a worker's ranks has. A parcel has the same bytes under any layout.

A block's fields are laid out in **bands**, one for each number of heads by which ranks divide them, and head by head
within a band. A field that is not divided counts as one head. So a rank's heads lie together, and one read moves them.
Several ranks may **hold** a head. The first of them **owns** it: it alone packs that head, and fetches it from a peer.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from baton.cache.spec import ITEM_BYTES, CacheSpec, Field, Group, held_heads
from baton.errors import ConfigError
from baton.kernels.kv_cache.parcel import Run

_WORD_BYTES = 4

Heads = Callable[[int], range]  # the heads that are meant, of a band that has so many
Piece = tuple[int, int]  # offset and size


class _Section(NamedTuple):
    """Of a field's block, which is [rows, each section's heads, bytes]."""

    heads: int
    rows: int
    width: int  # bytes of one head in a row


def held(rank: int, ranks: int) -> Heads:
    return lambda heads: held_heads(heads, rank, ranks)


def owned(rank: int, ranks: int) -> Heads:
    return lambda heads: range(-(-rank * heads // ranks), -(-(rank + 1) * heads // ranks))


class GroupShards:
    def __init__(self, spec: CacheSpec, group: Group, ranks: int) -> None:
        self.block_bytes = spec.block_bytes(group)
        self._fields = [_sections(field, spec.block_tokens, ranks) for field in group.fields]
        self._head_bytes = Counter[int]()  # by band
        for heads, rows, width in (section for sections in self._fields for section in sections):
            self._head_bytes[heads] += rows * width
        self._starts, start = {}, 0
        for heads in sorted(self._head_bytes):
            self._starts[heads], start = start, start + heads * self._head_bytes[heads]

    def has_any(self, wanted: Heads) -> bool:
        return any(map(wanted, self._starts))

    def runs(self, offsets: list[int], rank: int, ranks: int, *, packing: bool) -> Iterator[Run]:
        """What a rank copies. `offsets` are those of the fields in its arena.

        The ranks' checksums add up to a lone rank's: the holders of a head weigh it by numbers that add up to 1.
        """
        columns, own = dict(self._starts), owned(rank, ranks)
        for offset, sections in zip(offsets, self._fields, strict=True):
            pitch = sum(len(held_heads(heads, rank, ranks)) * width for heads, _, width in sections)
            for heads, rows, width in sections:
                for head in held_heads(heads, rank, ranks):
                    if head in own(heads) or not packing:
                        column, copies = columns[heads] + head * self._head_bytes[heads], max(1, ranks // heads)
                        weight = 1 if packing else 3 - 2 * copies if head in own(heads) else 2
                        yield Run(offset, rows * pitch, column, rows * width, width, pitch, weight)
                    offset += width
                columns[heads] += rows * width

    def pieces(self, blocks: int, wanted: Heads, ranks: int) -> dict[int, list[Piece]]:
        """Where the wanted heads of so many blocks lie, by their owner among `ranks`."""
        in_a_block: defaultdict[int, list[Piece]] = defaultdict(list)
        for heads, start in self._starts.items():
            for head in wanted(heads):
                size = self._head_bytes[heads]
                in_a_block[head * ranks // heads].append((start + head * size, size))
        by_owner = {}
        for owner, pieces in in_a_block.items():
            if (pieces := _joined(pieces)) == [(0, self.block_bytes)]:
                by_owner[owner] = [(0, blocks * self.block_bytes)]
            else:
                by_owner[owner] = [(n * self.block_bytes + at, size) for n in range(blocks) for at, size in pieces]
        return by_owner


def _sections(field: Field, block_tokens: int, ranks: int) -> list[_Section]:
    if field.split is None:
        return [_Section(1, 1, field.block_bytes(block_tokens))]
    axis = field.split.axis
    rows = block_tokens // field.tokens_per_row * math.prod(field.shape[:axis])
    item = math.prod(field.shape[axis + 1 :]) * ITEM_BYTES[field.dtype]
    sections = []
    for heads, width in field.split.sections:
        # Parcels are copied in 32-bit words, so narrower heads, such as a gate's one number, count as one in pairs.
        together = _WORD_BYTES // math.gcd(width * item, _WORD_BYTES)
        if max(1, heads // ranks) % together:
            raise ConfigError(
                f"each rank must hold a multiple of {together} of the {heads} heads of {field.name} in {field.dtype}; "
                "use fewer ranks, or model.dtype=float32"
            )
        sections.append(_Section(heads // together, rows, width * item * together))
    return sections


def _joined(pieces: list[Piece]) -> list[Piece]:
    joined = pieces[:1]
    for offset, size in pieces[1:]:
        if sum(joined[-1]) == offset:
            joined[-1] = joined[-1][0], joined[-1][1] + size
        else:
            joined.append((offset, size))
    return joined
