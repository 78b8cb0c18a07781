"""Output rate of one aggregated worker, at the client, beside transformers': python -m benchmarks.engines

On a GPU: a model of Llama-3.2-1B's shape with random weights, 64 requests, against continuous batching. On a CPU:
SmolLM2, 16 requests, against batched `generate`. Prompts are 128 random tokens, and the time includes their prefill.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from baton.cluster.local import LocalCluster
from baton.config.load import load_config
from baton.config.schema import ModelConfig
from benchmarks.serving import FREE_PORTS

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
Generate = Callable[[list[list[int]]], int]  # prompts -> tokens generated


def best_rate(generate: Generate, requests: int) -> float:
    """Of two rounds, each with new prompts. The first may include a warm-up."""
    rates = []
    for seed in range(2):
        prompts = [random.Random(f"{seed} {n}").choices(range(10, 40_000), k=128) for n in range(requests)]
        started = time.perf_counter()
        rates.append(generate(prompts) / (time.perf_counter() - started))
    return max(rates)


def served(url: str, reply: int) -> Generate:
    async def one(session: aiohttp.ClientSession, prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": True}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            return (await response.json())["usage"]["completion_tokens"]

    async def together(prompts: list[list[int]]) -> int:
        async with aiohttp.ClientSession(url) as session:
            return sum(await asyncio.gather(*(one(session, prompt) for prompt in prompts)))

    return lambda prompts: asyncio.run(together(prompts))


def continuous_batching(folder: str, reply: int) -> Generate:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    greedy = GenerationConfig(max_new_tokens=reply, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(max_memory_percent=0.3)

    def generate(prompts: list[list[int]]) -> int:
        results = model.generate_batch(prompts, greedy, batching, persistent_manager=True)
        return sum(len(result.generated_tokens) for result in results.values())

    return generate


def batched_generate(name: str, reply: int) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def generate(prompts: list[list[int]]) -> int:
        ids = torch.tensor(prompts)
        whole = model.generate(ids, attention_mask=ids > 0, max_new_tokens=reply, do_sample=False, eos_token_id=[])
        return whole.numel() - ids.numel()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", metavar="URL", help="on a CPU, also time this llama.cpp server of SmolLM2")
    parser.add_argument("--cpu", action="store_true", help="leave the GPU unused")
    arguments = parser.parse_args()
    other, on_gpu = arguments.llama_cpp, torch.cuda.is_available() and not arguments.cpu
    requests, reply = (64, 128) if on_gpu else (16, 64)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_1B))
        model = [f"model.name={folder}", "model.weights=random"] if on_gpu else ["model.device=cpu"]
        with LocalCluster(load_config(overrides=[*model, "prefill.workers=0", *FREE_PORTS])) as cluster:
            cluster.start()
            ours = best_rate(served(cluster.url, reply), requests)
        print(f"Baton: {ours:,.0f} tokens/s", flush=True)
        theirs = continuous_batching(folder, reply) if on_gpu else batched_generate(ModelConfig().name, reply)
    for name, generate in {"transformers": theirs, **({"llama.cpp": served(other, reply)} if other else {})}.items():
        rate = best_rate(generate, requests)
        print(f"{name}: {rate:,.0f} tokens/s; Baton is {ours / rate:.2f}× that", flush=True)


if __name__ == "__main__":
    main()
