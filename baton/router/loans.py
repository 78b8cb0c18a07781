"""Arranges for a decode worker to fetch a prefix from another worker's cache, and relays what the two say."""

from collections.abc import Iterator

from baton import messages as m
from baton.cache.matching import Match
from baton.router import metrics
from baton.router.members import Member
from baton.router.request import Request, Transfer
from baton.router.transfers import Send, order_to_lend


class Loans:
    def __init__(self, send: Send, ids: Iterator[int]) -> None:
        self.requests: dict[int, Request] = {}  # by transfer id
        self._send = send
        self._ids = ids

    def offer(self, request: Request, lender: Member, match: Match) -> m.Loan:
        assert request.decode
        loan = request.loan = Transfer(next(self._ids), lender, request.decode)
        self.requests[loan.id] = request
        lender.loans += 1
        return m.Loan(loan.id, lender.id, match)

    def relay(self, request: Request, message: m.ToRouter) -> None:
        loan = request.loan
        assert loan
        match message:
            case m.Borrow(_, wanted):
                self._send(loan.source.link, order_to_lend(request, loan, wanted))
            case m.Offer():
                self._send(loan.target.link, message)
            case m.Acknowledge():
                self._send(loan.source.link, message)
            case m.NotLent():
                self.withdraw(request)

    def settle(self, request: Request, tokens: int, size: int) -> None:
        request.borrowed_tokens = tokens
        request.served.pulled_bytes += size
        metrics.PULLED_BYTES.inc(size)
        self.end(request, "delivered" if size else "failed")

    def withdraw(self, request: Request) -> None:
        if loan := request.loan:
            self._send(loan.target.link, m.NotLent(loan.id))
            self.end(request, "not_lent")

    def end(self, request: Request, outcome: str = "") -> None:
        if loan := request.loan:
            request.loan = None
            del self.requests[loan.id]
            loan.source.loans -= 1
            self._send(loan.source.link, m.Cancel(loan.id))
            if outcome:
                metrics.LOANS.labels(outcome).inc()
