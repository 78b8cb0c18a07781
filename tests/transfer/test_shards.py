"""Parcels move from rank to rank by NIXL, between any two layouts, and have the same bytes in all."""

import itertools
import time
import uuid
from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from baton.cache.spec import CacheSpec, Field, Group, Split
from baton.config.schema import TransferConfig
from baton.errors import BatonError
from baton.kv_transfer.agent import Agent, LinkError
from baton.kv_transfer.device_staging import DeviceStaging
from baton.kv_transfer.rank_part import Copy, RankPart
from baton.kv_transfer.rank_transport import RankTransport
from baton.kv_transfer.reader import Reader
from baton.kv_transfer.replica import Replica
from baton.kv_transfer.shards import GroupShards
from baton.models.cache_tensors import CacheTensors

BY_HEAD = Split(0, ((2, 1),))
SPLIT = (
    Field("keys", (2, 6), "bfloat16", split=BY_HEAD),
    Field("values", (2, 6), "bfloat16", split=BY_HEAD),
    Field("latents", (5,), "uint8", tokens_per_row=2),
    Field("inputs", (3, 4 * 3 + 8), "float32", tokens_per_row=8, split=Split(1, ((4, 3), (8, 1)))),
    Field("gates", (2, 16), "bfloat16", tokens_per_row=8, split=Split(1, ((16, 1),))),
)
SPEC = CacheSpec(8, (Group("split", "history", SPLIT), Group("copied", "history", (Field("rows", (8,), "uint8"),))))
COUNTS, SETTINGS = {"split": 6, "copied": 6}, TransferConfig(parcel_kib=4, staging_parcels=2, timeout_s=20)
SENT, PLACED = {"split": [4, 1, 3], "copied": [2]}, {"split": [2, 5, 1], "copied": [4]}


def share(field, whole, rank, ranks):
    if field.split is None:
        return whole
    held = [place for part in field.split.held(rank, ranks) for place in part]
    return whole.index_select(2 + field.split.axis, torch.tensor(held, device=whole.device))


class Ranks:
    """A worker's ranks, each with its own agent, in this process."""

    def __init__(self, stack, count, device, content=None):
        self.caches, self.orders, self.read_bytes, own = [], [], 0, []
        for rank in range(count):
            cache = CacheTensors(SPEC.on_each_of(count), COUNTS, device)
            for field in (field for group in SPEC.groups for field in group.fields):
                cache[field.name][:] = share(field, content[field.name], rank, count) if content else 0
            staging = DeviceStaging(SPEC, cache, SETTINGS, rank, count)
            reader = Reader(Agent(uuid.uuid4().hex, staging.buffer, "lo"), staging.buffer.device, staging.slot_bytes)
            reader.read_pieces = self._counted(reader.read_pieces)
            own.append((staging, stack.enter_context(closing(RankTransport(staging, reader)))))
            self.caches.append(cache)
        endpoint = replace(own[0][1].endpoint, others=tuple(transport.endpoint for _, transport in own[1:]))
        self.parts = [RankPart(*each, endpoint, SETTINGS.timeout_s) for each in own]
        self.replica = Replica(SPEC, SETTINGS, self.parts[0], self._tell)
        for part in self.parts:
            part.answer = self.replica.hear
        self.slot = self.replica.lease("peer")

    def wait(self, is_done):
        while not is_done():
            for part in self.parts:
                part.advance()
            time.sleep(1e-4)

    def finish(self, copy):
        self.wait(copy.ready)
        return copy.result()

    def fetch(self, sender):
        self.replica.add_peer("peer", sender.replica.endpoint)
        read = self.replica.read("peer", sender.slot, self.slot, 0, PLACED)
        self.wait(read.done)
        return read.result()

    def assert_holds(self, whole, groups):
        for (rank, cache), group in itertools.product(enumerate(self.caches), groups):
            for field in group.fields:
                expected = torch.zeros_like(whole[field.name])
                expected[PLACED[group.name]] = whole[field.name][SENT[group.name]]
                assert torch.equal(cache[field.name], share(field, expected, rank, len(self.caches))), field.name

    def _tell(self, order):
        self.orders.append(order)
        for part in self.parts[1:]:
            part.obey(order)

    def _counted(self, read):
        def counted(peer, pieces):
            self.read_bytes += sum(size for *_, size in pieces) * peer.startswith("peer")
            return read(peer, pieces)

        return counted


