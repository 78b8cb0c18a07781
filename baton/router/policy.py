"""When a prompt goes through a prefill worker."""

from typing import NamedTuple

from baton.config.schema import PolicyConfig
from baton.messages import Bypass


class Rule(NamedTuple):
    """What the decode worker applies to its real match, and the reason to report for each outcome."""

    bypass: Bypass | None  # None computes any prompt locally
    local_reason: str
    remote_reason: str = ""


def rule_for(policy: PolicyConfig) -> Rule:
    match policy.type:
        case "threshold":
            return Rule(
                Bypass(policy.max_local_prefill_tokens, policy.remote_without_match), "short_suffix", "long_suffix"
            )
        case "always_remote":
            return Rule(Bypass(0), "nothing_to_transfer", "always_remote")  # the last token is never cached
        case "always_local":
            return Rule(None, "always_local")
