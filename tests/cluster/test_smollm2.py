"""Real weights through real processes, against transformers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.client import Client
from baton.config.schema import PolicyConfig
from tests.support.served import serve, token_ids

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY = 8
THRESHOLD = 64
TOPICS = "tides bread volcanoes chess glaciers bees printing jazz".split()  # noqa: SIM905
PREAMBLE = "I am writing a short book for curious children, and every chapter explains one thing in plain words. " * 4


@pytest.fixture(scope="module")
def served():
    with serve(
        MODEL,
        "model.dtype=float32",
        "policy.type=threshold",
        f"policy.max_local_prefill_tokens={THRESHOLD}",
        "prefill.step_tokens=64",
    ) as it:
        yield it


@pytest.fixture(scope="module")
def cases(thorough):
    """Prompts over the threshold and as many within it, each with transformers' greedy tokens."""
    topics = TOPICS if thorough else TOPICS[:3]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    texts = [
        f"Chapter {n}: {topic}. {PREAMBLE}{'Very ' * n}well, here is how {topic} work:"
        for n, topic in enumerate(topics)
    ]
    texts += [
        f"{topic.title()} are a subject on which many people have written at length. In short, {topic}"
        for topic in topics
    ]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    generated = model.generate(**batch, max_new_tokens=REPLY, do_sample=False, eos_token_id=[])
    return [(tokenizer(text).input_ids, row[-REPLY:].tolist()) for text, row in zip(texts, generated, strict=True)]


def check(completion, expected, route, warm):
    assert token_ids(completion) == expected
    assert completion["baton"]["route"] == route
    assert bool(completion["baton"]["transferred_bytes"]) == (route == "remote")
    assert bool(completion["usage"]["prompt_tokens_details"]["cached_tokens"]) == warm


@pytest.mark.parametrize(
    "concurrent", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["alone", "together"]
)
def test_greedy_tokens_by_both_routes_cold_and_warm(served, cases, concurrent):
    cases = cases if concurrent else cases[::5]

    def run(prompts, salt, max_tokens=REPLY):
        options = {"max_tokens": max_tokens, "cache_salt": f"{salt}{concurrent}"}
        if concurrent:
            return served.complete_all(prompts, **options)
        return [served.complete(prompt, **options) for prompt in prompts]

    prompts = [prompt for prompt, _ in cases]
    for (prompt, expected), cold, warm in zip(cases, run(prompts, "a"), run(prompts, "a"), strict=True):
        check(cold, expected, "remote" if len(prompt) > THRESHOLD else "local", warm=False)
        check(warm, expected, "local", warm=True)

    run([prompt[:17] for prompt in prompts], "b", max_tokens=1)  # caches one block, which leaves long prompts remote
    routes = ["remote" if len(prompt) - 16 > THRESHOLD else "local" for prompt in prompts]
    for (_, expected), route, completion in zip(cases, routes, run(prompts, "b"), strict=True):
        check(completion, expected, route, warm=True)
    assert set(routes) == {"remote", "local"}
    served.wait_until_idle()


def test_a_conversation_by_openai_and_by_grpc(served):
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused")
    messages = [{"role": "user", "content": PREAMBLE + "What is the capital of France?"}]
    first = client.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=16)
    assert "Paris" in first.choices[0].message.content
    assert first.baton["route"] == "remote"

    messages += [
        {"role": "assistant", "content": first.choices[0].message.content},
        {"role": "user", "content": "And Italy?"},
    ]
    chunks = list(
        client.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=16, stream=True)
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Ital" in streamed or "Rome" in streamed
    assert (chunks[-1].baton["route"], chunks[-1].baton["transferred_bytes"]) == ("local", 0)

    chat = [sys.executable, "-m", "baton", "chat", "--url", served.url, "--temperature=0", "--max-tokens=16"]
    talked = subprocess.run(chat, input=f"{messages[0]['content']}\nAnd Italy?\n", capture_output=True, text=True)
    assert talked.stdout.endswith(f"{streamed}\n")
    assert "[local: " in talked.stderr

    with Client(f"127.0.0.1:{served.config.router.grpc_port}") as grpc_client:
        pieces = grpc_client.stream(messages, temperature=0, max_tokens=16)
        assert "".join(piece.text for piece in pieces) == streamed


def test_the_readme_examples(served):
    root = Path(__file__).parents[2]
    readme = (root / "README.md").read_text().replace("localhost:8000", served.url.removeprefix("http://"))
    curl, python = (re.search(rf"```{start}(.*?)```", readme, re.DOTALL)[1] for start in (r"sh\n(?=curl)", "python"))
    direct = os.environ | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    streamed = subprocess.check_output(["sh", "-c", curl], text=True, env=direct)
    assert streamed.count('"delta"') > 2 and streamed.endswith("data: [DONE]\n\n")
    first, second = subprocess.check_output(
        [sys.executable, "-c", python], text=True, cwd=root, env=direct
    ).splitlines()
    assert first.startswith("remote ") and int(first.split()[1]) > PolicyConfig().max_local_prefill_tokens
    assert re.fullmatch(r"local \d+ 0", second)
