"""A slot's copies are recorded once, and must serve parcels of any make-up."""

import pytest
import torch

from baton.cache.spec import CacheSpec, Field, Group
from baton.config.schema import TransferConfig
from baton.kernels.kv_cache.parcel.reference import pack_torch
from baton.kv_transfer.device_staging import DeviceStaging
from baton.models.cache_tensors import CacheTensors
from tests.support.parcels import whole_fields

SPEC = CacheSpec(
    8,
    (
        Group("wide", "history", (Field("keys", (16,), "uint8"), Field("values", (6,), "uint8"))),
        Group("narrow", "history", (Field("scales", (1,), "uint8", tokens_per_row=2),)),
    ),
)
COUNTS = {"wide": 40, "narrow": 20}
SETTINGS = TransferConfig(parcel_kib=4, staging_parcels=4)
PARCELS = [
    {"narrow": [7, 2, 9], "wide": [5, 1]},
    {"wide": list(range(39, 16, -1))},  # fills the slot
    {"wide": [3], "narrow": []},
    {"narrow": list(range(20))},  # the whole pool
]


@pytest.fixture(params=["default", "triton"])
def sides(request, device):
    if request.param == "triton":
        request.getfixturevalue("triton_path")
    caches = [CacheTensors(SPEC, COUNTS, device) for _ in range(2)]
    for arena in (arena for cache in caches for arena in cache.arenas.values()):
        arena.random_()
    return [(cache, DeviceStaging(SPEC, cache, SETTINGS)) for cache in caches]


def twin_checksum(cache, name, ids):
    layout = whole_fields(cache.arenas[name], cache.layouts[name])
    parcel = cache.arenas[name].new_empty(len(ids) * layout.block_bytes)
    return pack_torch(layout, torch.tensor(ids, device=cache.device), parcel).item() if ids else 0


def test_one_slot_carries_unlike_parcels_and_touches_no_other_block(sides):
    (source, sending), (target, receiving) = sides
    here, there = sending.lease("peer"), receiving.lease("peer")
    fields = [(group.name, field.name) for group in SPEC.groups for field in group.fields]
    for blocks in PARCELS:
        placed = {name: [(block + 11) % COUNTS[name] for block in ids] for name, ids in blocks.items()}
        expected = {field: target[field].clone() for _, field in fields}
        for name, field in fields:
            expected[field][placed.get(name, [])] = source[field][blocks.get(name, [])]
        (checksums,) = sending.copy(here, blocks, packing=True).result()
        assert checksums == [twin_checksum(source, name, ids) for name, ids in blocks.items()]
        receiving.buffer[there:][: sending.slot_bytes] = sending.buffer[here:][: sending.slot_bytes]
        receiving.wait_for_launched_steps()
        assert receiving.copy(there, placed, packing=False).result() == [checksums]
        assert all(torch.equal(target[field], expected[field]) for field in expected)


def test_slots_in_flight_together_keep_their_own_checksums(sides):
    (cache, staging), _ = sides
    downloads = [staging.copy(staging.lease(str(peer)), blocks, packing=True) for peer, blocks in enumerate(PARCELS)]
    for download, blocks in zip(downloads, PARCELS, strict=True):
        assert download.result() == [[twin_checksum(cache, name, ids) for name, ids in blocks.items()]]
