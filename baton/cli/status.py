"""`baton status`."""

import time
from contextlib import suppress
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from baton.cli.http import read_cluster
from baton.errors import BatonError

_WORKER_COLUMNS = ("id", "role", "state", "host", "pid", "requests", "blocks_pinned", "cache_usage", "transport")
_DECISION_COLUMNS = ("route", "reason", "uncached_tokens", "transferred_bytes", "prefill_worker", "decode_worker")
_TIER_COLUMNS = ("id", "tier", "blocks", "used", "read", "written", "failures")
_DECISIONS_SHOWN = 10


def show_status(url: str) -> None:
    Console().print(_status(url))


def watch_status(url: str) -> None:
    with suppress(KeyboardInterrupt), Live(_status(url), auto_refresh=False) as live:
        while True:
            time.sleep(1)
            try:
                live.update(_status(url), refresh=True)
            except BatonError as error:  # the router may be restarting
                live.update(Text(str(error)), refresh=True)


def _status(url: str) -> RenderableType:
    cluster = read_cluster(url)
    if not cluster["workers"]:
        return "The router is up, and no worker has joined it."
    for worker in cluster["workers"]:
        worker["state"] = worker.get("loading") or worker["state"]
        worker["cache_usage"] = f"{worker['cache_usage']:.0%}"
    parts: list[RenderableType] = [_table(_WORKER_COLUMNS, cluster["workers"]), *_broken_links(cluster["workers"])]
    if tiers := [_tier_row(worker, *tier) for worker in cluster["workers"] for tier in worker["tiers"].items()]:
        parts += ["\nCache tiers", _table(_TIER_COLUMNS, tiers)]
    if moves := cluster["planner"]["moves"]:
        parts += ["\nThe planner's latest moves", _table(("worker", "role", "reason"), moves[:_DECISIONS_SHOWN])]
    if cluster["decisions"]:
        parts += ["\nLatest requests", _table(_DECISION_COLUMNS, cluster["decisions"][:_DECISIONS_SHOWN])]
    return Group(*parts)


def _tier_row(worker: dict[str, Any], name: str, tier: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: decimal(tier[f"{key}_bytes"]) for key in ("used", "read", "written")}
    failures = ", ".join(f"{reason} {count}" for reason, count in tier["failures"].items())
    return {"id": worker["id"], "tier": name, "blocks": tier["blocks"], "failures": failures} | sizes


def _broken_links(workers: list[dict[str, Any]]) -> list[Text]:
    broken = [(worker["id"], peer) for worker in workers for peer, speed in worker["links"].items() if not speed]
    if not broken:
        return []
    heading = "\nBroken KV links (a decode worker that can reach no prefill worker computes every prompt itself)"
    return [Text(heading, style="bold red"), *(Text(f"{reader} cannot read from {peer}") for reader, peer in broken)]


def _table(columns: tuple[str, ...], rows: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column.replace("_", " "), no_wrap=column in ("id", "role", "state", "route"), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if row[column] is None else str(row[column])) for column in columns))
    return table
