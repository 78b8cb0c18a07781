"""`baton doctor`."""

import json
import os
from typing import Annotated, Any

import typer

from baton.cli.http import call
from baton.errors import BatonError

_TRANSPORT_NOTE = (
    "NIXL does not say which transport UCX chose for a link. A decode worker started with UCX_PROTO_INFO=y logs it, "
    'under "remote memory read".'
)


def doctor(
    url: Annotated[str | None, typer.Option(help="A router's HTTP address, to check its links.")] = None,
) -> None:
    """Show this machine's versions and devices, and the links of a running cluster."""
    from baton.cluster import machine

    _section("Versions", [f"{name} {version}" for name, version in machine.versions().items()])
    _section("GPUs", machine.gpus())
    _section("RDMA ports", machine.rdma_ports())
    _section("Network devices", machine.network_devices())
    _section("UCX settings", [f"{name}={value}" for name, value in os.environ.items() if name.startswith("UCX_")])
    if not url:
        _section("Links", ["give --url to see those of a running cluster"])
        return
    with call(url, "/v1/cluster") as response:
        workers = [worker for worker in json.load(response)["workers"] if worker["state"] != "loading"]
    prefills, decodes = ([each for each in workers if each["role"] == role] for role in ("prefill", "decode"))
    pairs = [(prefill, decode) for prefill in prefills for decode in decodes]
    _section("Links", [_link(*pair) for pair in pairs])
    if pairs:
        print(_TRANSPORT_NOTE)
    if broken := sum(decode["links"].get(prefill["id"]) == 0 for prefill, decode in pairs):
        raise BatonError(f"{broken} of {len(pairs)} links are unreachable, or slower than transfer.min_gb_per_s")


def _link(prefill: dict[str, Any], decode: dict[str, Any]) -> str:
    speed = decode["links"].get(prefill["id"])
    measured = "not measured yet" if speed is None else f"{speed / 1e9:.2f} GB/s" if speed else "broken"
    transport = decode["transport"].partition(" ")[0]
    return f"{prefill['id']} on {prefill['host']} -> {decode['id']} on {decode['host']}: {transport}, {measured}"


def _section(title: str, lines: list[str]) -> None:
    print(title, *(lines or ["none"]), sep="\n  ", flush=True)
