"""Finds the settings that were changed from their defaults and have no effect, so that the user can be told why."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

from baton.config.keys import KEYS, flatten
from baton.config.load import file_values
from baton.config.schema import LAYOUT_KEYS, Config, PolicyConfig, Role

logger = logging.getLogger(__name__)

Finding = tuple[tuple[str, ...], str]  # keys, or whole sections as "name.", and why they have no effect
_ROLES: tuple[Role, ...] = get_args(Role)
_POLICIES_THAT_READ = {
    "max_local_prefill_tokens": ("threshold", "adaptive"),
    "remote_without_match": ("threshold", "adaptive"),  # under adaptive, loading the policy warns of it
    "first_token_ms": ("adaptive",),
    "gap_ms": ("adaptive",),
    "plugin": (),
}
_READ_BY_ALL = (
    *("log.", "model.name", "security.allow_insecure", "transfer.timeout_s"),
    *("router.worker_host", "router.worker_port", "router.drain_s"),
)
_READ_BY_WORKERS_ALONE = ("model.", "speculation.", "transfer.", "cache.", "prefill.", "decode.", "router.addresses")


def warn_of_no_effect(config: Config, command: str, file: Path | None, overrides: Iterable[str]) -> None:
    """`command` is serve, up, router, prefill or decode. `file` and `overrides` are what `config` was read from."""
    findings = [*_for_command(config, command), *_for_workers(config), *_for_policy(config.policy)]
    findings += _for_cache_and_planner(config)
    if command in ("router", *_ROLES):
        # One file may serve every component, but a command line is meant for this one.
        given = (text.partition("=")[0].strip() for text in overrides)
        findings.append((tuple(key for key in given if not _reads(command, key)), f"`baton {command}` ignores it"))
    _warn(config, findings)
    if command not in _ROLES and config.policy.file and not (file and file.absolute() == Path(config.policy.file)):
        others = [key for key in file_values(Path(config.policy.file)) if not key.startswith("policy.")]
        if others:
            _log(others, f"only the policy section of policy.file, {config.policy.file}, is read")
    devices = os.environ.get("UCX_NET_DEVICES")
    if command != "router" and devices not in (None, config.transfer.interfaces):
        _log(["the variable UCX_NET_DEVICES"], "transfer.interfaces names the devices")


def warn_of_no_effect_in_policy(policy: PolicyConfig) -> None:
    _warn(Config(policy=policy), _for_policy(policy))


def _for_command(config: Config, command: str) -> Iterator[Finding]:
    if command != "up":
        yield ("ray.",), "only `baton up` and `baton down` use Ray"
    if command in _ROLES:
        yield (f"{command}.workers",), f"`baton {command}` runs one worker; run it once for each"
    if command in ("serve", "up") and not config.prefill.workers:
        policy = [f"policy.{key}" for key in _POLICIES_THAT_READ]
        policy += [] if config.policy.type == "always_local" else ["policy.type"]
        prefill = [key for key in KEYS if key.startswith("prefill.") and key != "prefill.workers"]
        yield (*prefill, *policy, "transfer.min_gb_per_s"), "prefill.workers is 0, so every prompt runs locally"
    if command in ("serve", "up") and config.policy.pull == "always" and config.transfer.staging_parcels == 1:
        yield ("policy.pull",), "pulling needs transfer.staging_parcels of 2 or more"


def _for_workers(config: Config) -> Iterator[Finding]:
    for role in _ROLES:
        worker = config.worker(role)
        if worker.tp == 1:
            yield (f"{role}.attention_dp", f"{role}.attention_cp"), f"{role}.tp is 1"
        if worker.nodes == 1:
            yield (f"{role}.first_node", f"{role}.rank_port"), f"{role}.nodes is 1"
        if config.model.device == "cpu":
            yield (f"{role}.gpu",), "model.device is cpu"


def _for_cache_and_planner(config: Config) -> Iterator[Finding]:
    if not config.cache.disk_path:
        yield ("cache.disk_gb", "cache.disk_ttl_h"), "cache.disk_path is empty"
    if reason := config.why_roles_are_fixed():
        yield ("planner.enabled",), reason
    if not config.ray.max_workers:
        yield ("ray.scale_down_s",), "ray.max_workers is unset"


def _for_policy(policy: PolicyConfig) -> Iterator[Finding]:
    if policy.type != "plugin":  # a plug-in is given the whole section
        unread = tuple(f"policy.{key}" for key, types in _POLICIES_THAT_READ.items() if policy.type not in types)
        yield unread, f"policy.type is {policy.type}"


def _reads(component: str, key: str) -> bool:
    if key.startswith(_READ_BY_ALL):
        return True
    if component == "router":
        return not key.startswith(_READ_BY_WORKERS_ALONE)
    other_role, name = "decode." if component == "prefill" else "prefill.", key.partition(".")[2]
    is_of_other_role = key.startswith(other_role) and name not in (*LAYOUT_KEYS, "max_waiting")  # for a change of role
    return key.startswith(_READ_BY_WORKERS_ALONE) and not is_of_other_role


def _warn(config: Config, findings: Iterable[Finding]) -> None:
    """A key is named once, with the first reason found."""
    changed = [key for key, value in flatten(config).items() if value != KEYS[key].default]
    for names, reason in findings:
        keys = [key for key in changed if key in names or f"{key.partition('.')[0]}." in names]
        if keys:
            _log(keys, reason)
            changed = [key for key in changed if key not in keys]


def _log(names: list[str], reason: str) -> None:
    logger.warning("%s %s no effect: %s", ", ".join(names), "has" if len(names) == 1 else "have", reason)
