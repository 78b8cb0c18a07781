"""Context parallelism: each rank runs one run of a batch's tokens, and gathers the rows that all must cache."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from baton.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from baton.models.batch import Batch


class TokenSplit:
    """The runs are equally long, with padding after the batch's end. A lone rank's run is the batch itself.

    Tensors have a leading axis of tokens: the whole batch's, or this rank's own.
    """

    def __init__(self, batch: Batch, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.whole = self.own = batch
        self._group = group
        self._length = -(-len(batch.tokens) // group.size)
        self._first = group.rank * self._length
        if group.communicates:
            self.own = self._own_batch(batch)

    def take(self, whole: Tensor) -> Tensor:
        if not self._group.communicates:
            return whole
        return _padded(whole[self._first : self._first + self._length], self._length)

    def take_any(self, whole: Tensor | None) -> Tensor | None:
        return None if whole is None else self.take(whole)

    def gather(self, own: Tensor) -> Tensor:
        if not self._group.communicates:
            return own
        return self._group.all_gather(own).flatten(0, 1)[: len(self.whole.tokens)]

    def select(self, own: Tensor, indices: Tensor) -> Tensor:
        """The whole batch's tokens at `indices`, on every rank."""
        if not self._group.communicates:
            return own.index_select(0, indices)
        return self._from_owners(self._group.all_gather(own.index_select(0, indices % self._length)), indices)

    def redeal(self, own: Tensor, indices: Tensor, into: "TokenSplit") -> Tensor:
        """This rank's run of the batch `into`, which consists of the tokens at `indices`."""
        if not self._group.communicates:
            return own.index_select(0, indices)
        group = self._group
        sent = own.index_select(0, _padded(indices, group.size * into._length) % self._length)
        return self._from_owners(group.all_to_all(sent.unflatten(0, (group.size, -1))), into.take(indices))

    def _from_owners(self, offered: Tensor, indices: Tensor) -> Tensor:
        """Each rank offers something for every index, as only the device knows who has the token."""
        owners = (indices // self._length).long().view(1, -1, *[1] * (offered.ndim - 2))
        return offered.gather(0, owners.expand(1, *offered.shape[1:]))[0]

    def _own_batch(self, batch: Batch) -> Batch:
        take = self.take
        return replace(
            batch,
            tokens=take(batch.tokens),
            positions=take(batch.positions),
            rows=take(batch.rows),
            query_starts=(batch.query_starts - self._first).clamp(0, self._length),
            slots={group: take(slots) for group, slots in batch.slots.items()},
            replay_floors=take(batch.replay_floors),
            window_floors=take(batch.window_floors),
            draft_depths=self.take_any(batch.draft_depths),
        )


def _padded(x: Tensor, length: int) -> Tensor:
    """A copy, so that its address is aligned. Zeros stand for position 0 of the padding sequence."""
    return pad(x, (0, 0) * (x.ndim - 1) + (0, length - len(x)))
