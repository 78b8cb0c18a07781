"""A rank's copies between its cache and one slot of staging.

They delay a first token, and launches from Python are slow on a core that has been idle. So each is one CUDA graph.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from baton.engine.runner.copies import Download
from baton.kernels.kv_cache.parcel import LISTING_HEADER, BlockLayout, copy_listed


class Segment(NamedTuple):
    """A parcel's blocks of one group."""

    group: str
    blocks: list[int]
    offset: int  # in the slot


class SlotCopies:
    """One at a time: a copy's download must be read before the next is launched."""

    def __init__(
        self,
        layouts: dict[bool, dict[str, BlockLayout]],
        room: dict[str, int],
        slot: Tensor,
        stream: torch.cuda.Stream | None,
    ) -> None:
        """`layouts` are by `packing`. `room` is the most blocks of each group in a parcel. A GPU needs a `stream`."""
        self._layouts, self._slot, self._stream = layouts, slot, stream
        groups = layouts[True]
        self._sizes = [LISTING_HEADER + room[name] for name in groups]
        self._starts = dict(zip(groups, accumulate(self._sizes, initial=0), strict=False))
        self._host_listings = torch.zeros(sum(self._sizes), dtype=torch.int64, pin_memory=slot.is_cuda)
        self._host_checksums = torch.zeros(len(groups), dtype=torch.int64, pin_memory=slot.is_cuda)
        self._entries = self._host_listings.numpy()
        self._listings = torch.empty_like(self._host_listings, device=slot.device)
        self._checksums = torch.empty_like(self._host_checksums, device=slot.device)
        self._graphs = {packing: self._capture(stream, packing) for packing in (False, True)} if stream else {}

    def launch(self, segments: list[Segment], *, packing: bool) -> Download:
        for start in self._starts.values():
            self._entries[start] = 0
        for place, (group, blocks, offset) in enumerate(segments):
            start, listing = self._starts[group], [len(blocks), offset, place, *blocks]
            self._entries[start : start + len(listing)] = listing
        if self._stream is None:
            self._copy(packing)
            return Download(self._slot.device, self._host_checksums[: len(segments)])
        with self._stream:
            self._graphs[packing].replay()
            return Download(self._slot.device, self._host_checksums[: len(segments)])

    def _copy(self, packing: bool) -> None:
        self._listings.copy_(self._host_listings, non_blocking=True)
        self._checksums.zero_()
        for layout, listing in zip(self._layouts[packing].values(), self._listings.split(self._sizes), strict=True):
            copy_listed(layout, listing, self._slot, self._checksums, packing=packing)
        self._host_checksums.copy_(self._checksums, non_blocking=True)

    def _capture(self, stream: torch.cuda.Stream, packing: bool) -> torch.cuda.CUDAGraph:
        """Not by `torch.cuda.graph`, which would hand the engine's working memory back to the driver."""
        graph = torch.cuda.CUDAGraph()
        with stream:
            self._copy(packing)  # of no blocks: a kernel cannot be loaded during a capture
            graph.capture_begin(capture_error_mode="thread_local")
            self._copy(packing)
            graph.capture_end()
            graph.replay()  # the first is slow
        stream.synchronize()
        return graph
