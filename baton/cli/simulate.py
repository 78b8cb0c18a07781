"""The options of `baton simulate`."""

import math
import re
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from baton.cli.workload import Load, positive, with_load
from baton.config.load import load_config, override
from baton.config.schema import PolicyConfig
from baton.errors import BatonError

_MAX_WORKERS = 256
_NAMED_POLICIES = ("adaptive", "threshold", "always_local", "always_remote")


def _cluster(text: str, *names: str, **checks: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Cluster", **checks)


def _delay(milliseconds: float) -> float:
    if not 0 <= milliseconds < math.inf:
        raise BatonError(f"--door-ms must be a finite number, 0 or more, not {milliseconds}")
    return milliseconds


def _chance(value: float) -> float:
    if not 0 <= value <= 1:
        raise BatonError(f"--acceptance must be from 0 to 1, not {value}")
    return value


@with_load
def simulate(
    load: Load,
    costs: Annotated[Path, _cluster("Step costs, from `baton measure`.")],
    prefill_costs: Annotated[Path | None, _cluster("Those of prefill workers, if their layout differs.")] = None,
    layout: Annotated[list[str] | None, _cluster("Workers of each role, such as 6:2. Repeat it.")] = None,
    workers: Annotated[int | None, _cluster("Try splits of so many workers.", min=1, max=_MAX_WORKERS)] = None,
    policy: Annotated[list[str] | None, _cluster("A type, a threshold in tokens or module:Class. Repeat it.")] = None,
    link_gb_per_s: Annotated[float, _cluster("Into each worker.", callback=positive)] = 50.0,
    disk_gb_per_s: Annotated[float, _cluster("Of cache.disk_path, for all workers.", callback=positive)] = 5.0,
    door_ms: Annotated[
        float, _cluster("A request's time in the client, network and front end.", callback=_delay)
    ] = 0.0,
    acceptance: Annotated[float, _cluster("A draft's chance, if those before it were right.", callback=_chance)] = 0.7,
    config: Annotated[Path | None, _cluster("A file of settings.")] = None,
    settings: Annotated[list[str] | None, _cluster("Any setting.", "--set", metavar="KEY=VALUE")] = None,
    saturation: Annotated[
        list[float] | None,
        typer.Option(
            help="A rate, as a share of what the first layout can take.", rich_help_panel="Load", callback=positive
        ),
    ] = None,
    first_token_ms: Annotated[float | None, typer.Option(help="Target; by default the policy's.")] = None,
    gap_ms: Annotated[float | None, typer.Option(help="Target for a request's p99 gap; likewise.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write OUT.json and OUT.html, beside any runs they hold.")] = None,
) -> None:
    """Play a load to a simulated cluster, under several layouts and policies, and recommend one."""
    from baton.bench.files import ReportFiles
    from baton.bench.simulation.cluster import Simulator
    from baton.bench.simulation.costs import read_costs
    from baton.bench.simulation.sweep import Candidate, sweep
    from baton.router.policies import load_policy

    targets = {"policy.first_token_ms": first_token_ms, "policy.gap_ms": gap_ms}
    common = [*(settings or []), *(override(key, value) for key, value in targets.items() if value is not None)]
    base = load_config(config, common)
    layouts = [*map(_read_layout, layout or []), *(_splits(workers) if workers else [])]
    candidates = {}
    for prefill, decode in layouts or [_read_layout(f"{base.prefill.workers}:{base.decode.workers}")]:
        for name in (policy or [""]) if prefill else ["always_local"]:
            counts = [f"prefill.workers={prefill}", f"decode.workers={decode}"]
            chosen = load_config(config, [*common, *counts, *_policy_settings(name)])
            load_policy(chosen.policy)  # so that a faulty plug-in is reported at once
            label = f"{prefill}:{decode} {_describe(chosen.policy)}" if prefill else f"{decode} aggregated"
            candidates[label] = Candidate(label, chosen)
    measured = read_costs(costs)
    files = ReportFiles(out or Path(time.strftime("simulated-%Y%m%d-%H%M%S")))
    simulator = Simulator(
        load.workload,
        measured,
        link_gb_per_s * 1e9,
        door_ms / 1000,
        acceptance,
        disk_gb_per_s * 1e9,
        read_costs(prefill_costs) if prefill_costs else None,
    )
    rates: list[float | None] = [*load.rates]
    described = load.settings | ({"settings": " ".join(common)} if common else {})
    if saturation:
        most = simulator.saturation(
            replace(next(iter(candidates.values())).config, policy=PolicyConfig(type="threshold"))
        )
        print(f"simulated saturation: {most:.3g} requests per second", file=sys.stderr)
        rates += [share * most for share in saturation]
        described["saturation"] = f"{most:.3g}/s"
    sweep(simulator, list(candidates.values()), rates or [None], files, described)


def _read_layout(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*:\s*([0-9]{1,9})\s*", text)
    if not match or not int(match[2]) or int(match[1]) + int(match[2]) > _MAX_WORKERS:
        raise BatonError(
            f"a layout is PREFILL:DECODE, with a decode worker and at most {_MAX_WORKERS} in all: {text!r}"
        )
    return int(match[1]), int(match[2])


def _splits(workers: int) -> list[tuple[int, int]]:
    """Prefill and decode counts to try, in steps of an eighth of the workers, starting from an even split."""
    prefills = dict.fromkeys(workers * eighths // 8 for eighths in (4, 5, 3, 6, 2, 7, 1, 0))
    return [(prefill, workers - prefill) for prefill in prefills]


def _policy_settings(name: str) -> list[str]:
    if name.isascii() and name.isdigit():
        return ["policy.type=threshold", f"policy.max_local_prefill_tokens={name}"]
    if ":" in name:
        return ["policy.type=plugin", override("policy.plugin", name)]
    if name and name not in _NAMED_POLICIES:
        raise BatonError(f"--policy {name}: expected {', '.join(_NAMED_POLICIES)}, a number or package.module:Class")
    return [f"policy.type={name}"] if name else []


def _describe(policy: PolicyConfig) -> str:
    named = {"threshold": f"threshold {policy.max_local_prefill_tokens}", "plugin": policy.plugin}
    return named.get(policy.type, policy.type)
