"""A repair to Triton's interpreter. Import the fixture into a test module, or a conftest, to apply it."""

import pytest
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def run_time_ranges(monkeypatch):
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses. `while` loops are not pipelined."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
