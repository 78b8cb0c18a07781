"""Nodes in network namespaces, with KV over TCP and the cluster secret in force."""

import socket
import time

import pytest
import zmq

from baton import messages as m
from baton import wire
from tests.support.lab import Lab
from tests.support.needs import need
from tests.support.network import Network, can_make_networks
from tests.support.served import token_ids, wait_until

WORKERS = ("prefill1", "prefill2", "decode")


@pytest.fixture(scope="module")
def nodes(model, tiny_settings, tmp_path_factory):
    need(can_make_networks(), "root, iproute2 and nftables")
    with (
        Network("router", *WORKERS) as network,
        network.inside("router"),
        Lab(model, tmp_path_factory.mktemp("logs"), *tiny_settings, network=network) as lab,
    ):
        lab.network = network
        lab.start("router")
        lab.on = {node: lab.start(node.rstrip("12"), node=node) for node in WORKERS}
        lab.restore()
        yield lab


@pytest.fixture
def lab(nodes, new_prompt):
    yield nodes
    nodes.wait_until_idle()
    nodes.restore()
    served = [nodes.complete(new_prompt(100))["baton"] for _ in range(2)]
    assert {each["route"] for each in served} == {"remote"}
    assert len({each["prefill_worker"] for each in served}) == 2


def unbroken(lab, prompt, **options):
    """Computed cold on the decode worker alone, as requests for prompt log-probabilities are."""
    return token_ids(lab.complete(prompt, echo=True, logprobs=0, cache_salt="baseline", **options))[-16:]


def test_a_broken_link_is_routed_around_and_reconnects(lab, new_prompt):
    prompts = [new_prompt(300) for _ in range(5)]
    with lab.network.partition("decode", "prefill1"):
        caught = lab.complete_all(prompts[:2])  # one goes to each prefill worker
        wait_until(lambda: 0 in lab.workers("decode")[0]["links"].values())
        time.sleep(2)  # until the broken link is being tried again, which must not hold up the other
        around = [lab.complete(prompt) for prompt in prompts[2:]]
        assert lab.open("/ready").status == 200
    assert sorted(each["baton"]["route"] for each in caught) == ["local", "remote"]
    assert {each["baton"]["route"] for each in around} == {"remote"}
    assert {lab.component(each["baton"]["prefill_worker"]) for each in around} == {lab.on["prefill2"]}
    assert [token_ids(each) for each in caught + around] == [unbroken(lab, prompt) for prompt in prompts]


def test_with_no_kv_path_it_stays_ready_and_shows_the_damage(lab, new_prompt):
    with lab.network.partition("decode", "prefill1"), lab.network.partition("decode", "prefill2"):
        wait_until(lambda: list(lab.workers("decode")[0]["links"].values()) == [0, 0])
        assert lab.open("/ready").status == 200
        assert lab.complete(new_prompt(100))["baton"]["route"] == "local"
        assert "unreachable" in lab.workers("decode")[0]["transport"]
        assert lab.metric("baton_link_bytes_per_second") == 0
        assert "cannot read KV from" in lab.components[0].log
    wait_until(lambda: lab.metric("baton_link_bytes_per_second"))


def test_a_stream_waits_out_a_partition_from_its_only_decode_worker(lab, new_prompt):
    prompt = new_prompt(100)
    with lab.network.partition("router", "decode"):
        pending = lab.send(prompt)
        wait_until(lambda: not lab.workers("decode"))
    completion = pending.result()
    assert completion["baton"]["migrations"] == 1
    assert token_ids(completion) == unbroken(lab, prompt)


def test_a_stranger_can_neither_join_nor_listen(lab):
    address = lab.config.router.worker_host, lab.config.router.worker_port
    hello = m.encode([m.Loading(m.Identity("stranger", "decode", "there", 1), "spying")])
    with zmq.Context() as context:
        plain, guessing = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
        guessing.curve_serverkey = zmq.curve_keypair()[0]
        guessing.curve_publickey, guessing.curve_secretkey = zmq.curve_keypair()
        for link in (plain, guessing):
            link.linger = 0
            link.connect(wire.address(*address))
            link.send(hello)
        assert not plain.poll(1000) and not guessing.poll(0)  # a member is pinged five times a second
        plain.close(), guessing.close()
    with socket.create_connection(address) as raw:
        raw.sendall(hello * 100)
    assert len(lab.workers()) == 3

    wrong = lab.start("decode", environment={wire.SECRET_VARIABLE: "a guess of some length"})
    bare = lab.start("router", environment={wire.SECRET_VARIABLE: ""})
    wait_until(lambda: f"is {wire.SECRET_VARIABLE} the same?" in wrong.log)
    assert len(lab.workers()) == 3
    assert bare.process.wait() == 1
    assert "security.allow_insecure" in bare.log
    lab.dismiss(wrong), lab.dismiss(bare)
