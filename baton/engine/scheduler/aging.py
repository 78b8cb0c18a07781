"""Moves the oldest overtaken prompts up the order, so that they are slow but never starved."""

from baton.engine.scheduler.sequence import Sequence

STARTS_PER_PROMOTION = 8
_STARTS_PER_UNYIELDING = 64  # rarer, since prompts that yield are long, and each makes others late


def promote(prompts: list[Sequence], starter: Sequence, starts: int) -> None:
    prompts, priority = sorted(prompts, key=lambda each: each.rank.arrival), starter.rank.priority
    if oldest := next((each for each in prompts if each.rank.priority > priority), None):
        oldest.rank = oldest.rank._replace(priority=priority)
    if starts % _STARTS_PER_UNYIELDING == 0 and (oldest := next((each for each in prompts if each.rank.yields), None)):
        oldest.rank = oldest.rank._replace(yields=False)
