import random
from typing import NamedTuple

import pytest

from baton.config.load import load_config
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.dense_checkpoints import write_dense
from tests.support.in_process import InProcessCluster, reply
from tests.support.needs import need
from tests.support.network import can_make_networks
from tests.support.served import MODEST


class Tiny(NamedTuple):
    folder: str
    prompts: list
    replies: list  # greedy, from one process
    reply_tokens: int = 96


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = str(write_dense(tmp_path_factory.mktemp("tiny"), "llama"))
    draw = random.Random(0)
    prompts = [draw.choices(range(2, 512), k=length) for length in (40, 150, 333, 600)]
    config = load_config(overrides=[f"model.name={folder}", "model.device=cpu", "prefill.workers=0", *MODEST])
    with InProcessCluster(load_model(config.model), config) as single:
        requests = single.generate(prompts, Sampling(max_tokens=Tiny._field_defaults["reply_tokens"]))
    return Tiny(folder, prompts, [reply(request) for request in requests])


@pytest.fixture(scope="session")
def namespaces():
    need(can_make_networks(), "the right to make network namespaces")
