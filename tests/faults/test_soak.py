import pytest

from benchmarks.soak import soak
from tests.support.needs import need
from tests.support.network import can_make_networks


@pytest.mark.thorough
def test_a_short_soak(reference_data):
    need(can_make_networks(), "root, iproute2 and nftables")
    tally = soak(reference_data / "golden" / "deepseek-v4.1-mini", requests=160, seed=1, calm_s=0.2)
    assert not tally.problems
    assert tally.outcomes["right"] + tally.outcomes["cancelled"] == 160
    assert tally.faults and tally.outcomes["cancelled"] and tally.outcomes["draft rounds"]
