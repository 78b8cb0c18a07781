import gc
import logging
import os
from pathlib import Path

import pytest
import torch

from tests.support import forked
from tests.support.interpreter import adjust_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported
    torch.set_num_threads(1)  # tests run side by side, with workers of their own
    adjust_interpreter()
else:  # or reads between two workers of one test process crawl through the host
    os.environ["UCX_CUDA_IPC_ENABLE_SAME_PROCESS"] = "y"


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the long runs, as a GPU always does")


def _is_thorough(config):
    return config.getoption("thorough") or torch.cuda.is_available()


def _is_long(item):
    is_other = (item.callspec.params["family"] not in quick.args for quick in item.iter_markers("thorough_except"))
    return item.get_closest_marker("thorough") or any(is_other)


def pytest_configure(config):
    forked.is_enabled = not _is_thorough(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not _is_thorough(config):
        config.hook.pytest_deselected(items=[item for item in items if _is_long(item)])
        items[:] = [item for item in items if not _is_long(item)]
    # The longest groups go first, so that no core is left idle while one of them runs alone at the end.
    items.sort(key=lambda item: item.path.parent.name not in ("deploy", "faults", "cluster"))
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        # Tests that share a costly fixture run in one process.
        family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
        group = "lab" if "shared_lab" in item.fixturenames else f"{item.path.stem}-{family}"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all imported modules


@pytest.fixture(autouse=True)
def _default_log_level():
    """A command that a test runs in its own process sets the level for good."""
    yield
    logging.getLogger("baton").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def device():
    """The GPU if there is one. Otherwise the CPU, where Triton kernels run in the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def thorough(request):
    """Whether a test should use its long form, such as every prompt of a reference set."""
    return _is_thorough(request.config)


@pytest.fixture(scope="session")
def reference_data():
    """Checkpoints and vectors that are too large for the repository, or belong to others."""
    if "BATON_TEST_DATA" not in os.environ:
        pytest.skip("BATON_TEST_DATA is not set")
    return Path(os.environ["BATON_TEST_DATA"]).resolve()


@pytest.fixture
def triton_path(monkeypatch):
    """Send every operation to its Triton kernel, also on a CPU."""
    monkeypatch.setattr("baton.kernels.dispatch.runs_triton", lambda tensor: True)
