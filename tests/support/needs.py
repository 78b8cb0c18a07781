"""What some tests need of the machine."""

import os
import shutil

import pytest


def need(condition, what):
    """Skip without it. In CI, which sets BATON_TEST_STRICT, fail instead."""
    if not condition:
        (pytest.fail if os.environ.get("BATON_TEST_STRICT") else pytest.skip)(f"needs {what}")


def need_program(name):
    need(shutil.which(name), f"{name} on the PATH")
