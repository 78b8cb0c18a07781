"""Times the Gated DeltaNet kernels on bfloat16 activations, after checking them against their torch references.

python -m benchmarks.kernels.deltanet [--sweep]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from baton.kernels.deltanet import Convolution, Heads, Step
from baton.kernels.deltanet.convolution.reference import convolve_torch
from baton.kernels.deltanet.convolution.triton_kernel import convolve_triton
from baton.kernels.deltanet.rule.reference import delta_rule_torch
from baton.kernels.deltanet.rule.triton_kernel import Tiling, delta_rule_triton
from benchmarks.kernels.timing import time_us

HEADS = Heads(16, 32, 128, 128)
BLOCK_TOKENS = 256
TAPS = 4
STEPS = [
    (1, 1, 0),
    (16, 1, 0),
    (64, 1, 0),
    (256, 1, 0),
    (1, 4, 3),
    (64, 4, 3),
    (1, 4096, 0),
]  # sequences, tokens, drafts
RECURRENT_SWEEP = [{"recurrent": Tiling(*each)} for each in [(16, 1), (32, 1), (32, 2), (64, 2), (128, 4), (128, 8)]]
CHUNKED_SWEEP = [{"scan": Tiling(*each)} for each in [(64, 4, 2), (32, 4, 3), (128, 8, 2)]] + [{"solve_warps": 8}]


class Case:
    """Several equal steps on separate blocks, so that none finds its state in L2. All drafts were accepted."""

    def __init__(self, sequences: int, tokens: int, drafts: int, state_dtype: torch.dtype) -> None:
        ints: dict[str, Any] = {"dtype": torch.int32, "device": "cuda"}
        start = 100 if tokens < BLOCK_TOKENS else BLOCK_TOKENS
        width = -(-(start + tokens) // BLOCK_TOKENS)
        copies = 8 if sequences * tokens <= 64 else min(sequences, 2)
        tables = torch.randperm(copies * sequences * width, **ints).view(copies, sequences, width)
        blocks, state = tables.numel(), (HEADS.value_count, HEADS.key_dim, HEADS.value_dim)
        self.states = torch.randn(blocks, *state, dtype=state_dtype, device="cuda")
        self.recent = torch.randn(blocks, TAPS - 1 + drafts, HEADS.inputs, device="cuda").bfloat16()
        self.projected = torch.randn(sequences * tokens, HEADS.inputs, device="cuda").bfloat16()
        rates = (-4 * torch.rand(HEADS.value_count, device="cuda")).exp()
        taps = torch.randn(TAPS, HEADS.channels, device="cuda").bfloat16() / 2
        self.weights = Convolution(HEADS, taps, rates, torch.randn_like(rates))
        rows = torch.arange(sequences, **ints).repeat_interleave(tokens)
        positions = torch.arange(start, start + tokens, **ints).repeat(sequences)
        starts = torch.arange(sequences + 1, **ints) * tokens
        reached = torch.full((blocks, 1), start - drafts, **ints) if drafts else None
        self.layout = rows, positions, starts, None, tokens <= 1 + drafts, BLOCK_TOKENS, drafts, reached, torch.bfloat16
        self.steps = [Step(table, *self.layout) for table in tables]


def check(label: str, actual: Tensor, expected: Tensor) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error < 1e-2:
        raise SystemExit(f"{label}: relative error {error:.1e} against the reference")


def measure(sequences: int, tokens: int, drafts: int, state_dtype: torch.dtype, variants: list[dict[str, Any]]) -> None:
    case = Case(sequences, tokens, drafts, state_dtype)
    label = f"{sequences:>3} x {tokens:<4} tokens, {drafts} replayed, {str(state_dtype)[6:]:<8} state"
    first = case.steps[0]
    mixed, gates = convolve_torch(case.projected, case.weights, case.recent.clone(), first)
    actual = convolve_triton(case.projected, case.weights, case.recent, first)
    check(label, actual[0], mixed)
    check(label, actual[1], gates)
    calls = [functools.partial(convolve_triton, case.projected, case.weights, case.recent, step) for step in case.steps]
    convolution = time_us(*calls)
    for options in variants:
        expected_states = case.states.clone()
        expected = delta_rule_torch(mixed, gates, HEADS, expected_states, first)
        calls = [
            functools.partial(delta_rule_triton, mixed, gates, HEADS, case.states, step, **options)
            for step in case.steps
        ]
        try:
            check(f"{label} {options}", calls[0](), expected)
        except OutOfResources:
            print(f"{options} does not fit this GPU")
            continue
        check(f"{label} {options}", case.states[first.block_table], expected_states[first.block_table])
        print(f"{label}  rule {time_us(*calls):6.1f} us", options or f" convolution {convolution:5.1f} us")


def compare_with_decoding(tokens: int) -> None:
    """What a prompt would cost if it took decoding's kernel, as it must to get the bits that decoding gives."""
    case = Case(1, tokens, 1, torch.float32)
    rows, positions, starts, depths, _, *others = case.layout
    steps = [Step(case.steps[0].block_table, rows, positions, starts, depths, each, *others) for each in (False, True)]
    mixed, gates = convolve_triton(case.projected, case.weights, case.recent, steps[0])
    chunked, recurrent = (
        time_us(functools.partial(delta_rule_triton, mixed, gates, HEADS, case.states, step)) for step in steps
    )
    print(f"{tokens} tokens: {chunked:.0f} us in chunks, {recurrent:.0f} us token by token")


def extra_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def compare_with_up_casting(sequences: int) -> None:
    """A bfloat16 pool in place, against gathering it to float32, running the same kernel, and scattering it back."""
    case = Case(sequences, 1, 0, torch.bfloat16)
    mixed, gates = convolve_triton(case.projected, case.weights, case.recent, case.steps[0])
    gathered = Step(torch.arange(sequences, dtype=torch.int32, device="cuda")[:, None], *case.layout)

    def through_float32(states: Tensor, blocks: Tensor) -> Tensor:
        scratch = states.index_select(0, blocks).float()
        out = delta_rule_triton(mixed, gates, HEADS, scratch, gathered)
        states.index_copy_(0, blocks, scratch.to(states.dtype))
        return out

    copy = case.states.clone()
    native = [functools.partial(delta_rule_triton, mixed, gates, HEADS, case.states, step) for step in case.steps]
    widened = [functools.partial(through_float32, copy, step.block_table[:, 0].long()) for step in case.steps]
    if not (torch.equal(native[0](), widened[0]()) and torch.equal(case.states, copy)):
        raise SystemExit(f"batch {sequences}: the native path is not bit-identical to up-casting")
    for name, calls in (("in place", native), ("through float32", widened)):
        print(
            f"batch {sequences:<3} {name:<16}{time_us(*calls):7.1f} us {extra_bytes(calls[0]) / 2**20:7.1f} MiB extra"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also time other tilings")
    sweep = parser.parse_args().sweep
    print(f"{torch.cuda.get_device_name()}, {HEADS}, blocks of {BLOCK_TOKENS}, random inputs")
    for sequences, tokens, drafts in STEPS:
        others = CHUNKED_SWEEP if tokens > 1 + drafts else RECURRENT_SWEEP if sequences in (1, 64) else []
        for state_dtype in (torch.bfloat16, torch.float32):
            measure(sequences, tokens, drafts, state_dtype, [{}, *others] if sweep else [{}])
    for sequences in (1, 64, 256):
        compare_with_up_casting(sequences)
    compare_with_decoding(4096)


if __name__ == "__main__":
    main()
