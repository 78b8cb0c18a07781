"""`baton measure`."""

import gc
import os
import platform
import sys
from pathlib import Path
from typing import Annotated

import typer

from baton.cli.logs import LogLevelOption, set_log_level, start_log
from baton.cli.workload import positive
from baton.config.load import as_overrides, load_config, override
from baton.config.schema import Role
from baton.errors import BatonError


def measure(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.", show_default=False)] = None,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("costs.json"),
    context: Annotated[int | None, typer.Option(help="The longest to time; by default 16 steps' worth.", min=1)] = None,
    role: Annotated[Role, typer.Option(help="Whose settings apply. A decode worker's costs serve both.")] = "decode",
    collective_us: Annotated[
        float, typer.Option(help="Assumed for each collective between ranks.", callback=positive)
    ] = 12.0,
    collective_gb_per_s: Annotated[float, typer.Option(help="Assumed into each rank.", callback=positive)] = 300.0,
    config: Annotated[Path | None, typer.Option(help="A file of settings.")] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
    log_level: LogLevelOption = None,
) -> None:
    """Time a model's steps on this machine, with and without drafts, for `baton simulate`.

    Of a worker of several ranks, one is timed, on one device, and the others are emulated.
    """
    named = [override("model.name", model)] if model else []
    level = start_log("measure", log_level)
    chosen = load_config(config, [*(settings or []), *named, *level])
    set_log_level(chosen.log)
    if out.exists() or not os.access(out.parent, os.W_OK):
        raise BatonError(f"{out} exists; choose another name" if out.exists() else f"cannot write in {out.parent}")

    import torch

    from baton.bench.simulation.costs import Costs, StepTimes
    from baton.distributed.emulated_group import Interconnect
    from baton.distributed.shards import describe
    from baton.engine.one_rank import build_one_rank
    from baton.engine.step_profile import METHOD, StepProfile

    worker = chosen.worker(role)
    if worker.threads:
        torch.set_num_threads(worker.threads)
    loaded, engine, _ = build_one_rank(chosen, role, Interconnect(collective_us / 1e6, collective_gb_per_s * 1e9))
    gc.freeze()  # as a worker does
    scheduler = engine.scheduler
    profile = StepProfile(engine, loaded.model.vocab_size, context or 16 * scheduler.budget.step_tokens)
    on_gpu = loaded.device.type == "cuda"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    emulated = (
        f" One rank of {describe(loaded.ranks)} was timed. The others were emulated, and each collective was given "
        f"{collective_us:g} µs and {collective_gb_per_s:g} GB/s."
    )
    batch = scheduler.max_running if role == "decode" else 1
    costs = Costs(
        model=Path(chosen.model.name).name,
        device=torch.cuda.get_device_name(loaded.device) if on_gpu else cpu,
        method=METHOD + emulated * (worker.tp > 1),
        settings=[each for each in as_overrides(chosen) if not each.startswith("model.name=")],
        max_length=scheduler.max_length,
        step_tokens=scheduler.budget.step_tokens,
        block_counts={name: pool.capacity + 1 for name, pool in scheduler.cache.pools.items()},
        cache_spec=scheduler.cache.spec,
        timings=profile.run(batch, lambda activity: print(activity, file=sys.stderr)),
        host_computes=not on_gpu,
        runs_ahead=on_gpu and engine.overlap,
        graphs=sorted({(bucket.tokens, bucket.tail or 0) for bucket in scheduler.buckets.for_prompts}),
        drafts=engine.draft_budget.widest,
        draft_reach=loaded.draft_reach,
        ranks=worker.tp,
        attention_dp=loaded.ranks.attention_dp,
        max_running=scheduler.max_running,
    )
    costs.write(out)
    print(
        f"wrote {len(costs.timings)} timings to {out}; the fit is off by {StepTimes(costs).mean_error:.1%} on average"
    )
