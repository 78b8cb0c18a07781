"""A group of one rank takes the path of many. On a GPU that is NCCL, inside CUDA graphs."""

import os
from unittest import mock

import pytest
import torch.distributed as dist

from baton.config.load import load_config
from baton.distributed.process_group import ONE_RANK, ProcessGroup, Ranks
from baton.distributed.rendezvous import join
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.families import EXACT, FAMILIES
from tests.support.in_process import SMALL, InProcessCluster, reply

PROMPTS = [list(range(3, 80)), [5, 9, 7], list(range(200, 230))]
SETTINGS = [*EXACT, *SMALL, "speculation.shorten=false", "policy.max_local_prefill_tokens=8"]
SETTINGS += [f"{role}.{key}" for role in ("prefill", "decode") for key in ("step_tokens=128", "max_running=4")]


@pytest.fixture(scope="module")
def process_group(device):
    with mock.patch.dict(os.environ):  # it names the interface there
        yield join(dist.HashStore(), 0, 1, "127.0.0.1", device)[0]
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        *((name, attention) for name in ("deepseek-v4.1-replay", "qwen3.5-moe") for attention in ("tp", "dp")),
        ("deepseek-v4.1-replay", "cp"),
    ],
)
def test_prompts_and_decoding_are_unchanged(name, attention, process_group, device, tmp_path, monkeypatch):
    checkpoint, settings = FAMILIES[name]
    config = load_config(overrides=[f"model.name={checkpoint(tmp_path)}", *SETTINGS, *settings])
    collective = "all_reduce" if attention == "tp" else "reduce_scatter"
    calls, real, replies = [], getattr(ProcessGroup, collective), []
    monkeypatch.setattr(ProcessGroup, collective, lambda self, *args: calls.append(self) or real(self, *args))
    for ranks in (ONE_RANK, Ranks(process_group, 1, attention == "dp", attention == "cp")):
        with InProcessCluster(load_model(config.model, config.speculation, ranks=ranks), config) as cluster:
            at_start = len(calls)
            requests = [cluster.submit(prompt, Sampling(max_tokens=40)) for prompt in PROMPTS]
            cluster.run_until(lambda requests=requests: all(each.finish_reason for each in requests))
        replies.append([reply(each) for each in requests])
    assert replies[0] == replies[1]
    assert {each.served.route for each in requests} == {"local", "remote"}
    assert process_group in calls
    on_gpu = device.type == "cuda"
    assert dist.get_backend(process_group.devices) == ("nccl" if on_gpu else "gloo")
    assert (len(calls) == at_start) == on_gpu  # a replayed graph makes no call from Python
