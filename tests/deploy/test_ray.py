"""`baton up` and `baton down` on real Ray nodes, each in a network namespace."""

import json
import os
import re
import secrets
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import yaml

from tests.deploy.hosts import ROOT, Hosts, kill
from tests.support.needs import need
from tests.support.served import Served, token_ids, wait_until

NODES = ("head", "second", "third")
ROLES = ("router", "prefill", "decode")
FRUGAL_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
    "RAY_health_check_period_ms": "300",  # a slow answer still has ten seconds; a refused one counts at once
}
GRPC_CLIENT = """
import json, sys
from baton.client import Client
with Client(sys.argv[1]) as client:
    options = {"max_tokens": int(sys.argv[2]), "temperature": 0, "ignore_eos": True}
    replies = [client.generate(prompt, **options) for prompt in json.load(sys.stdin)]
print(json.dumps([[list(each.token_ids), each.baton.route] for each in replies]))
"""


@contextmanager
def ray_hosts(*nodes):
    need(find_spec("ray"), "the ray extra")
    with tempfile.TemporaryDirectory(prefix="ray-") as scratch:  # short, since it will hold Unix sockets
        environment = FRUGAL_RAY | {"RAY_TMPDIR": scratch, "XDG_STATE_HOME": scratch, "UCX_TLS": "tcp"}
        environment |= {name: secrets.token_hex(32) for name in ("RAY_AUTH_TOKEN", "BATON_CLUSTER_SECRET")}
        with Hosts(*nodes, environment=environment) as hosts, hosts.inside("head"):
            yield hosts, Path(scratch)


class Cluster:
    def __init__(self, hosts, folder, model, **sections):
        self.hosts, self.file = hosts, folder / "cluster.yaml"
        worker = {"workers": 1, "threads": 1, "cache_tokens": 32768, "max_running": 16}
        self._settings = {
            "model": {"name": model, "device": "cpu"},
            "policy": {"type": "always_remote"},
            "transfer": {"parcel_kib": 1024},
            "cache": {"host_gb": 0.05},
            "prefill": worker,
            "decode": worker,
        }
        self._settings = self._with(sections)

    def up(self, status=0, **sections):
        """Edit the file, and apply it. Edits that are expected to fail are not kept."""
        settings = self._with(sections)
        self.file.write_text(yaml.safe_dump(settings))
        if not status:
            self._settings = settings
        return self.baton("up", self.file, status=status)

    def baton(self, *arguments, status=0):
        # With no route out, Ray takes the host's name for its own address. As on a real machine, it is not loopback.
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.hosts.addresses["head"]]
        return self.hosts.run("head", *named, "baton", *arguments, status=status)

    def router(self, node):
        return Served(f"http://{self.hosts.addresses[node]}:8000", None)

    def node_of(self, worker):
        return next(node for node in NODES if worker["pid"] in self.hosts.programs(node, worker["role"]))

    def _with(self, sections):
        return self._settings | {name: self._settings.get(name, {}) | keys for name, keys in sections.items()}


