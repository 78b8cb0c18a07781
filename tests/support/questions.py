"""Requests to a served tiny model, which has 512 tokens."""

import base64

import torch

from tests.support.families import V41_TINY

WHOLE_DISTRIBUTION = {"max_tokens": 16, "logprobs": 512, "return_tokens_as_token_ids": True}


def distributions(completion):
    steps = completion["choices"][0]["logprobs"]["top_logprobs"]
    return torch.tensor([[step[f"token_id:{token}"] for token in range(512)] for step in steps])


def ask_about(served, image):
    url = f"data:image/png;base64,{base64.b64encode((V41_TINY / image).read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Ship in the road, fast " * 6}]
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return served.call("/v1/chat/completions", {"messages": [{"role": "user", "content": parts}]} | options)
