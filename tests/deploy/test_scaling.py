from collections import Counter

import pytest

from baton.cluster.on_ray.placement import check_settings
from baton.cluster.on_ray.scaling import Autoscaler
from baton.config.load import load_config
from baton.errors import ConfigError

SPREAD = ["decode.tp=4", "decode.ep=4", "decode.attention_dp=true"]


def decide(scaler, settings, demand, workers, now=0):
    config, roles = load_config(overrides=["ray.max_workers=5", *settings]), ("prefill", "decode")
    by_role = [dict(zip(roles, each, strict=True)) for each in (demand, workers)]
    change = scaler.decide(config, by_role[0], Counter(by_role[1]), now)
    return change and change[:2]


@pytest.mark.parametrize(
    ("settings", "demand", "workers", "change"),
    [
        ([], (0.7, 0.7), (1, 1), None),
        ([], (0.9, 0.1), (1, 1), ("prefill", 1)),
        ([], (0.9, 3), (1, 2), ("decode", 1)),
        ([], (9, 9), (2, 3), None),
        ([], (0.9, 0.1), (1, 3), ("prefill", 1)),
        (["planner.enabled=true"], (0.9, 0.1), (1, 3), None),
        (["planner.enabled=true"], (0.9, 0.1), (1, 1), ("prefill", 1)),
        (SPREAD, (0, 3), (1, 1), None),
    ],
)
def test_it_grows_the_busiest_role_unless_the_planner_can_help_or_the_maximum_is_reached(
    settings, demand, workers, change
):
    assert decide(Autoscaler(), settings, demand, workers) == change


def test_it_shrinks_only_after_an_unbroken_lull_and_not_below_the_file():
    scaler, lull = Autoscaler(), (0.1, 0.5)
    for now, demand in (0, lull), (200, (0.1, 1.5)), (250, lull), (500, lull):
        assert decide(scaler, [], demand, (1, 3), now) is None
    assert decide(scaler, [], lull, (1, 3), 550) == ("decode", -1)
    assert decide(scaler, ["decode.workers=3"], lull, (1, 3), 900) is None


def test_a_maximum_below_the_minimum_is_refused():
    with pytest.raises(ConfigError, match=r"ray\.max_workers is 2, below the 3"):
        check_settings(load_config(overrides=["ray.max_workers=2", "decode.workers=2"]))
