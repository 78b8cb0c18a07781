"""Finds the policy that the settings name, and stands between the router and a user's code."""

import importlib
import inspect
import logging

from baton.config.schema import PolicyConfig
from baton.errors import ConfigError
from baton.router.adaptive import Adaptive
from baton.router.policy import AlwaysLocal, AlwaysRemote, Policy, Rule, Threshold
from baton.router.situation import Situation

logger = logging.getLogger(__name__)
_BUILT_IN: dict[str, type[Policy]] = {
    "threshold": Threshold,
    "adaptive": Adaptive,
    "always_remote": AlwaysRemote,
    "always_local": AlwaysLocal,
}
_LARGEST = 2**31 - 1


def load_policy(settings: PolicyConfig) -> Policy:
    for key in ("max_local_prefill_tokens", "remote_without_match") if settings.type == "adaptive" else ():
        if getattr(settings, key) != getattr(PolicyConfig(), key):
            logger.warning("policy.%s is set, but policy.type is adaptive; did you mean threshold?", key)
    return _Plugin(settings) if settings.type == "plugin" else _BUILT_IN[settings.type](settings)


class _Plugin(Policy):
    """A fault in it costs a request its routing, never its answer."""

    def __init__(self, settings: PolicyConfig) -> None:
        super().__init__(settings)
        kind = _find_class(settings.plugin)
        try:
            self._policy = kind(settings)
        except Exception as error:
            raise ConfigError(f"policy.plugin: {settings.plugin}(settings) raised {error!r}") from error
        self._has_failed = False

    def rule(self, situation: Situation) -> Rule:
        try:
            return _checked(self._policy.rule(situation))
        except Exception:
            if not self._has_failed:
                logger.exception("%s failed; the threshold applies whenever it does", self.settings.plugin)
            self._has_failed = True
            return Rule(self.settings.max_local_prefill_tokens, "policy_failed", "policy_failed")


def _find_class(name: str) -> type[Policy]:
    module_name, _, class_name = name.partition(":")
    if not module_name or not class_name:
        raise ConfigError(f"policy.plugin: expected package.module:Class, not {name!r}")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise ConfigError(f"policy.plugin: cannot import {module_name}: {error!r}; is it on PYTHONPATH?") from error
    kind = getattr(module, class_name, None)
    if kind is None:
        raise ConfigError(f"policy.plugin: {module_name} has no {class_name}")
    if not inspect.isclass(kind) or not issubclass(kind, Policy):
        raise ConfigError(f"policy.plugin: {name} is not a subclass of baton.router.policy.Policy")
    return kind


def _checked(rule: object) -> Rule:
    """A worker could not decode a message with anything else in it."""
    if not isinstance(rule, Rule):
        raise TypeError(f"expected a Rule, not {rule!r}")
    for name, value, least in ("limit", rule.limit, 0), ("chunk_tokens", rule.chunk_tokens, 1):
        if value is not None and (type(value) is not int or not least <= value <= _LARGEST):
            raise ValueError(f"{name} must be None or an int from {least} to {_LARGEST}, not {value!r}")
    reasons = str(rule.local_reason), str(rule.remote_reason)
    return Rule(rule.limit, *reasons, bool(rule.needs_match), rule.chunk_tokens, bool(rule.yields))
