"""Times drawing tokens from synthetic logits: python -m benchmarks.kernels.sampling [--vocab N]"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.kernels.sampling import SamplingTables, draw, sample
from baton.kernels.sampling.reference import draw_torch, truncate
from baton.kernels.sizes import cdiv
from baton.sampling import Sampling
from benchmarks.kernels.timing import time_us

OUTPUTS = (1, 64, 256, 1500)
CHECKED = 16  # outputs of each batch that are compared with the torch reference
PROMPT, REPLY = 1000, 200
TEMPERATURE = 0.7
TOP_P = {"temperature": TEMPERATURE, "top_p": 0.9}
PENALTIES = {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0.25}
PLAIN: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": TEMPERATURE},
    "temperature, grammar": {"temperature": TEMPERATURE, "grammar": "random masks"},
}
TRUNCATED: dict[str, dict[str, Any]] = {
    "top-p": TOP_P,
    "top-p, top-k 20": TOP_P | {"top_k": 20},
    "top-p, top-k 5000": TOP_P | {"top_k": 5000},
    "top-p, top-k 20, penalties": TOP_P | PENALTIES | {"top_k": 20},
}


class Batch:
    """The operands of `draw` for the largest batch. A smaller batch is its first outputs."""

    def __init__(self, vocab: int) -> None:
        count = max(OUTPUTS)
        self.tokens = torch.randint(vocab, (PROMPT + REPLY,)).tolist()
        self.tables = SamplingTables(count, vocab, torch.device("cuda"))
        outputs = [(self.tokens[-1], len(self.tokens) - 1, row, 0) for row in range(1, count + 1)]
        self.outputs = torch.tensor(outputs, dtype=torch.int32, device="cuda")
        self.masks = torch.randint(-(2**31), 2**31, (count, cdiv(vocab, 32)), device="cuda").int()
        self.newest = self.outputs.new_zeros(count + 1, 2)

    def start(self, outputs: range, options: dict[str, Any]) -> None:
        new: list[tuple[int, Sampling, Sequence[int], int]] = [
            (index + 1, Sampling(max_tokens=1000, seed=index, **options), self.tokens, PROMPT) for index in outputs
        ]
        self.tables.start(new)

    def bind(self, function: Callable[..., Tensor], logits: Tensor, part: slice) -> Callable[[], Tensor]:
        return partial(function, logits[part], self.outputs[part], self.tables, self.masks[part], self.newest)


def check_and_time(batch: Batch, logits: Tensor, options: dict[str, Any]) -> list[float]:
    batch.start(range(len(logits)), options)
    microseconds = []
    for count in OUTPUTS:
        checked = range(count)[-CHECKED:]
        batch.start(checked, options)
        expected = batch.bind(draw_torch, logits, slice(checked.start, count))()
        batch.start(checked, options)  # the reference counted its tokens
        step = batch.bind(draw, logits, slice(count))
        torch.testing.assert_close(step()[checked.start :], expected)
        microseconds.append(time_us(step))
    return microseconds


def time_padding(batch: Batch, logits: Tensor, count: int) -> float:
    padding = torch.zeros_like(batch.outputs[:count])
    return time_us(partial(draw, logits[:count], padding, batch.tables, batch.masks, batch.newest))


def time_plain_kernel(logits: Tensor, temperature: float, top_p: float = 1.0) -> float:
    """`sample`, after a sort in torch if `top_p` is below 1."""
    seeds = torch.arange(len(logits), device="cuda")
    heat, shares = (logits.new_full((len(logits),), each) for each in (temperature, top_p))
    zeros = torch.zeros_like(seeds)
    if top_p == 1:
        return time_us(partial(sample, logits, heat, seeds, zeros))
    return time_us(lambda: sample(truncate(logits, heat, zeros, shares), heat, seeds, zeros), replays=3)


def print_row(name: str, microseconds: list[float]) -> None:
    print(f"{name:<40}" + "".join(f"{each:10.1f}" for each in microseconds), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=129_280)
    vocab = parser.parse_args().vocab
    torch.manual_seed(0)
    batch = Batch(vocab)
    # Flat logits are like a random-weight model's. Peaked ones follow Zipf's law, and put 61% on the best token.
    noise = torch.randn(max(OUTPUTS), vocab, device="cuda")
    flat, peaked = (each.bfloat16().float() for each in (noise, 20 - 2 * (noise.argsort(1) + 1).log()))

    print(f"Microseconds to draw from {vocab:,} synthetic logits on {torch.cuda.get_device_name()}")
    print(f"{'outputs':<40}" + "".join(f"{count:10}" for count in OUTPUTS))
    print_row("`sample`, greedy", [time_plain_kernel(flat[:count], 0.0) for count in OUTPUTS])
    print_row("`sample`, temperature", [time_plain_kernel(flat[:count], TEMPERATURE) for count in OUTPUTS])
    print_row("sort and `sample`, top-p", [time_plain_kernel(flat[:count], **TOP_P) for count in OUTPUTS])
    print_row("padding", [time_padding(batch, flat, count) for count in OUTPUTS])
    for name, options in PLAIN.items():
        print_row(name, check_and_time(batch, flat, options))
    for shape, logits in {"flat": flat, "peaked": peaked}.items():
        for name, options in TRUNCATED.items():
            print_row(f"{name} ({shape})", check_and_time(batch, logits, options))


if __name__ == "__main__":
    main()
