"""A parcel's bytes do not depend on how many ranks made it."""

from types import SimpleNamespace

import pytest
import torch

from baton.cache.spec import CacheSpec, Field, Group, Split
from baton.kernels.kv_cache.parcel import BlockLayout, pack
from baton.kv_transfer.shards import Places, Shards
from baton.models.cache_tensors import CacheTensors

BY_HEAD = Split(0, ((2, 1),))
FIELDS = (
    Field("keys", (2, 6), "bfloat16", split=BY_HEAD),
    Field("values", (2, 6), "bfloat16", split=BY_HEAD),
    Field("latents", (5,), "uint8", tokens_per_row=2),
    Field("inputs", (3, 4 * 3 + 8), "float32", tokens_per_row=8, split=Split(1, ((4, 3), (8, 1)))),
)
SPEC = CacheSpec(8, (Group("history", "history", FIELDS),))
BLOCKS, SIZE = [4, 1, 3], 3 * SPEC.block_bytes(SPEC.groups[0])


def share(field, whole, rank, ranks):
    if field.split is None:
        return whole
    held = [place for part in field.split.held(rank, ranks) for place in part]
    return whole.index_select(2 + field.split.axis, torch.tensor(held, device=whole.device))


def first_of(caches):
    """The first rank's `Shards`. The others do their part as soon as it calls a collective."""
    told, passed = [], []

    def collective(x):
        passed[:] = [x]
        for other in others:
            other.follow(told[-1])
        return passed

    def process_group(rank, gather, broadcast):
        return SimpleNamespace(rank=rank, size=len(caches), devices=True, all_gather=gather, broadcast=broadcast)

    others = [
        Shards(SPEC, cache, process_group(rank, passed.append, lambda x: x.copy_(passed[0])), SIZE, None)
        for rank, cache in enumerate(caches[1:], 1)
    ]
    leader = process_group(0, lambda x: torch.stack(collective(x)), lambda x: collective(x)[0])
    return Shards(SPEC, caches[0], leader, SIZE, told.append)


@pytest.mark.parametrize("ranks", [2, 4])
def test_parcels_convert_between_layouts(ranks, device):
    def places(blocks):
        return Places(blocks, torch.tensor(blocks, dtype=torch.int32, device=device))

    whole = CacheTensors(SPEC, {"history": 6}, device)
    whole.arenas["history"].random_(0, 64)  # never NaN
    parcel, repacked = torch.zeros(2, -(-SIZE // 16) * 16, dtype=torch.uint8, device=device)[:, :SIZE]
    checksum = pack(BlockLayout(whole.arenas["history"], whole.layouts["history"]), places(BLOCKS).on_device, parcel)
    caches = [CacheTensors(SPEC.on_each_of(ranks), {"history": 6}, device) for _ in range(ranks)]
    shards, placed = first_of(caches), [2, 5, 1]
    assert shards.unpack("history", places(placed), parcel) == checksum
    for rank, cache in enumerate(caches):
        for field in FIELDS:
            assert torch.equal(cache[field.name][placed], share(field, whole[field.name][BLOCKS], rank, ranks))
    assert shards.pack("history", places(placed), repacked) == checksum
    assert torch.equal(repacked, parcel)
