"""One rank's reads from the ranks of other workers, and from its siblings."""

from concurrent.futures import Future
from functools import partial

from baton.kv_transfer.device_staging import DeviceStaging
from baton.kv_transfer.reader import Reader
from baton.kv_transfer.shards import Piece, owned
from baton.kv_transfer.staging import Blocks
from baton.messages import Endpoint


class RankTransport:
    """Of a parcel, it reads the heads that this rank owns, each from the peer's rank that packed it.

    It is the whole transport of a worker that has one rank to a cache.
    """

    def __init__(self, staging: DeviceStaging, reader: Reader) -> None:
        self.endpoint = reader.endpoint
        self._staging, self._reader = staging, reader
        self._ranks: dict[str, int] = {}  # of each peer

    def add_peer(self, peer: str, endpoint: Endpoint) -> None:
        self._ranks[peer] = 1 + len(endpoint.others)
        for rank, each in enumerate((endpoint, *endpoint.others)):
            self._reader.add_peer(_name(peer, rank), each)

    def remove_peer(self, peer: str) -> None:
        for rank in range(self._ranks.pop(peer, 0)):
            self._reader.remove_peer(_name(peer, rank))

    def reset(self, peer: str) -> None:
        for rank in range(self._ranks.get(peer, 0)):
            self._reader.reset(_name(peer, rank))

    def read(
        self, peer: str, remote_offset: int, local_offset: int, size: int, blocks: Blocks | None = None
    ) -> Future[float]:
        staging, ranks = self._staging, self._ranks.get(peer, 1)
        if blocks is None or ranks == staging.ranks == 1:
            return self._reader.read(peer, remote_offset, local_offset, size)
        pieces = staging.pieces(blocks, owned(staging.rank, staging.ranks), ranks)
        return self.read_pieces(peer, remote_offset, local_offset, pieces)

    def read_pieces(
        self, peer: str, remote_offset: int, local_offset: int, by_rank: dict[int, list[Piece]]
    ) -> Future[float]:
        reads = [
            self._reader.read_pieces(
                _name(peer, rank), [(remote_offset + at, local_offset + at, n) for at, n in pieces]
            )
            for rank, pieces in by_rank.items()
        ]
        return longest_of(reads)

    def measure(self, peer: str, local_offset: int, size: int) -> Future[float]:
        return self._reader.measure(peer, local_offset, size)

    def close(self) -> None:
        self._reader.close()


def longest_of(reads: list[Future[float]]) -> Future[float]:
    """It ends only when all have, even if one fails: until then the others may still write to the slot."""
    whole: Future[float] = Future()

    def wait_for(index: int, _: object = None) -> None:
        if index < len(reads):
            reads[index].add_done_callback(partial(wait_for, index + 1))
        elif error := next(filter(None, (read.exception() for read in reads)), None):
            whole.set_exception(error)
        else:
            whole.set_result(max((read.result() for read in reads), default=0.0))

    wait_for(0)
    return whole


def _name(peer: str, rank: int) -> str:
    return f"{peer} rank {rank}" if rank else peer
