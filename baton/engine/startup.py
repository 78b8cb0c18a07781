"""Builds an engine: compiles its kernels, and gives the cache whatever memory is left."""

from collections.abc import Callable

import psutil
import torch

from baton.cache.manager import CacheManager
from baton.cache.sizing import block_counts
from baton.config.schema import GPU_SHARE, RAM_SHARE, WorkerConfig
from baton.engine.engine import Engine
from baton.engine.lockstep import LockstepEngine, Proposal
from baton.engine.runner.runner import Runner
from baton.engine.runner.short_prompts import shapes
from baton.engine.runner.step import Step
from baton.engine.runner.warm_up import claim_working_memory, rehearse
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.speculation.draft_budget import DraftBudget, widths
from baton.models.registry import LoadedModel

_GPU_HEADROOM = 1536 << 20  # for the CUDA context, graphs and fragmentation, which the rehearsal does not measure


def build_engine(
    loaded: LoadedModel,
    settings: WorkerConfig,
    *,
    generates: bool = True,
    staging_bytes: int = 0,
    report: Callable[[str], None] = print,
    tell: Callable[[Step | Proposal], None] = lambda message: None,
) -> Engine:
    """All of a worker's ranks build theirs at once, and `tell` reaches the others."""
    spec, ranks, on_gpu = loaded.model.cache_spec, loaded.ranks, loaded.device.type == "cuda"
    step_tokens = settings.step_tokens or (8192 if on_gpu else 512)
    fraction = settings.memory_fraction or (GPU_SHARE if on_gpu else RAM_SHARE)
    draft_widths = widths(loaded.drafts if generates else 0, loaded.speculation.shorten)
    decode_widths = draft_widths if generates else []
    runs_ahead = not any(ranks.all.exchange(loaded.model.waits_for_device))  # which may depend on a node's memory
    has_graphs = on_gpu and runs_ahead and settings.cuda_graphs and ranks.all.fits_graphs
    # Under attention DP, ranks with different prompts would each pick another graph.
    longest_padded = min(step_tokens, loaded.max_length) if has_graphs and not ranks.attention_dp else 0
    padded = shapes(longest_padded, settings.max_running, spec.replay_tail)
    sizes = tuple(shape.tokens for shape in padded)
    if on_gpu:
        peak = rehearse(loaded, settings.max_running, step_tokens, decode_widths, max(sizes, default=0), report)
        free, total = torch.cuda.mem_get_info(loaded.device)
        budget = min(int(fraction * total), free + torch.cuda.memory_reserved()) - peak - _GPU_HEADROOM
    else:
        memory = psutil.virtual_memory()
        budget = min(int(fraction * memory.total), memory.available)
    counts = block_counts(
        spec.on_each_of(ranks.tensor.size),
        min(ranks.all.exchange(budget - staging_bytes)),
        max_running=settings.max_running,
        step_tokens=step_tokens,
        draft_reach=loaded.draft_reach,
        max_tokens=settings.cache_tokens,
    )
    runner = Runner(loaded, counts, settings.max_running)
    if has_graphs:
        report("capturing graphs")
        runner.prompt_shapes = padded
        runner.capture_graphs(decode_widths)
    if on_gpu:
        claim_working_memory(runner, loaded, step_tokens)
    cache = CacheManager(spec, counts)
    scheduler = Scheduler(cache, settings.max_running, step_tokens, loaded.max_length, loaded.draft_reach, sizes)
    throttle = DraftBudget(draft_widths[-1], loaded.speculation.shorten)
    overlap = settings.overlap and runs_ahead
    if ranks.attention_dp:
        return LockstepEngine(scheduler, runner, throttle, ranks.all, tell, overlap=overlap)
    runner.on_launch = tell
    return Engine(scheduler, runner, throttle, overlap=overlap)
