import random
from typing import NamedTuple

import pytest

from baton.config.load import load_config
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.deepseek_checkpoints import write_v32
from tests.support.dense_checkpoints import write_dense
from tests.support.in_process import InProcessCluster, reply
from tests.support.needs import need
from tests.support.network import can_make_networks
from tests.support.served import MODEST


class Tiny(NamedTuple):
    folder: str
    settings: dict  # of the model
    prompts: list
    replies: list  # greedy, from one process
    reply_tokens: int


def _with_replies(folder, lengths, reply_tokens, **settings):
    draw = random.Random(0)
    prompts = [draw.choices(range(2, 512), k=length) for length in lengths]
    model = [f"model.{key}={value}" for key, value in {"name": folder, "device": "cpu", **settings}.items()]
    config = load_config(overrides=[*model, "prefill.workers=0", *MODEST])
    with InProcessCluster(load_model(config.model), config) as single:
        requests = single.generate(prompts, Sampling(max_tokens=reply_tokens))
    return Tiny(str(folder), settings, prompts, [reply(request) for request in requests], reply_tokens)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return _with_replies(write_dense(tmp_path_factory.mktemp("tiny"), "llama"), (40, 150, 333, 600), 96)


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """Unrounded, so that the order of a sum over ranks cannot change a token."""
    folder = write_v32(tmp_path_factory.mktemp("moe"), quantised=False, num_hidden_layers=2)
    return _with_replies(folder, (10, 20, 45, 70), 12, dtype="float32", kv_cache="unrounded")


@pytest.fixture(scope="session")
def namespaces():
    need(can_make_networks(), "the right to make network namespaces")
