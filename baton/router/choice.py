"""Which worker of each role a request goes to. Costs are in tokens, and ties take turns."""

from collections.abc import Callable
from itertools import filterfalse
from operator import attrgetter
from typing import NamedTuple

from baton.config.schema import PolicyConfig
from baton.messages import Pace
from baton.router.index import Cached
from baton.router.members import Member
from baton.router.situation import Situation, Stream

# A decode worker with the whole prompt cached wins until it has this many more requests than one with nothing.
_AFFINITY_REQUESTS = 16
# A token that must be computed delays this request and also the next, whereas a queued one is computed anyway.
_WORK_WEIGHT = 2
_UNMEASURED_LINK = 1e9  # bytes a second


class PrefillChoice(NamedTuple):
    member: Member
    cached: int
    work: int  # tokens to compute; a pull counts as those that take as long
    pull_limit: int | None  # if set, the worker should pull unless its uncached suffix is within this


def choose_decode(candidates: list[Member], length: int, cached: Cached) -> Member:
    per_request, matched, usual = length / _AFFINITY_REQUESTS, cached.others.get, cached.usual
    costs = [
        (each.is_full, each.queued_tokens + each.load * per_request - matched(each.id, usual), each.last_chosen)
        for each in candidates
    ]
    return candidates[costs.index(min(costs))]


def choose_prefill(
    candidates: list[Member],
    length: int,
    cached: Cached,
    decode: Member,
    lendable: int,
    policy: PolicyConfig,
    yields: bool = False,
) -> PrefillChoice:
    """`lendable` is the prefix whose state the decode worker could lend.

    Prompts that yield count as queued only for another that `yields`.
    """
    worthwhile, fixed, share = _pull_terms(candidates, decode, lendable, policy)
    pulls_below = lendable - worthwhile

    def work(have: int) -> float:
        return length - lendable + fixed + share * (lendable - have) if have < pulls_below else length - have

    # Of those with the usual match, only the least busy can win.
    queue = attrgetter("queued_tokens" if yields else "tokens_ahead", "last_chosen")
    finalists = [each for each in candidates if each.id in cached.others]
    if len(finalists) < len(candidates):
        finalists.append(min(filterfalse(set(finalists).__contains__, candidates), key=queue))

    def cost(member: Member) -> tuple[float, int, int]:
        have, (queued, last_chosen) = cached.on(member.id), queue(member)
        return queued + _WORK_WEIGHT * work(have), -have, last_chosen

    best = min(finalists, key=cost)
    have = cached.on(best.id)
    return PrefillChoice(best, have, int(work(have)), length - pulls_below if have < pulls_below else None)


def is_worth_a_loan(tokens: int, lender: Member, decode: Member, pace: Pace | None, policy: PolicyConfig) -> bool:
    """Whether `decode` would fetch so many tokens sooner than compute them. Its fastest link stands for this one."""
    if policy.pull != "auto" or not pace:
        return policy.pull == "always" and tokens > 0
    speed = max(decode.status.links.values(), default=0) or _UNMEASURED_LINK
    # Each worker may be in the middle of a step when the other's message comes.
    waits_s = lender.status.decode_step_s + decode.status.decode_step_s + pace.step_s
    return waits_s + (decode.window_bytes + tokens * decode.token_bytes) / speed < tokens * pace.token_s


def situation(
    length: int, uncached: int, decode: Member, choice: PrefillChoice, streams: Callable[[], list[Stream]]
) -> Situation:
    prefill, speed = choice.member, decode.status.links.get(choice.member.id)
    transfer_s = (decode.window_bytes + uncached * decode.token_bytes) / speed if speed else 0.0
    loads = decode.describe(prefill), prefill.describe(decode)
    return Situation(length, uncached, *loads, choice.work, transfer_s, streams)


def _pull_terms(
    candidates: list[Member], decode: Member, lendable: int, policy: PolicyConfig
) -> tuple[int, float, float]:
    """The gain in tokens that a pull must exceed; and in tokens of computing, its cost and that of each token pulled.

    One measured worker stands for all, and its link is taken to be as fast in both directions.
    """
    if policy.pull == "always":
        return 0, 0.0, 0.0
    for each in candidates if policy.pull == "auto" and lendable else ():
        pace, speed = each.status.pace, decode.status.links.get(each.id)
        if pace and speed and (token_s := pace.token_s_at(lendable / 2)) > decode.token_bytes / speed:
            share = decode.token_bytes / speed / token_s
            # Each worker may be in the middle of a step when the other's message comes.
            fixed = (pace.step_s + decode.status.decode_step_s + decode.window_bytes / speed) / token_s
            return int(fixed / (1 - share)), fixed, share
    return lendable, 0.0, 0.0
