"""Runs every size of step on the scratch block, to compile its kernels and to find the peak of memory."""

from collections.abc import Callable

import torch

from baton.engine.runner.runner import Runner
from baton.engine.scheduler.plan import Chunk, Plan
from baton.engine.scheduler.sequence import Sequence
from baton.messages import Job
from baton.models.registry import LoadedModel
from baton.sampling import Sampling

_COSTLIEST = Sampling(max_tokens=1, temperature=1, top_p=0.9, top_logprobs=1)


def rehearse(
    loaded: LoadedModel,
    max_running: int,
    step_tokens: int,
    widths: list[int],
    graph_tokens: int,
    report: Callable[[str], None],
) -> int:
    """Returns the GPU memory that weights and steps need. `widths` are those of the decode steps to run.

    Decode steps and those of up to `graph_tokens` count twice, since graphs keep their memory to themselves.
    """
    torch.cuda.empty_cache()
    runner = Runner(loaded, {group.name: 1 for group in loaded.model.cache_spec.groups}, max_running)
    plans, resident, peaks = _plans(loaded, max_running, step_tokens, widths), torch.cuda.memory_allocated(), [0, 0]
    for done, plan in enumerate(plans):
        report(f"compiling kernels {done / len(plans):.0%}")
        torch.cuda.reset_peak_memory_stats()
        runner.launch(plan).result()
        is_captured = plan.is_decode or sum(len(chunk.tokens) for chunk in plan.chunks) <= graph_tokens
        peaks[is_captured] = max(peaks[is_captured], torch.cuda.max_memory_allocated() - resident)
    del runner
    torch.cuda.empty_cache()
    return resident + max(peaks) + peaks[True]


def claim_working_memory(runner: Runner, loaded: LoadedModel, step_tokens: int) -> None:
    """Capturing graphs hands it back to the driver, and the first long prompt would wait to get it again."""
    tokens = min(step_tokens, loaded.max_length)
    runner.launch(_plan(loaded, 1, tokens, tokens)).result()


def _plans(loaded: LoadedModel, max_running: int, step_tokens: int, widths: list[int]) -> list[Plan]:
    longest, counts = loaded.max_length, _powers_of_two(min(max_running, step_tokens))
    plans = [] if 0 in widths else [_plan(loaded, count, 1, longest) for count in counts]
    last_anchor = max(1, longest - loaded.draft_reach)
    plans += [_plan(loaded, count, 1, last_anchor, width) for width in widths for count in counts]
    for tokens in _powers_of_two(min(step_tokens, longest)):
        plans.append(_plan(loaded, 1, tokens, tokens))
        if tokens > 1:  # one token far along sizes the buffers for a long context, without all the work
            plans.append(_plan(loaded, 1, tokens - 1, tokens - 1))
            plans[-1].chunks.extend(_plan(loaded, 1, 1, longest).chunks)
        if (image := loaded.model.smallest_image) and image.stop <= tokens:
            plans.append(_plan(loaded, 1, tokens, tokens))
            plans[-1].chunks[0].sequence.images = (image,)
    if step_tokens > longest:
        plans.append(_plan(loaded, step_tokens // longest, longest, longest))
    return plans


def _plan(loaded: LoadedModel, sequences: int, tokens: int, context: int, width: int | None = None) -> Plan:
    sequence = Sequence(loaded.model.cache_spec, 0, Job([], 0, _COSTLIEST))
    if loaded.encoder_only:
        sequence.replay_floor = context
    chunk = Chunk(sequence, context - tokens, [0] * tokens, not loaded.encoder_only, tokens)
    return Plan([chunk] * sequences, [], [], is_decode=width is not None, width=width or 0)


def _powers_of_two(limit: int) -> list[int]:
    """Up to and including `limit` itself."""
    return sorted({1 << exponent for exponent in range(limit.bit_length())} | {limit})
