"""Follows edits to the policy in a settings file."""

import logging
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict, replace

from baton.config.load import load_config
from baton.config.schema import PolicyConfig
from baton.errors import ConfigError

logger = logging.getLogger(__name__)


class PolicyFile:
    """Only the keys that an edit changes are applied, so `--set` holds for the others."""

    def __init__(self, policy: PolicyConfig) -> None:
        self._path = Path(policy.file)
        self._seen = self._loaded = self._signature()
        self._in_file = load_config(self._path).policy
        self.policy = policy

    def refresh(self) -> bool:
        """Returns whether the policy has changed. A file is read once it has stayed the same for two calls."""
        seen, self._seen = self._seen, self._signature()
        if seen != self._seen or seen == self._loaded:
            return False
        self._loaded = seen
        try:
            in_file = load_config(self._path).policy
        except ConfigError as error:
            logger.error("kept the policy as it was: %s", error)
            return False
        changes, self._in_file = _changes(self._in_file, in_file), in_file
        if changes:
            self.policy = replace(self.policy, **changes)
            logger.info("reloaded the policy: %s", ", ".join(f"{key}={value}" for key, value in changes.items()))
        return bool(changes)

    def _signature(self) -> tuple[int, ...]:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()


def _changes(before: PolicyConfig, after: PolicyConfig) -> dict[str, object]:
    return {key: value for key, value in asdict(after).items() if value != getattr(before, key)}