@pytest.fixture(scope="class")
def cluster(namespaces, tiny):
    with ray_hosts(*NODES) as (hosts, scratch):
        head = hosts.addresses["head"]
        for node, address in hosts.addresses.items():
            log, options = scratch / f"{node}.log", ["--num-cpus=3", "--object-store-memory=80000000"]
            script = [ROOT / "examples" / "ray_node.sh", head, address, *options]
            process = hosts.start(node, *script, log=log, environment={"PYTHONUNBUFFERED": "1"})
            wait_until(lambda log=log, process=process: "--block" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
        cluster = Cluster(
            hosts,
            scratch,
            tiny.folder,
            ray={"address": f"{head}:6379", "routers": 2},
            router={"host": "0.0.0.0"},
            security={"allow_insecure": True},
        )
        cluster.first_output = cluster.up(prefill={"workers": 2}, decode={"workers": 2})
        yield cluster


@contextmanager
def load(router, tiny, clients=4, pause_s=0.5, most_each=400):
    """Streams meanwhile, and checks every reply. Yields the list of how each was served."""
    finished, served = threading.Event(), []

    def client(number):
        for _ in range(most_each):
            prompt, expected = tiny.prompts[number], tiny.replies[number]
            chunks = list(router.stream(prompt, max_tokens=len(expected), cache_salt=secrets.token_hex(4)))
            assert "error" not in chunks[-1], chunks[-1]
            assert [token for chunk in chunks for token in token_ids(chunk)] == expected
            served.append(chunks[-1]["baton"])
            if finished.wait(pause_s):
                return
        raise AssertionError("the load ran out before the test ended")

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        try:
            yield served
        finally:
            finished.set()
            for each in running:
                each.result()


@contextmanager
def holding_a_stream(router, worker):
    """Freeze a decode worker until the load has given it a request, which then cannot end before the block does."""
    process = psutil.Process(worker["pid"])
    process.suspend()
    wait_until(lambda: any(each["requests"] for each in router.workers() if each["id"] == worker["id"]))
    yield process


@pytest.mark.thorough
class TestThreeNodes:
    """One cluster goes through these in order."""

    def test_both_routers_give_single_process_output_with_kv_from_other_nodes(self, cluster, tiny):
        hosts = cluster.hosts
        routers = [node for node in NODES if hosts.programs(node, "router")]
        workers = cluster.router("head").workers()
        node_of = {worker["id"]: cluster.node_of(worker) for worker in workers}
        assert len(routers) == 2
        assert sorted(worker["role"] for worker in workers) == ["decode", "decode", "prefill", "prefill"]
        assert set(node_of.values()) == set(NODES)
        assert {psutil.Process(worker["pid"]).nice() for worker in workers} == {os.nice(0)}
        assert "starting" in cluster.first_output
        for node in routers:
            router = cluster.router(node)
            assert router.url in cluster.first_output
            completions = router.complete_all(tiny.prompts, max_tokens=tiny.reply_tokens, cache_salt=node)
            assert [token_ids(each) for each in completions] == tiny.replies
            served = [each["baton"] for each in completions]
            assert all(each["route"] == "remote" and each["transferred_bytes"] for each in served)
            assert any(node_of[each["prefill_worker"]] != node_of[each["decode_worker"]] for each in served)

            # In a process of its own, since gRPC's threads here may belong to another namespace.
            call = ["python", "-c", GRPC_CLIENT, f"{hosts.addresses[node]}:50051", tiny.reply_tokens]
            printed = hosts.run("third", *call, input=json.dumps(tiny.prompts), stderr=None)
            assert json.loads(printed) == [[reply, "remote"] for reply in tiny.replies]

    def test_doctor_gives_each_links_speed(self, cluster):
        router = cluster.router("head")
        printed = cluster.baton("doctor", "--url", router.url)
        shown = re.findall(r"(prefill-\w+) on \S+ -> (decode-\w+) on \S+: nixl/ucx, ([\d.]+) GB/s", printed)
        links = [(peer, each["id"], speed) for each in router.workers() for peer, speed in each["links"].items()]
        assert len(links) == 4
        assert sorted(shown) == sorted((*pair, f"{speed / 1e9:.2f}") for *pair, speed in links)
        assert "UCX_TLS=tcp" in printed

    def test_a_file_that_cannot_be_applied_leaves_the_cluster_as_it_was(self, cluster):
        before = {worker["id"] for worker in cluster.router("head").workers()}
        refusal = cluster.up(status=1, decode={"workers": 20}, ray={"routers": 4})
        assert "need 22 CPUs, and Ray has 9" in refusal
        assert "4 routers need a node each, and Ray has 3" in refusal
        assert "Traceback" not in refusal
        assert {worker["id"] for worker in cluster.router("head").workers()} == before

    def test_scaling_and_losing_a_node_lose_no_request(self, cluster, tiny):
        hosts, router = cluster.hosts, cluster.router("head")
        (victim,) = (node for node in NODES[1:] if hosts.programs(node, "router"))
        (survivor,) = set(NODES[1:]) - {victim}
        with load(router, tiny) as served:
            known = {worker["id"] for worker in router.workers()}
            cluster.up(decode={"workers": 3})
            (added,) = (worker for worker in router.workers() if worker["id"] not in known)
            wait_until(lambda: any(each["decode_worker"] == added["id"] for each in served))
            assert cluster.node_of(added) == victim

            with holding_a_stream(router, added):
                ours = hosts.programs(victim, *ROLES)
                kill([process for process in hosts.processes(victim) if process.pid not in ours])
            wait_until(lambda: not hosts.processes(victim))
            wait_until(lambda: any(each["migrations"] for each in served))

        wait_until(lambda: hosts.programs(survivor, "router"))  # nobody asked for it
        cluster.up()
        moved = cluster.router(survivor)
        assert [worker["state"] for worker in moved.workers()] == ["ready"] * 5
        assert token_ids(moved.complete(tiny.prompts[0], max_tokens=tiny.reply_tokens)) == tiny.replies[0]

        with load(router, tiny, pause_s=0) as served:
            cluster.up(prefill={"workers": 1}, decode={"workers": 1})
        assert served
        assert all(each["pulled_bytes"] for each in served if each["migrations"])  # drained, not killed
        assert sum(len(hosts.programs(node, "prefill", "decode")) for node in NODES) == 2

    def test_a_changed_policy_reaches_the_routers(self, cluster, tiny):
        router = cluster.router("head")
        before = cluster.hosts.programs("head", "router")
        cluster.up(policy={"type": "always_local"})
        wait_until(lambda: router.complete(tiny.prompts[0], max_tokens=1)["baton"]["route"] == "local", 30)
        assert cluster.hosts.programs("head", "router") == before

    def test_down_lets_a_stream_finish(self, cluster, tiny):
        hosts, router = cluster.hosts, cluster.router("head")
        with ThreadPoolExecutor() as pool:
            stream = router.stream(tiny.prompts[0], max_tokens=1000)
            first = next(stream)
            decode = psutil.Process(router.workers("decode")[0]["pid"])
            down = pool.submit(cluster.baton, "down", cluster.file)

            def is_draining():
                """The worker runs only in short bursts, enough for its routers to take it for alive."""
                decode.resume()
                time.sleep(0.001)
                decode.suspend()
                with router.open("/ready") as response:
                    return b"shutting down" in response.read()

            wait_until(is_draining)
            decode.resume()
            tokens = [token for chunk in (first, *stream) for token in token_ids(chunk)]
            down.result()
        assert len(tokens) == 1000
        assert tokens[: tiny.reply_tokens] == tiny.replies[0]
        wait_until(lambda: not any(hosts.programs(node, *ROLES) for node in NODES))

    def test_a_new_cluster_that_cannot_start_says_why_and_is_removed(self, cluster):
        assert "need 2 GPUs, and Ray has 0" in cluster.up(status=1, model={"device": "cuda"})
        failure = cluster.up(status=1, ray={"routers": 1}, prefill={"workers": 0}, security={"allow_insecure": False})
        assert "the router on 10.77.0.1 exited with status 1 while starting" in failure
        assert "needs API keys" in failure
        assert "no cluster named baton" in cluster.baton("down", cluster.file, status=1)
        wait_until(lambda: not any(cluster.hosts.programs(node, *ROLES) for node in NODES))

    def test_workers_that_span_two_nodes_outlive_a_rank_and_drain(self, cluster, tiny_moe):
        hosts, router = cluster.hosts, cluster.router("head")
        assert "a decode worker spans 3 nodes, and Ray has 2" in cluster.up(status=1, decode={"tp": 3, "nodes": 3})
        small = {"max_running": 4, "step_tokens": 64, "cache_tokens": 4096}
        cluster.up(
            ray={"routers": 1},
            model={"name": tiny_moe.folder, **tiny_moe.settings},
            policy={"type": "always_remote"},
            speculation={"method": "none"},
            prefill=small,
            decode=small | {"workers": 2, "tp": 2, "ep": 2, "attention_dp": True, "nodes": 2},
        )

        def nodes_of_workers():
            """The nodes of each decode worker's ranks, which must all be ready."""
            nodes = defaultdict(set)
            for rank in router.workers("decode"):
                assert rank["state"] == "ready" and all(rank["links"].values()) and rank["links"]
                nodes[rank["id"].partition(".")[0]].add(cluster.node_of(rank))
            return nodes

        before = nodes_of_workers()
        assert [len(nodes) for nodes in before.values()] == [2, 2]
        victim = next(rank for rank in router.workers("decode") if rank["id"].endswith(".1"))
        with load(router, tiny_moe) as served:
            with holding_a_stream(router, victim) as process:
                process.kill()
            wait_until(lambda: any(each["migrations"] for each in served))
        assert any(each["transferred_bytes"] for each in served)

        wait_until(lambda: sum(rank["state"] == "ready" for rank in router.workers("decode")) == 4)  # unasked
        cluster.up()
        after = nodes_of_workers()
        assert [len(nodes) for nodes in after.values()] == [2, 2]
        assert set(before) - set(after) == {victim["id"].partition(".")[0]}

        with load(router, tiny_moe, pause_s=0) as served:
            wait_until(lambda: any(each["decode_worker"].partition(".")[0] not in before for each in served))
            cluster.up(decode={"workers": 1})
        with_a_block = [each for each in served if each["uncached_tokens"] > 64]
        assert all(each["pulled_bytes"] for each in with_a_block if each["migrations"])  # drained, not killed
        assert sum(len(hosts.programs(node, "decode")) for node in NODES) == 2


def test_without_an_address_ray_starts_on_loopback_and_a_dead_worker_is_replaced(namespaces, tiny):
    with ray_hosts("head") as (hosts, scratch):
        cluster = Cluster(hosts, scratch, os.path.relpath(tiny.folder), policy={"type": "always_local"})
        assert "http://127.0.0.1:8000" in cluster.up(prefill={"workers": 0})
        listening = [line.split()[3] for line in hosts.run("head", "ss", "-Hltn").splitlines()]
        assert listening
        assert all("127.0.0.1" in address for address in listening), listening

        router = Served("http://127.0.0.1:8000", None)
        worker = psutil.Process(router.workers()[0]["pid"])
        assert worker.nice() == os.nice(0)
        stream = router.stream(tiny.prompts[0], max_tokens=500)
        first = next(stream)
        worker.kill()
        chunks = [first, *stream]
        assert chunks[-1]["baton"]["migrations"] == 1
        assert [token for chunk in chunks for token in token_ids(chunk)][: tiny.reply_tokens] == tiny.replies[0]

        cluster.baton("down")
        wait_until(lambda: not hosts.processes("head"), 30)


@pytest.mark.thorough
def test_workers_grow_with_the_load_change_role_and_shrink_again(namespaces, tiny):
    with ray_hosts("head") as (hosts, scratch):
        head, log = hosts.addresses["head"], scratch / "head.log"
        script = [ROOT / "examples" / "ray_node.sh", head, head, "--num-cpus=4", "--object-store-memory=80000000"]
        hosts.start("head", *script, log=log, environment={"PYTHONUNBUFFERED": "1"})
        wait_until(lambda: "--block" in log.read_text())
        ray, planner = (
            {"address": f"{head}:6379", "max_workers": 4, "scale_down_s": 2},
            {"enabled": True, "window_s": 1},
        )
        cluster = Cluster(hosts, scratch, tiny.folder, ray=ray, planner=planner, policy={"type": "always_local"})
        cluster.up(prefill={"workers": 2, "max_running": 1}, decode={"max_running": 1})
        router = Served("http://127.0.0.1:8000", None)

        def roles():
            return sorted(each["role"] for each in router.workers() if each["state"] == "ready")

        with load(router, tiny, pause_s=0, most_each=100_000):
            wait_until(lambda: roles() == ["decode", "decode", "decode", "prefill"], 240)
        assert [move["role"] for move in router.call("/v1/cluster")["planner"]["moves"]] == ["decode"]
        wait_until(lambda: len(router.workers()) == 3)
        cluster.up()  # which returns only if the supervisor takes the moved worker for ready
        assert len(roles()) == 3
        cluster.baton("down", cluster.file)
