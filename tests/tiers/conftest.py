import pytest

from tests.support.dense_checkpoints import write_dense
from tests.support.families import FAMILIES
from tests.support.tiered import Model


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return Model(write_dense(tmp_path_factory.mktemp("dense"), "llama"), "model.block_tokens=16")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    checkpoint, settings = FAMILIES[request.param]
    return Model(checkpoint(tmp_path_factory.mktemp("checkpoint")), *settings)
