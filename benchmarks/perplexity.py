"""A checkpoint's perplexity under Baton and under transformers: python -m benchmarks.perplexity MODEL TEXT_FILE

transformers needs the library of the checkpoint's format, or a `--reference` that holds its dequantised weights.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.config.load import load_config
from baton.models.registry import load_model
from tests.support.direct import DirectRunner

WINDOW = 512


def perplexity(logits_of: Callable[[Tensor], Tensor], windows: Tensor) -> float:
    with torch.inference_mode():
        losses = [cross_entropy(logits_of(window)[:-1].float().cpu(), window[1:]).item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def under_baton(name: str, settings: list[str], windows: Tensor) -> float:
    loaded = load_model(load_config(overrides=[f"model.name={name}", *settings]).model)
    return perplexity(lambda ids: DirectRunner(loaded.model, loaded.device, 1, WINDOW).step({0: ids.tolist()}), windows)


def under_transformers(name: str, windows: Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return perplexity(lambda ids: model(ids[None]).logits[0], windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--reference")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(given.model)(given.text.read_text("utf-8"), return_tensors="pt").input_ids[0]
    windows = ids.unfold(0, WINDOW, WINDOW)[: given.windows]
    ours, theirs = (
        under_baton(given.model, given.set, windows),
        under_transformers(given.reference or given.model, windows),
    )
    print(f"{windows.numel()} tokens: Baton {ours:.3f}, transformers {theirs:.3f}, {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
