"""Arranges the transfers between a request's two workers, and relays what they say to each other."""

from collections.abc import Callable, Iterator

from baton import messages as m
from baton.cache.manager import BlockIndices
from baton.router import metrics
from baton.router.choice import PrefillChoice
from baton.router.members import Member, Members
from baton.router.request import Request, Transfer

Send = Callable[[bytes, m.ToWorker], None]


def order_to_lend(request: Request, transfer: Transfer, wanted: BlockIndices) -> m.Lend:
    hashes = {name: {index: request.hashes[index] for index in each} for name, each in wanted.items()}
    return m.Lend(transfer.id, hashes, transfer.target.info.endpoint.parcel_bytes)


class Transfers:
    """A hand-off fills a decode worker's blocks from a prefill worker. A pull is the same the other way."""

    def __init__(self, members: Members, send: Send, ids: Iterator[int]) -> None:
        self.requests: dict[int, Request] = {}  # by transfer id
        self._members = members
        self._send = send
        self._ids = ids

    def start_handoff(self, request: Request, choice: PrefillChoice) -> None:
        decode, admission, prefill, yields = request.decode, request.admission, choice.member, request.rule.yields
        assert decode and admission and admission.wanted is not None
        handoff = request.handoff = self._start(request, prefill, decode, request.id)
        self._members.assign(prefill, handoff.id, choice.work, request.blocks_from(choice.cached), yields=yields)
        pull = None if choice.pull_limit is None else m.Pull(admission.lendable, choice.pull_limit)
        parcels = admission.position, admission.wanted, decode.id, decode.info.endpoint.parcel_bytes
        self._send(prefill.link, m.Prefill(handoff.id, request.job, *parcels, pull, yields))

    def end_handoff(self, request: Request) -> None:
        if handoff := request.handoff:
            self._end_pull(request)
            request.handoff = None
            self._members.release(handoff.source, handoff.id)
            self._end(handoff)

    def relay(self, request: Request, message: m.ToRouter) -> None:
        """For a message that names one of the request's transfers."""
        handoff, pull = request.handoff, request.pull
        assert handoff
        match message:
            case m.Offer(transfer) if transfer == handoff.id:
                request.mark("first_offer")
                if message.last:
                    request.mark("prefilled", ago_s=message.packing_s)
                self._send(handoff.target.link, message)
            case m.Offer() if pull:
                self._send(pull.target.link, message)
            case m.Acknowledge(transfer):
                self._send((pull if pull and transfer == pull.id else handoff).source.link, message)
            case m.Admitted(wanted=wanted) if wanted is not None:
                pull = request.pull = self._start(request, handoff.target, handoff.source, handoff.id)
                self._send(pull.source.link, order_to_lend(request, pull, wanted))
            case m.NotLent():
                self._send(handoff.source.link, m.Compute(handoff.id))
                self._end_pull(request, "not_lent")
            case m.FillFailed(_, reason):
                self._end_pull(request, reason)
            case m.Filled(_, size):
                request.served.pulled_bytes += size
                metrics.PULLED_BYTES.inc(size)
                self._end_pull(request, "delivered")

    def _start(self, request: Request, source: Member, target: Member, key: int) -> Transfer:
        transfer = Transfer(next(self._ids), source, target)
        self.requests[transfer.id] = request
        self._send(target.link, m.Expect(key, transfer.id, source.id))
        return transfer

    def _end_pull(self, request: Request, outcome: str = "") -> None:
        if pull := request.pull:
            request.pull = None
            self._end(pull)
            if outcome:
                metrics.PULLS.labels(outcome).inc()

    def _end(self, transfer: Transfer) -> None:
        del self.requests[transfer.id]
        self._send(transfer.source.link, m.Cancel(transfer.id))
