"""`baton status`."""

import json

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.cli.http import call

_COLUMNS = ("id", "state", "host", "pid", "requests", "blocks_pinned", "transport")


def show_status(url: str) -> None:
    with call(url, "/v1/cluster") as response:
        workers = json.load(response)["workers"]
    if not workers:
        print("The router is up, and no worker has joined it.")
        return
    table = Table(box=None, pad_edge=False)
    for column in _COLUMNS:
        table.add_column(column.replace("_", " "), no_wrap=column == "id", overflow="fold")
    for worker in workers:
        worker["state"] = worker.get("loading") or worker["state"]
        table.add_row(*(Text(str(worker[column])) for column in _COLUMNS))
    Console().print(table)