@pytest.fixture
def whole(device):
    cache = CacheTensors(SPEC, COUNTS, device)
    for arena in cache.arenas.values():
        arena.random_(0, 64)  # never NaN
    return cache


@pytest.fixture
def start(device):
    with ExitStack() as stack:
        yield lambda count, content=None: Ranks(stack, count, device, content)


@pytest.mark.parametrize(("senders", "receivers"), [(1, 4), (4, 1), (2, 4), (4, 2), (2, 2)])
def test_each_byte_crosses_once_and_reaches_every_rank_that_holds_it(senders, receivers, whole, start):
    sender, receiver = start(senders, whole), start(receivers)
    checksums = sender.finish(sender.replica.copy(sender.slot, SENT, packing=True))
    assert checksums == DeviceStaging(SPEC, whole, SETTINGS).copy(0, SENT, packing=True).result()
    receiver.fetch(sender)
    assert receiver.finish(receiver.replica.copy(receiver.slot, PLACED, packing=False)) == checksums
    receiver.assert_holds(whole, SPEC.groups)
    assert receiver.read_bytes == sum(len(SENT[group.name]) * SPEC.block_bytes(group) for group in SPEC.groups)


def test_damage_on_any_one_rank_fails_the_parcel(whole, start):
    sender, receiver = start(1, whole), start(4)
    checksums = sender.finish(sender.replica.copy(sender.slot, SENT, packing=True))
    for part in receiver.parts:  # the first byte is of a field that all four hold
        receiver.fetch(sender)

        def damaged(slot, blocks, packing, staging=part.staging):
            del staging.copy
            staging.buffer[slot] ^= 1
            staging.wait_for_launched_steps()
            return staging.copy(slot, blocks, packing=packing)

        part.staging.copy = damaged
        assert receiver.finish(receiver.replica.copy(receiver.slot, PLACED, packing=False)) != checksums


def test_host_memory_gets_the_same_bytes_from_any_layout(whole, start, triton_path):
    group, source, target = SPEC.groups[0], start(4, whole), start(2)
    rows, expected = (np.zeros((3, SPEC.block_bytes(group)), np.uint8) for _ in range(2))
    DeviceStaging(SPEC, whole, SETTINGS).download(0, "split", SENT["split"], expected).result()
    source.finish(source.replica.download(source.slot, "split", SENT["split"], rows))
    assert np.array_equal(rows, expected)
    target.finish(target.replica.upload(target.slot, "split", PLACED["split"], rows))
    target.assert_holds(whole, [group])


def test_only_the_first_rank_packs_a_cache_that_all_copy(whole, start):
    sender = start(2, whole)
    sender.finish(sender.replica.copy(sender.slot, {"copied": [2]}, packing=True))
    assert [order.ranks for order in sender.orders if isinstance(order, Copy)] == [1]


def test_a_failed_read_fails_a_parcel_from_a_peer_and_the_worker_among_siblings(whole, start):
    sender, receiver = start(2, whole), start(2)
    receiver.parts[1].transport.add_peer = lambda peer, endpoint: None
    with pytest.raises(LinkError, match="the peer has left"):
        receiver.fetch(sender)
    receiver.parts[1].transport.remove_peer("this worker")
    with pytest.raises(BatonError, match="rank 1 cannot read KV from its worker's other ranks"):
        receiver.finish(receiver.replica.copy(receiver.slot, PLACED, packing=False))


def test_ranks_that_would_divide_a_word_are_refused():
    with pytest.raises(BatonError, match="a multiple of 2 of the 16 heads of gates in bfloat16"):
        GroupShards(SPEC, SPEC.groups[0], 16)
