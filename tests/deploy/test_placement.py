"""What `baton up` decides and refuses before it asks Ray for anything."""

from collections import Counter

import pytest

from baton.cluster.on_ray.placement import Demand, Node, check_change, check_settings
from baton.config.load import load_config
from baton.errors import ConfigError


def demand(*settings):
    return Demand(load_config(overrides=settings), has_gpus=True)


def nodes(*rooms):
    return [Node(str(n), f"node{n}", n == 0, {"CPU": cpus, "GPU": gpus}) for n, (cpus, gpus) in enumerate(rooms)]


def test_workers_spread_over_the_nodes_with_gpus_and_the_router_takes_the_head():
    cluster = nodes((8, 0), (8, 2), (8, 2))
    demand("prefill.workers=2", "decode.workers=2").check(cluster)
    assert [node.tenants for node in cluster] == [Counter(router=1), *[Counter(prefill=1, decode=1)] * 2]


def test_one_pool_may_grow_into_the_room_that_the_other_gives_up():
    (node,) = nodes((8, 4))
    node.tenants.update(router=1, prefill=3, decode=1)
    demand("prefill.workers=1", "decode.workers=3").check([node])
    assert node.tenants == Counter(router=1, prefill=1, decode=3)


@pytest.mark.parametrize(
    ("setting", "shortage"),
    [
        ("decode.workers=4", "the workers need 5 GPUs, and Ray has 4 for them$"),
        ("decode.workers=1000000000", "need 1000000001 GPUs.*need 1000000001 CPUs, and Ray has 8"),
        ("decode.threads=6", "no node has 6 CPUs and 1 GPUs left, for 1 of the decode workers$"),
        ("ray.routers=3", "room: 3 routers need a node each, and Ray has 2$"),
    ],
)
def test_a_shortage_is_named(setting, shortage):
    with pytest.raises(ConfigError, match=shortage):
        demand(setting).check(nodes((4, 2), (4, 2)))


@pytest.mark.parametrize("setting", ["router.port=0", "decode.workers=0", "prefill.gpu=0", "router.addresses=a"])
def test_settings_that_cannot_hold_on_ray_are_refused(setting):
    with pytest.raises(ConfigError, match=setting.partition("=")[0]):
        check_settings(load_config(overrides=[setting]))


def test_only_counts_and_the_policy_may_change():
    live = ["ray.routers=2", "prefill.workers=0", "decode.workers=9", "policy.type=always_local"]
    with pytest.raises(ConfigError, match=r"^model\.name, decode\.threads cannot change"):
        check_change(load_config(), load_config(overrides=[*live, "model.name=other", "decode.threads=2"]))
