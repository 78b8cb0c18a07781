"""`baton role`, `baton drain` and `baton flush`."""

import json
from enum import StrEnum
from typing import Annotated, Any
from urllib.parse import quote

import typer

from baton.cli.http import ADMIN_KEY_VARIABLE, DEFAULT_URL, Url, call

Worker = Annotated[str, typer.Argument(help="Its id, as `baton status` shows it.")]


class NewRole(StrEnum):
    prefill = "prefill"
    decode = "decode"


def role(worker: Worker, role: NewRole, url: Url = DEFAULT_URL) -> None:
    """Change a worker's role. It keeps its weights and cache, and its requests move."""
    print(f"Now in the {role} role: {_order(url, _path_of(worker, 'role'), {'role': role})}.")


def drain(worker: Worker, url: Url = DEFAULT_URL) -> None:
    """Have a worker hand its requests over and exit, as SIGTERM does."""
    print(f"Draining: {_order(url, _path_of(worker, 'drain'), {})}.")


def flush(url: Url = DEFAULT_URL) -> None:
    """Empty every worker's prefix cache, in device memory, host memory and on disk."""
    print(f"Flushed: {_order(url, '/v1/cache/flush', {})}.")


def _path_of(worker: str, order: str) -> str:
    return f"/v1/cluster/workers/{quote(worker, safe='', errors='surrogateescape')}/{order}"


def _order(url: str, path: str, body: dict[str, Any]) -> str:
    with call(url, path, body, ADMIN_KEY_VARIABLE) as response:
        return ", ".join(json.load(response)["workers"])
