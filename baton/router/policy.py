"""When a prompt goes through a prefill worker."""

from typing import NamedTuple

from baton.config.schema import PolicyConfig


class Rule(NamedTuple):
    """What the decode worker applies to its real match, and the reason to report for each outcome."""

    local_limit: int | None  # the longest uncached suffix to compute locally; None for any
    local_reason: str
    remote_reason: str = ""


def rule_for(policy: PolicyConfig) -> Rule:
    match policy.type:
        case "threshold":
            return Rule(policy.max_local_prefill_tokens, "short_suffix", "long_suffix")
        case "always_remote":
            return Rule(0, "", "always_remote")  # the last token is never cached
        case "always_local":
            return Rule(None, "always_local")
