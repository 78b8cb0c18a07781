"""Arranges the transfers between a request's two workers, and relays what they say to each other."""

from collections.abc import Callable, Iterator

from baton import messages as m
from baton.router import metrics
from baton.router.choice import PrefillChoice
from baton.router.members import Members
from baton.router.request import Handoff, Request

Send = Callable[[bytes, m.ToWorker], None]


class Handoffs:
    def __init__(self, members: Members, send: Send, ids: Iterator[int]) -> None:
        self.requests: dict[int, Request] = {}  # by transfer id, of hand-offs and of pulls
        self._members = members
        self._send = send
        self._ids = ids

    def start(self, request: Request, choice: PrefillChoice) -> None:
        decode, admission, prefill = request.decode, request.admission, choice.member
        assert decode and admission and admission.wanted is not None
        handoff = request.handoff = Handoff(next(self._ids), prefill)
        self.requests[handoff.transfer] = request
        yields = request.rule.yields
        self._members.assign(prefill, handoff.transfer, choice.work, request.blocks_from(choice.cached), yields=yields)
        pull = None
        if choice.pull_limit is not None:
            handoff.pull = next(self._ids)
            self.requests[handoff.pull] = request
            pull = m.Pull(handoff.pull, decode.info.endpoint, admission.lendable, choice.pull_limit)
        self._send(decode.link, m.Expect(request.id, handoff.transfer, prefill.id))
        parcels = admission.handoff_at, admission.wanted, decode.id, decode.info.endpoint.parcel_bytes
        self._send(prefill.link, m.Prefill(handoff.transfer, request.job, *parcels, pull, yields))

    def end(self, request: Request) -> None:
        if handoff := request.handoff:
            self._end_pull(request, handoff)
            request.handoff = None
            del self.requests[handoff.transfer]
            self._members.release(handoff.prefill, handoff.transfer)
            self._send(handoff.prefill.link, m.CancelPrefill(handoff.transfer))

    def relay(self, message: m.Offer | m.Acknowledge | m.Borrow | m.PullEnded) -> None:
        request = self.requests.get(message.transfer)
        if not request or not request.decode or not (handoff := request.handoff):
            return
        is_pull, decode, prefill = message.transfer == handoff.pull, request.decode, handoff.prefill
        match message:
            case m.Offer() if is_pull:
                self._send(prefill.link, message)
            case m.Offer():
                request.mark("first_offer")
                if message.last:
                    request.mark("prefilled", ago_s=message.packing_s)
                self._send(decode.link, message)
            case m.Acknowledge():
                self._send((decode if is_pull else prefill).link, message)
            case m.Borrow(transfer, wanted):
                self._send(decode.link, m.Lend(transfer, request.id, wanted, prefill.info.endpoint.parcel_bytes))
            case m.PullEnded(_, size, failure):
                self._end_pull(request, handoff)
                request.served.pulled_bytes += size
                metrics.PULLED_BYTES.inc(size)
                metrics.PULLS.labels(failure or "delivered").inc()
                if failure:
                    self._send(prefill.link, m.RunLocally(handoff.transfer))

    def _end_pull(self, request: Request, handoff: Handoff) -> None:
        if handoff.pull and request.decode:
            del self.requests[handoff.pull]
            self._send(request.decode.link, m.Cancel(handoff.pull))
            handoff.pull = None
