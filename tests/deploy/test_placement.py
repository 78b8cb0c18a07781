"""What `baton up` decides and refuses before it asks Ray for anything."""

from collections import Counter

import pytest

from baton.cluster.on_ray.placement import Node, ResourceNeeds, check_change, check_settings
from baton.config.load import load_config
from baton.errors import ConfigError
from tests.deploy.hosts import ROOT


def demand(*settings):
    return ResourceNeeds(load_config(overrides=settings), has_gpus=True)


def nodes(*rooms):
    return [Node(str(n), f"node{n}", n == 0, {"CPU": cpus, "GPU": gpus}) for n, (cpus, gpus) in enumerate(rooms)]


def placed(cluster, *settings):
    """The kind and the nodes' ids of each router and worker."""
    wanted = demand(*settings)
    wanted.check(cluster)
    placements = wanted.place(Counter(wanted.counts), cluster)
    return sorted((kind, "".join(sorted(node.id for node in chosen))) for kind, chosen in placements)


def test_workers_spread_over_the_nodes_with_gpus_and_the_router_takes_the_head():
    assert placed(nodes((8, 0), (8, 2), (8, 2)), "prefill.workers=2", "decode.workers=2") == [
        *(("decode", "1"), ("decode", "2"), ("prefill", "1"), ("prefill", "2"), ("router", "0"))
    ]


def test_a_worker_takes_its_ranks_resources_on_each_of_distinct_nodes():
    settings = ["decode.tp=4", "decode.nodes=2", "decode.threads=3", "decode.workers=2", "prefill.workers=0"]
    assert demand(*settings).resources["decode"] == {"CPU": 6, "GPU": 2}
    assert placed(nodes((16, 8), (16, 8)), *settings) == [("decode", "01"), ("decode", "01"), ("router", "0")]


def test_workers_are_packed_where_spreading_would_leave_one_out():
    assert placed(nodes((8, 8), (8, 8)), "prefill.tp=8", "decode.tp=4", "decode.workers=2") == [
        *(("decode", "1"), ("decode", "1"), ("prefill", "0"), ("router", "0"))
    ]
    spanning = ["decode.tp=2", "decode.nodes=2", "decode.workers=2", "prefill.workers=0"]
    assert placed(nodes((8, 2), (8, 1), (8, 1)), *spanning) == [("decode", "01"), ("decode", "02"), ("router", "0")]


def test_host_caches_that_are_set_must_fit_their_node_together():
    cluster = nodes((8, 4), (8, 4))
    cluster[0].room["memory"], cluster[1].room["memory"] = 50e9, 250e9
    assert placed(cluster, "cache.host_gb=100") == [("decode", "1"), ("prefill", "1"), ("router", "0")]
    with pytest.raises(ConfigError, match=r"no node has .* 150 GB for cache\.host_gb left, for 1 of the prefill"):
        placed(cluster, "cache.host_gb=150")
    with pytest.raises(ConfigError, match=r"need 400 GB for cache\.host_gb, and Ray has 300 for them"):
        placed(cluster, "cache.host_gb=200")


@pytest.mark.parametrize(("example", "gpus"), [("v41_8xh100", 8), ("v41_4xh200", 4)])
def test_an_example_layout_fills_two_machines(example, gpus):
    config = load_config(ROOT / "examples" / f"{example}.yaml")
    check_settings(config)
    ResourceNeeds(config, has_gpus=True).check(nodes((64, gpus), (64, gpus)))
    with pytest.raises(ConfigError, match=f"need {2 * gpus} GPUs"):
        ResourceNeeds(config, has_gpus=True).check(nodes((64, gpus)))


def test_scarce_room_goes_to_decode_workers_however_small():
    wanted = demand("prefill.tp=8", "decode.tp=4")
    assert [kind for kind, _ in wanted.place(Counter(prefill=1, decode=1), nodes((8, 8)))] == ["decode"]


@pytest.mark.parametrize("span", [1, 2])
def test_one_pool_may_grow_into_the_room_that_the_other_gives_up(span):
    def check(*counts):
        cluster = nodes(*[(8, 4)] * span)
        for node in cluster:
            node.tenants.update(prefill=3, decode=1)
        spanning = [f"{role}.{key}={span}" for role in ("prefill", "decode") for key in ("tp", "nodes")]
        demand(*spanning, *counts).check(cluster)

    check("prefill.workers=1", "decode.workers=3")
    with pytest.raises(ConfigError, match=f"need {5 * span} GPUs"):
        check("prefill.workers=2", "decode.workers=3")


@pytest.mark.parametrize(
    ("setting", "shortage"),
    [
        ("decode.workers=4", "the workers need 5 GPUs, and Ray has 4 for them$"),
        ("decode.workers=1000000000", "need 1000000001 GPUs.*need 1000000001 CPUs, and Ray has 8"),
        ("decode.threads=6", "no node has 6 CPUs and 1 GPUs left, for 1 of the decode workers$"),
        ("decode.tp=4 decode.nodes=2", "room: the workers need 5 GPUs, and Ray has 4 for them$"),
        ("decode.tp=3", "room: no node has 3 CPUs and 3 GPUs left, for 1 of the decode workers$"),
        ("decode.tp=3 decode.nodes=3", "room: a decode worker spans 3 nodes, and Ray has 2$"),
        ("decode.tp=2 prefill.tp=2 prefill.nodes=2", "no 2 nodes each have 1 CPUs and 1 GPUs left, for 1 of the pre"),
        ("ray.routers=3", "room: 3 routers need a node each, and Ray has 2$"),
    ],
)
def test_a_shortage_is_named(setting, shortage):
    with pytest.raises(ConfigError, match=shortage):
        demand(*setting.split()).check(nodes((4, 2), (4, 2)))


@pytest.mark.parametrize(
    "setting", ["router.port=0", "decode.workers=0", "prefill.gpu=0", "router.addresses=a", "decode.first_node=a"]
)
def test_settings_that_cannot_hold_on_ray_are_refused(setting):
    with pytest.raises(ConfigError, match=setting.partition("=")[0]):
        check_settings(load_config(overrides=[setting]))


def test_only_counts_and_the_policy_may_change():
    live = ["ray.routers=2", "prefill.workers=0", "decode.workers=9", "policy.type=always_local"]
    with pytest.raises(ConfigError, match=r"^model\.name, decode\.threads cannot change"):
        check_change(load_config(), load_config(overrides=[*live, "model.name=other", "decode.threads=2"]))
