"""The `--log-level` option, and where Baton's log goes."""

import logging
from typing import Annotated, get_args

import typer

from baton.config.load import override
from baton.config.schema import LogConfig, LogLevel

LogLevelOption = Annotated[
    str | None, typer.Option(metavar="LEVEL", help=f"One of {', '.join(get_args(LogLevel))}. It sets log.level.")
]
_logger = logging.getLogger("baton")


def start_log(command: str, level: str | None) -> list[str]:
    """Call it before reading settings, which can draw warnings. Returns the override that `--log-level` stands for."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s {command:7} %(levelname)-7s %(message)s", "%H:%M:%S"))
    _logger.handlers = [handler]
    return [override("log.level", level)] if level else []


def set_log_level(settings: LogConfig) -> None:
    _logger.setLevel(settings.level.upper())
