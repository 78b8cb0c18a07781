"""The planner, with scripted workers and two routers."""

import logging
import random

import pytest
from msgspec.structs import replace

from baton import messages as m
from baton.cache.spec import CacheSpec, Field, Group
from baton.config.load import load_config
from baton.router.core import Router

SPEC = CacheSpec(16, (Group("kv", "history", (Field("kv", (250,), "float32"),)),))
PLACES, TICK_S = 100, 0.2


class Cluster:
    """Each role's load is spread evenly over the workers that have it."""

    def __init__(self, *settings, prefill=3, decode=3, why_role_is_fixed=""):
        self.now, self.orders = 0.0, []
        config, endpoint = load_config(overrides=["planner.enabled=true", *settings]), m.Endpoint(b"", 0, 1, None)
        self.routers = {tag: self._start_router(config, tag) for tag in (1, 2)}
        self.workers, self._prompt_s = {}, {}
        for number, role in enumerate(["prefill"] * prefill + ["decode"] * decode):
            identity = m.Identity(name := f"w{number}", role, "here", 0)
            self.workers[name] = m.Register(identity, {}, SPEC, 9, 999, PLACES, 0, endpoint, 64, 0, why_role_is_fixed)
            self._prompt_s[name] = 0.0
            self._tell(name, self.workers[name])

    @property
    def split(self):
        roles = [each.identity.role for each in self.workers.values()]
        return roles.count("prefill"), roles.count("decode")

    def run(self, seconds, load):
        """`load()` gives workers' worth of remote prompts, of streams, and of prompts that run locally."""
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            (prefills, decodes), (remote, streams, local) = self.split, load()
            for name, info in self.workers.items():
                is_decode = info.identity.role == "decode"
                self._prompt_s[name] += TICK_S * min(1, local / decodes if is_decode else remote / prefills)
                running, newest = round(is_decode * PLACES * streams / decodes), dict.fromkeys(self.routers, 0)
                self._tell(name, m.Status(running=running, prompt_s=self._prompt_s[name], newest=newest))
            before = len(self.orders)
            for router in self.routers.values():
                router.tick()
            for _, name, order in self.orders[before:]:
                info = self.workers[name]
                self.workers[name] = replace(
                    info, identity=replace(info.identity, role=order.role), epoch=info.epoch + 1
                )
                self._tell(name, self.workers[name])

    def _start_router(self, config, tag):
        def send(link, message):
            if isinstance(message, m.TakeRole):
                self.orders.append((tag, link.decode(), message))

        return Router(config, send, clock=lambda: self.now, tag=tag)

    def _tell(self, name, message):
        for router in self.routers.values():
            router.on_message(name.encode(), message)


def test_one_router_follows_the_load_says_why_and_is_succeeded_by_the_other(caplog):
    caplog.set_level(logging.INFO)
    cluster = Cluster()
    cluster.run(90, lambda: (4.2, 0.5, 0))
    assert cluster.split == (5, 1) and {tag for tag, _, _ in cluster.orders} == {1}
    latest = cluster.routers.pop(1).planning().moves[0]
    assert latest.reason.startswith("prefill workers are") and latest.reason in caplog.text
    cluster.run(90, lambda: (0.3, 4.2, 0))
    assert cluster.split == (1, 5) and len(cluster.orders) == 6


@pytest.mark.parametrize("load", [(2.9, 2.9, 0), (3.3, 2.3, 0), (1.5, 0.2, 0), (2.5, 3.5, 0)])
def test_a_noisy_load_near_a_tie_moves_no_worker_back_and_forth(load):
    cluster, draw = Cluster(), random.Random(0)
    cluster.run(200, lambda: [each * draw.uniform(0.5, 1.5) for each in load])
    assert len(cluster.orders) <= 1


def test_after_one_brief_swing_towards_prompts_only_a_lasting_one_is_followed():
    cluster = Cluster(prefill=2, decode=2)
    for swing in range(3):
        before = len(cluster.orders)
        cluster.run(30, lambda: (3, 0.3, 0))
        cluster.run(30, lambda: (0.1, 2.8, 0))
        assert cluster.split == (1, 3) and (len(cluster.orders) > before) == (swing == 0)
    cluster.run(110, lambda: (3, 0.3, 0))
    assert cluster.split == (3, 1)


def test_short_prompts_that_decode_workers_choose_to_run_are_their_own_load():
    cluster = Cluster()
    cluster.run(120, lambda: (0.2, 1.2, 2.4))
    assert cluster.split == (1, 5)


@pytest.mark.parametrize("options", [{"why_role_is_fixed": "the layouts differ"}, {"prefill": 5, "decode": 1}])
def test_it_leaves_fixed_roles_and_the_last_decode_worker_alone(options):
    cluster = Cluster(**options)
    cluster.run(60, lambda: (9, 0, 0))
    assert not cluster.orders


def test_when_the_last_prefill_worker_restarts_in_its_first_role_one_that_started_for_prefill_goes_back():
    cluster = Cluster(prefill=0, decode=3)
    cluster.run(10, lambda: (0, 1, 1.5))
    assert not cluster.orders
    cluster.workers["w1"] = replace(cluster.workers["w1"], epoch=1)
    cluster._tell("w1", cluster.workers["w1"])
    cluster.run(10, lambda: (0, 1, 1.5))
    assert [(name, order.role) for _, name, order in cluster.orders] == [("w1", "prefill")]


def test_it_is_off_by_default_but_the_demand_is_still_measured():
    cluster = Cluster("planner.enabled=null")
    cluster.run(90, lambda: (2.9, 0.6, 0))
    assert not cluster.orders
    assert cluster.routers[2].planning().demand == pytest.approx({"prefill": 2.9, "decode": 0.6}, abs=0.01)


def test_a_new_router_that_meets_a_moved_worker_first_waits_for_the_others():
    cluster = Cluster("planner.enabled=false", prefill=1, decode=0)
    cluster.workers["w0"] = replace(cluster.workers["w0"], epoch=1)
    cluster._tell("w0", cluster.workers["w0"])
    for cluster.now in (1, 10, 20):
        cluster.routers[1].tick()
        assert bool(cluster.orders) == (cluster.now == 20)
