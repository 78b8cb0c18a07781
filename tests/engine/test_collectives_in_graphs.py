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


def record_groups(patch, collective):
    """The group of each call. Keeping its tensors would fill a graph's memory pool."""
    calls, real = [], getattr(ProcessGroup, collective)
    patch.setattr(ProcessGroup, collective, lambda self, *args: calls.append(self) or real(self, *args))
    return calls


@pytest.mark.parametrize(
    ("name", "attentions"),
    [("deepseek-v4.1-replay", "tp dp cp"), ("qwen3.5-moe", "tp dp")],
    ids=["v4.1", "qwen3.5-moe"],
)
def test_prompts_and_decoding_are_unchanged(name, attentions, process_group, device, thorough, tmp_path):
    checkpoint, settings = FAMILIES[name]
    config = load_config(overrides=[f"model.name={checkpoint(tmp_path)}", *SETTINGS, *settings])
    on_gpu = device.type == "cuda"
    assert dist.get_backend(process_group.devices) == ("nccl" if on_gpu else "gloo")

    def start(ranks):
        return InProcessCluster(load_model(config.model, config.speculation, ranks=ranks), config)

    def replies(cluster):
        requests = cluster.generate(PROMPTS, Sampling(max_tokens=40 if thorough else 10))
        assert {each.served.route for each in requests} == {"local", "remote"}
        return [reply(each) for each in requests]

    with start(ONE_RANK) as cluster:
        expected = replies(cluster)
    for attention in attentions.split():
        collective = "all_reduce" if attention == "tp" else "reduce_scatter"
        with pytest.MonkeyPatch.context() as patch:
            calls = record_groups(patch, collective)
            with start(Ranks(process_group, 1, attention == "dp", attention == "cp")) as cluster:
                at_start = len(calls)
                assert replies(cluster) == expected, attention
        assert process_group in calls, attention
        assert (len(calls) == at_start) == on_gpu, attention  # a replayed graph makes no call from Python
