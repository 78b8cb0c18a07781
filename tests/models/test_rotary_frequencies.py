import numpy as np
import pytest

from baton.models.layers.rotary_frequencies import rotary_frequencies


@pytest.mark.parametrize("theta", [1e4, 1.5e5, 1.6e5, 5e5, 1e6, 1e7])
@pytest.mark.parametrize("width", [64, 128])
def test_each_power_is_the_nearest_float_on_any_host(theta, width):
    powers = np.array([theta ** (channel / width) for channel in range(0, width, 2)], np.float32)
    assert rotary_frequencies(theta, width).tolist() == (1 / powers).tolist()
