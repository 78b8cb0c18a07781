"""Follows how the requests on each decode worker are faring, for policies that would slow them down."""

from collections import defaultdict

from baton.router.members import Member
from baton.router.request import Request
from baton.router.situation import Stream

_REPLIES_REMEMBERED = 64


class Streams:
    def __init__(self) -> None:
        self._on: defaultdict[Member, dict[Request, None]] = defaultdict(dict)
        self._capped_share = 1.0  # of recent replies: those that ran to max_tokens
        self._stopped_tokens = 0.0  # the mean length of the others

    def add(self, decode: Member, request: Request) -> None:
        self._on[decode][request] = None

    def remove(self, decode: Member, request: Request) -> None:
        del self._on[decode][request]
        if not self._on[decode]:
            del self._on[decode]
        if request.reply:
            is_capped = request.finish_reason == "length"
            self._capped_share += (is_capped - self._capped_share) / _REPLIES_REMEMBERED
            if not is_capped:
                self._stopped_tokens += (len(request.reply) - self._stopped_tokens) / _REPLIES_REMEMBERED

    def describe(self, decode: Member) -> list[Stream]:
        ranks = decode, *decode.siblings
        own = [self._describe(request) for rank in ranks for request in self._on.get(rank, ())]
        return own + [Stream()] * (sum(rank.load for rank in ranks) > len(own))

    def _describe(self, request: Request) -> Stream:
        most, routed = request.job.sampling.max_tokens, request.times["routed"]
        # Where replies mostly stop by themselves, max_tokens says little of their length.
        expected = (
            most if self._capped_share > 0.5 else min(most, max(int(self._stopped_tokens), 2 * len(request.reply), 2))
        )
        if request.reply:
            left, first_token_s = expected - len(request.reply), request.times["first_token"] - routed
            return Stream(expected, left, request.stalls, first_token_s, request.served.acceptance_length or 1.0)
        served = request.served
        first_token_s = (served.estimated_remote_s if request.handoff else served.estimated_local_s) or 0.0
        return Stream(expected, expected, 0, first_token_s)
