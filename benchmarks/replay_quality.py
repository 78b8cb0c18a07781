"""What each mode of bounded replay costs V4.1-mini in loss and recall.

`python -m benchmarks.replay_quality` reads the checkpoint and its prompts from $BATON_TEST_DATA, and runs on a CPU.
"""

import argparse
import json
import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from baton.models.base import Model
from tests.support.direct import DirectRunner
from tests.support.v41_tiny import copy_groups, load_exact

CPU = torch.device("cpu")
LONGEST = 1088
# name -> (decoder replay, encoder replay, replay on generation)
MODES = {
    "No replay": (False, False, False),
    "Decoder": (True, False, False),
    "Generation-side": (True, False, True),
    "Encoder": (False, True, False),
    "Encoder and decoder": (True, True, False),
}


def reply_logits(model: Model, encoder: Model | None, prompt: list[int], reply: list[int]) -> Tensor:
    """The logits that predict each token of the reply, given those before it."""
    spec, runner = model.cache_spec, DirectRunner(model, CPU, 1, LONGEST)
    floor = runner.floors[0] = spec.replay_floor(len(prompt))
    if encoder is not None:
        prefill = DirectRunner(encoder, CPU, 1, LONGEST)
        prefill.step({0: prompt[:floor]})
        copy_groups(prefill, runner, {group.name for group in prefill.spec.groups})
        runner.lengths[0] = floor
    elif spec.rebuild_tokens:
        hit = spec.anchor(len(prompt))  # the latest there can be, which leaves the least room to recover
        earlier = DirectRunner(model, CPU, 1, LONGEST)
        earlier.floors[0] = hit
        earlier.step({0: prompt[:hit]})
        copy_groups(earlier, runner, {"history"})
        runner.held[0], runner.window_floors[0] = hit, hit - spec.rebuild_tokens
        runner.lengths[0] = hit - spec.rebuild_tokens - spec.rebuild_lead
    return runner.step({0: prompt[runner.lengths[0] :] + reply[:-1]})[-len(reply) :]


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recall-prompts", type=int, default=100, help="how many of the 200 to ask")
    count = parser.parse_args().recall_prompts
    if "BATON_TEST_DATA" not in os.environ:
        parser.error("BATON_TEST_DATA is not set")
    mini = Path(os.environ["BATON_TEST_DATA"]) / "golden" / "deepseek-v4.1-mini"
    texts, questions = read_lines(mini / "prompts.jsonl"), read_lines(mini / "recall.jsonl")[:count]
    targets = torch.tensor([token for text in texts for token in text["continuation_ids"]])

    print("| Replay | Loss | Mean KL | Same top token | Recall |\n|---|---:|---:|---:|---:|")
    baseline = None
    for name, (decoder_replay, encoder_replay, on_generation) in MODES.items():
        settings = {"kv_cache": "native", "decoder_replay": decoder_replay, "encoder_replay": encoder_replay}
        model = load_exact(mini, CPU, **settings).model
        encoder = load_exact(mini, CPU, encoder_only=True, **settings).model if on_generation else None
        logits = [reply_logits(model, encoder, text["prompt_ids"], text["continuation_ids"]) for text in texts]
        logprobs = torch.cat(logits).log_softmax(1)
        baseline = logprobs if baseline is None else baseline
        loss = functional.nll_loss(logprobs, targets)
        divergence = functional.kl_div(logprobs, baseline, reduction="batchmean", log_target=True)
        same = (logprobs.argmax(1) == baseline.argmax(1)).sum()
        right = sum(
            reply_logits(model, encoder, asked["prompt_ids"], asked["answer_ids"]).argmax(1).tolist()
            == asked["answer_ids"]
            for asked in questions
        )
        cells = name, f"{loss:.4f}", f"{divergence:.1e}", f"{same}/{len(targets)}", f"{right}/{len(questions)}"
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
