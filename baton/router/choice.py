"""Which worker of each role a request goes to. Costs are in tokens, and ties take turns."""

from typing import NamedTuple

from baton.config.schema import PolicyConfig
from baton.router.members import Member
from baton.router.situation import Situation

# A decode worker with the whole prompt cached wins until it has this many more requests than one with nothing.
_AFFINITY_REQUESTS = 16
# A token that must be computed delays this request and also the next, whereas a queued one is computed anyway.
_WORK_WEIGHT = 2


class PrefillChoice(NamedTuple):
    member: Member
    cached: int
    work: int  # tokens to compute; a pull counts as those that take as long
    pull_limit: int | None  # if set, the worker should pull unless its uncached suffix is within this


def choose_decode(candidates: list[Member], length: int, cached: dict[str, int]) -> Member:
    per_request, matched = length / _AFFINITY_REQUESTS, cached.get
    costs = [
        (each.is_full, each.queued_tokens + each.load * per_request - matched(each.id, 0), each.last_chosen)
        for each in candidates
    ]
    return candidates[costs.index(min(costs))]


def choose_prefill(
    candidates: list[Member], length: int, cached: dict[str, int], decode: Member, lendable: int, policy: PolicyConfig
) -> PrefillChoice:
    """`lendable` is the prefix whose state the decode worker could lend."""
    worthwhile, fixed, share = _pull_terms(candidates, decode, lendable, policy)
    pulls_below, matched = lendable - worthwhile, cached.get

    def work(have: int) -> float:
        return length - lendable + fixed + share * (lendable - have) if have < pulls_below else length - have

    matches = [matched(each.id, 0) for each in candidates]
    works = {have: work(have) for have in set(matches)}
    costs = [
        (each.queued_tokens + _WORK_WEIGHT * works[have], -have, each.last_chosen)
        for each, have in zip(candidates, matches, strict=True)
    ]
    best = costs.index(min(costs))
    have = matches[best]
    return PrefillChoice(candidates[best], have, int(works[have]), length - pulls_below if have < pulls_below else None)


def situation(length: int, uncached: int, decode: Member, choice: PrefillChoice) -> Situation:
    prefill, speed = choice.member, decode.status.links.get(choice.member.id)
    transfer_s = (decode.window_bytes + uncached * decode.token_bytes) / speed if speed else 0.0
    return Situation(length, uncached, decode.describe(prefill), prefill.describe(decode), choice.work, transfer_s)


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
