"""Runs every size of step on the scratch block, to compile its kernels and to find the peak of memory."""

from collections.abc import Callable

import torch

from baton.engine.plan import Chunk, Plan
from baton.engine.runner import Runner
from baton.engine.sequence import Sequence
from baton.messages import Job
from baton.models.registry import LoadedModel
from baton.sampling import Sampling

_COSTLIEST = Sampling(max_tokens=1, temperature=1, top_p=0.9, top_logprobs=1)


def rehearse(
    loaded: LoadedModel, max_running: int, step_tokens: int, widths: list[int], report: Callable[[str], None]
) -> int:
    """Returns the most GPU memory in use, weights included. `widths` are those of the decode steps to run."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    runner = Runner(loaded, {group.name: 1 for group in loaded.model.cache_spec.groups}, max_running)
    longest, most = loaded.max_length, min(max_running, step_tokens)
    plans = [_plan(loaded, count, 1, longest) for count in _powers_of_two(most)]
    last_anchor = max(1, longest - loaded.draft_reach)
    plans += [_plan(loaded, count, 1, last_anchor, width) for width in widths for count in _powers_of_two(most)]
    for tokens in _powers_of_two(min(step_tokens, longest)):
        plans += [_plan(loaded, 1, tokens, tokens), _plan(loaded, 1, tokens, longest)]
    plans.append(_plan(loaded, max(1, step_tokens // longest), min(step_tokens, longest), longest))
    for done, plan in enumerate(plans):
        report(f"compiling kernels {done / len(plans):.0%}")
        runner.launch(plan).result()
    del runner
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated()


def _plan(loaded: LoadedModel, sequences: int, tokens: int, context: int, width: int | None = None) -> Plan:
    sequence = Sequence(loaded.model.cache_spec, 0, Job([], 0, _COSTLIEST))
    if loaded.encoder_only:
        sequence.replay_floor = context
    chunk = Chunk(sequence, context - tokens, [0] * tokens, not loaded.encoder_only, tokens)
    return Plan([chunk] * sequences, [], [], is_decode=width is not None, width=width or 0)


def _powers_of_two(limit: int) -> list[int]:
    """Up to and including `limit` itself."""
    return sorted({1 << exponent for exponent in range(limit.bit_length())} | {limit})
