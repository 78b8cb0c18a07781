"""`baton doctor`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from baton.bench.links import links_of
from baton.cli.http import read_cluster
from baton.config.load import load_config
from baton.errors import BatonError

_TRANSPORT_NOTE = (
    "NIXL does not say which transport UCX chose for a link. A decode worker started with UCX_PROTO_INFO=y logs it, "
    'under "remote memory read".'
)


def doctor(
    url: Annotated[str | None, typer.Option(help="A router's HTTP address, to check its links.")] = None,
    config: Annotated[Path | None, typer.Option(help="The file of settings that workers here will get.")] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
) -> None:
    """Show what this machine offers, run a worker's start-up checks on it, and show the links of a running cluster."""
    import torch

    from baton.cluster import machine
    from baton.cluster.trial import try_ranks
    from baton.kv_transfer.rdma import for_other_nodes

    chosen = load_config(config, settings or [])
    _section("Versions", [f"{name} {version}" for name, version in machine.versions().items()])
    _section("GPUs", machine.gpus())
    _section("Host memory", machine.memory())
    _section("RDMA ports", machine.rdma_ports())
    _section("Network devices", machine.network_devices())
    _section("UCX settings", [f"{name}={value}" for name, value in os.environ.items() if name.startswith("UCX_")])
    if chosen.ray.address or max(chosen.prefill.nodes, chosen.decode.nodes) > 1:
        chosen = for_other_nodes(chosen, machine.first_network_device())
    ranks = max(chosen.prefill.ranks_per_node, chosen.decode.ranks_per_node)
    findings = try_ranks(chosen, ranks if config or settings else max(1, torch.cuda.device_count()))
    _section("Start-up checks", [f"{each.check}: {'' if each.passed else 'FAILED: '}{each.text}" for each in findings])
    problems = [f"the check of {name} failed" for name in {each.check: 0 for each in findings if not each.passed}]
    if url:
        links = links_of(read_cluster(url)["workers"])
        _section("Links", list(map(str, links)))
        if links:
            print(_TRANSPORT_NOTE)
        if broken := sum(link.bytes_per_s == 0 for link in links):
            problems.append(f"{broken} of {len(links)} links are unreachable, or slower than transfer.min_gb_per_s")
    else:
        _section("Links", ["give --url to see those of a running cluster"])
    if problems:
        raise BatonError("; ".join(problems))


def _section(title: str, lines: list[str]) -> None:
    print(title, *(lines or ["none"]), sep="\n  ", flush=True)
