"""Brings prefixes into the pools, from the worker's tiers or on loan from a peer."""

import math
from collections.abc import Callable
from functools import partial

from baton import messages as m
from baton.cache.matching import Match
from baton.engine.engine import Engine
from baton.engine.scheduler.plan import Restoring
from baton.engine.scheduler.sequence import Restore, Sequence, State
from baton.kv_transfer.peer_source import PeerSource
from baton.kv_transfer.tiers.source import TierSource

_SHORTEST_TIMEOUT_S = 1.0
_RETRY_PEER_S = 30.0  # links to lenders are not probed, so one that has failed is left alone for a while


class Restores:
    def __init__(
        self,
        engine: Engine,
        tiers: TierSource,
        peers: PeerSource,
        timeout_s: float,
        send: Callable[[m.ToRouter], None],
        clock: Callable[[], float],
    ) -> None:
        self.borrowed_pace: m.Pace | None = None  # another worker's, for while this one has none
        self._engine, self._scheduler = engine, engine.scheduler
        self._tiers, self._peers = tiers, peers
        self._timeout_s = timeout_s
        self._send = send
        self._clock = clock
        self._retry_at: dict[str, float] = {}
        self._scheduler.find_restore = self._find

    def start(self, event: Restoring) -> None:
        sequence, restore, wanted = event
        if sequence.state is not State.RESTORING or sequence.restore is not restore:
            return  # revoked by the plan that reserved it
        if loan := restore.loan:
            sequence.loan = None
            self._peers.expect(loan.transfer, sequence.key, loan.peer, sequence.table, wanted)
            self._send(m.Borrow(loan.transfer, wanted))
        else:
            # By the time that computing would have ended, there is nothing left to gain.
            worth_s = max(_SHORTEST_TIMEOUT_S, self._compute_s(restore.start, restore.match))
            self._tiers.start(sequence.key, sequence.table, wanted, worth_s, self._timeout_s)

    def finish(self, sequence: Sequence, *, is_verified: bool, borrowed_bytes: int = 0) -> None:
        restore = sequence.restore
        assert restore
        self._scheduler.finish_restore(sequence, is_verified=is_verified)
        if is_verified or restore.loan:
            stop = restore.match.cached if is_verified else restore.start
            self._send(m.Restored(sequence.key, restore.start, stop, borrowed_bytes if restore.loan else None))

    def fail_loan(self, sequence: Sequence) -> None:
        assert sequence.restore and sequence.restore.loan
        now = self._clock()
        self._retry_at = {peer: due for peer, due in self._retry_at.items() if due > now}
        self._retry_at[sequence.restore.loan.peer] = now + _RETRY_PEER_S
        self.finish(sequence, is_verified=False)

    def withdraw_loan(self, transfer: int) -> None:
        for sequence in (*self._scheduler.waiting, *self._scheduler.reserved):
            if sequence.loan and sequence.loan.transfer == transfer:
                sequence.loan = None
            loan = sequence.restore and sequence.restore.loan
            if sequence.state is State.RESTORING and loan and loan.transfer == transfer:
                self._peers.cancel(sequence.key)
                self.finish(sequence, is_verified=False)

    def _find(self, sequence: Sequence, own: Match) -> Restore | None:
        if own.resumable >= self._scheduler.cache.spec.restart_limit(len(sequence.tokens), sequence.job.prompt_length):
            return None
        stored, loan = self._tiers.find(sequence.table, own, partial(self._compute_s, own.resumable)), sequence.loan
        is_on_offer = loan and self._clock() >= self._retry_at.get(loan.peer, 0)
        if loan and is_on_offer and loan.match.resumable > (stored or own).resumable:
            return Restore(own.cached, loan.match, loan)
        return stored and Restore(own.cached, stored)

    def _compute_s(self, start: int, match: Match) -> float:
        if not (pace := self._engine.step_times.pace or self.borrowed_pace):
            return math.inf
        tokens = match.resumable - start
        steps = math.ceil(tokens / self._scheduler.budget.step_tokens)
        return steps * pace.step_s + tokens * pace.token_s_at(start + tokens / 2)
