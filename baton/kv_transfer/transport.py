"""What a worker needs of the network: reads from its peers' staging buffers into its own."""

from concurrent.futures import Future
from typing import Protocol

from baton.kv_transfer.staging import Blocks
from baton.messages import Endpoint


class Transport(Protocol):
    endpoint: Endpoint  # what peers need to read this worker's buffer

    def add_peer(self, peer: str, endpoint: Endpoint) -> None: ...

    def remove_peer(self, peer: str) -> None: ...

    def reset(self, peer: str) -> None:
        """Close the connection once its reads have ended. Until then, new reads from the peer fail at once."""

    def read(
        self, peer: str, remote_offset: int, local_offset: int, size: int, blocks: Blocks | None = None
    ) -> Future[float]:
        """The future gives the seconds taken, or the error. Until then the local bytes may be written to.

        A parcel's `blocks` tell ranks which parts of it are theirs.
        """

    def measure(self, peer: str, local_offset: int, size: int) -> Future[float]:
        """Like `read`, but after a first read that pays for the connection."""

    def close(self) -> None: ...
