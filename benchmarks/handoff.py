"""Times a hand-off of the V4.1 slice's state between two processes: python -m benchmarks.handoff

The clock runs from before the first block is packed until the last is verified. A served hand-off hides most of this
behind prefill. A pipe carries the offers and acknowledgements that a router would relay.

For comparison, the same bytes are then read with a NIXL descriptor for each page. A page is one field of one block, as
the cache holds them, or else a field together with its scales.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import time
from collections import Counter
from multiprocessing.connection import Connection

import torch

from baton import messages as m
from baton.cache.manager import BlockTable, CacheManager
from baton.config.schema import TransferConfig
from baton.kv_transfer.agent import Agent
from baton.kv_transfer.device_staging import DeviceStaging
from baton.kv_transfer.peer_source import Delivered, PeerSource
from baton.kv_transfer.rank_transport import RankTransport
from baton.kv_transfer.reader import Reader
from baton.kv_transfer.sender import Sender
from baton.models.cache_tensors import CacheTensors
from benchmarks.v41_slice import slice_cache_spec

ROUNDS = 12


class Side:
    """A worker without a model, holding scattered blocks for one prompt."""

    def __init__(self, name: str, tokens: int) -> None:
        self.device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        spec, settings = slice_cache_spec(), TransferConfig()
        counts = {group.name: 2 + 2 * len(spec.retained(group, tokens, tokens)) for group in spec.groups}
        self.cache, tensors = CacheManager(spec, counts), CacheTensors(spec, counts, self.device)
        for arena in tensors.arenas.values():
            arena.random_()
        for pool in self.cache.pools.values():
            blocks = [pool.allocate() for _ in range(pool.capacity)]
            for block in random.sample(blocks, len(blocks)):
                pool.unpin(block)
        self.staging = DeviceStaging(tensors.spec, tensors, settings)
        self.agent = Agent(name, self.staging.buffer, settings.interfaces)
        self.table = BlockTable(spec, [0] * tokens, tokens, "")
        self.wanted = self.cache.reserve(self.table, self.cache.match(self.table), tokens, 0)


def send(pipe: Connection, tokens: int) -> None:
    side = Side("sender", tokens)
    sender = Sender(side.cache, side.staging, time.monotonic)
    pipe.send(side.agent.endpoint(side.staging.slot_bytes))
    while True:
        for offer in sender.advance():
            pipe.send(offer)
        match pipe.recv() if pipe.poll() else None:
            case int(transfer):
                sender.open(transfer, "receiver", tokens, side.wanted, side.staging.slot_bytes)
                sender.collect(transfer, side.table, tokens)
                sender.finish(transfer, None)
            case m.Acknowledge(transfer, part):
                sender.acknowledge(transfer, part)


def receive(pipe: Connection, receiver: PeerSource) -> int:
    while True:
        if pipe.poll():
            receiver.offer(pipe.recv())
        for outcome in receiver.advance():
            if isinstance(outcome, m.FillFailed):
                raise RuntimeError(outcome.reason)
            if isinstance(outcome, Delivered):
                return outcome.size
            pipe.send(outcome)
        time.sleep(50e-6)  # as a worker's loop does


def read_page_by_page(side: Side, source: m.Endpoint, *, joins_scales: bool) -> tuple[int, float]:
    """How many pages there are, and the median milliseconds. Gaps keep NIXL from merging them, as in a used pool."""
    spec, pieces, offset = side.cache.spec, [], 0
    for group in spec.groups:
        pages = Counter[str]()
        for field in group.fields:
            name = field.name.removesuffix(".scales") if joins_scales else field.name
            pages[name] += field.block_bytes(spec.block_tokens)
        for size in [*pages.values()] * len(side.wanted[group.name]):
            pieces.append((offset, offset, size))
            offset += size + 256
    if offset > len(side.staging.buffer):
        raise SystemExit("the pages do not fit in the staging buffer, which stands in for a registered cache")
    milliseconds = []
    for _ in range(ROUNDS):
        started, handle = time.perf_counter(), side.agent.start_read(source, *pieces)
        while not side.agent.has_finished(handle):
            pass
        milliseconds.append((time.perf_counter() - started) * 1e3)
    return len(pieces), statistics.median(milliseconds[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=65536)
    tokens = parser.parse_args().tokens
    sys.setswitchinterval(2e-4)
    pipe, other_end = multiprocessing.Pipe()
    sending = multiprocessing.get_context("spawn").Process(target=send, args=(other_end, tokens), daemon=True)
    sending.start()
    side = Side("receiver", tokens)
    reader = RankTransport(side.staging, Reader(side.agent, side.device, side.staging.slot_bytes))
    source = pipe.recv()
    reader.add_peer("sender", source)
    receiver = PeerSource(side.cache, side.staging, reader, 30, time.monotonic)
    milliseconds = []
    for transfer in range(ROUNDS):
        receiver.expect(transfer, transfer, "sender", side.table, side.wanted)
        started = time.perf_counter()
        pipe.send(transfer)
        size = receive(pipe, receiver)
        milliseconds.append((time.perf_counter() - started) * 1e3)
    where = torch.cuda.get_device_name() if side.device.type == "cuda" else "CPU"
    typical, worst = statistics.median(milliseconds[2:]), max(milliseconds[2:])
    print(f"{where}: {tokens:,} tokens, {size / 1e6:.1f} MB, median {typical:.2f} ms, worst {worst:.2f} ms")
    for joins_scales in (False, True):
        pages, paged = read_page_by_page(side, source, joins_scales=joins_scales)
        print(f"as {pages:,} pages: median {paged:.2f} ms, {paged / typical:.1f}× as long")
    reader.close()
    sending.kill()


if __name__ == "__main__":
    main()
