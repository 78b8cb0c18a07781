"""Follows edits to the policy in a settings file."""

import logging
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from baton.config.keys import flatten
from baton.config.load import load_config
from baton.config.no_effect import warn_of_no_effect_in_policy
from baton.config.schema import PolicyConfig
from baton.errors import ConfigError

logger = logging.getLogger(__name__)


class PolicyFile:
    """Only the keys that an edit changes are applied, so `--set` holds for the others."""

    def __init__(self, policy: PolicyConfig) -> None:
        self._path = Path(policy.file)
        self._seen = self._loaded = self._signature()
        self._at_start = self._in_file = flatten(load_config(self._path))
        self.policy = policy

    def refresh(self) -> bool:
        """Returns whether the policy has changed. A file is read once it has stayed the same for two calls."""
        seen, self._seen = self._seen, self._signature()
        if seen != self._seen or seen == self._loaded:
            return False
        self._loaded = seen
        try:
            in_file = flatten(load_config(self._path))
        except ConfigError as error:
            logger.error("kept the policy as it was: %s", error)
            return False
        before, self._in_file = self._in_file, in_file
        if waiting := [key for key, value in in_file.items() if value != self._at_start[key] and not _is_live(key)]:
            keys = ", ".join(waiting)
            logger.warning("%s: the edit to %s needs a restart; only the policy changes live", self._path, keys)
        changes = {
            key.removeprefix("policy."): value
            for key, value in in_file.items()
            if value != before[key] and _is_live(key)
        }
        if changes:
            self.policy = replace(self.policy, **changes)
            logger.info("reloaded the policy: %s", ", ".join(f"{key}={value}" for key, value in changes.items()))
            warn_of_no_effect_in_policy(self.policy)
        return bool(changes)

    def _signature(self) -> tuple[int, ...]:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()


def _is_live(key: str) -> bool:
    return key.startswith("policy.") and key != "policy.file"
