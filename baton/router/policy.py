"""When a prompt goes through a prefill worker: the interface, and the policies that need no measurements."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from baton.config.schema import PolicyConfig
from baton.messages import Bypass
from baton.router.situation import Situation


class Rule(NamedTuple):
    """What the decode worker applies to its real match, and the reason to report for each outcome."""

    limit: int | None  # the longest uncached suffix that runs locally; None is any
    local_reason: str = "short_suffix"
    remote_reason: str = "long_suffix"
    needs_match: bool = False  # a prompt with nothing cached goes remote, however short
    chunk_tokens: int | None = None  # the most of the prompt that a decode worker puts in a step beside other requests
    yields: bool = False  # on a prefill worker, prompts that do not yield go first

    @property
    def bypass(self) -> Bypass | None:
        return None if self.limit is None else Bypass(self.limit, self.needs_match)

    def reason(self, uncached: int, *, is_local: bool) -> str:
        if is_local:
            return self.local_reason
        return "no_match" if self.limit is not None and uncached <= self.limit else self.remote_reason


class Policy(ABC):
    def __init__(self, settings: PolicyConfig) -> None:
        self.settings = settings

    @abstractmethod
    def rule(self, situation: Situation) -> Rule:
        """Called on the router's event loop for each request that a prefill worker could take."""


class Threshold(Policy):
    def rule(self, situation: Situation) -> Rule:
        return Rule(self.settings.max_local_prefill_tokens, needs_match=self.settings.remote_without_match)


class AlwaysRemote(Policy):
    def rule(self, situation: Situation) -> Rule:
        return Rule(0, "nothing_to_transfer", "always_remote")  # the last token is never cached


class AlwaysLocal(Policy):
    def rule(self, situation: Situation) -> Rule:
        return Rule(None, "always_local")
