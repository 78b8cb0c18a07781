"""The commands, settings, secrets and probes that the chart renders, run for real."""

import base64
import json
import os
import re
import signal
import ssl
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.chart import SECRETS, make_certificate, render
from tests.deploy.hosts import Hosts
from tests.deploy.pods import Pod
from tests.support.served import token_ids, wait_until

ON_CPU = {"gpuResource": "", "env": [{"name": "UCX_TLS", "value": "tcp"}]}
WORKER = {"threads": 1, "cache_tokens": 8192, "max_running": 4, "step_tokens": 64, "stall_s": 40}
WORKER_PODS = ("decode-0-1", "decode-0-0", "prefill")
VALUES = {
    "model": {"name": "/mnt/models/tiny", "volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "secrets": SECRETS,
    "tlsSecret": "tls",
    "policy": {"type": "always_remote"},
    "settings": {"prefill": WORKER, "decode": WORKER | {"tp": 2, "nodes": 2}},
    "prefill": ON_CPU,
    "decode": ON_CPU | {"replicas": 1},
    "serviceMonitor": {"enabled": True},
    "dashboard": {"enabled": True},
}


@pytest.fixture(scope="module")
def release(namespaces, tiny_moe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    manifests = render(VALUES | {"settings": VALUES["settings"] | {"model": tiny_moe.settings}})
    with Hosts("router", *WORKER_PODS) as hosts, hosts.inside("router"):
        certificate, key = make_certificate(folder, hosts.addresses["router"])
        outside = {
            "tls": {path.name: path.read_bytes() for path in (certificate, key)},
            "models": {f"tiny/{path.name}": path.read_bytes() for path in Path(tiny_moe.folder).iterdir()},
        }
        trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)

        def call(path, body=None, key="second-key"):
            url = f"https://{hosts.addresses['router']}:{pods['router'].port('http')}{path}"
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            return opener.open(urllib.request.Request(url, body and json.dumps(body).encode(), headers)).read()

        def complete():
            options = {
                "temperature": 0,
                "ignore_eos": True,
                "return_token_ids": True,
                "cache_salt": os.urandom(4).hex(),
            }
            body = {"prompt": tiny_moe.prompts[1], "max_tokens": tiny_moe.reply_tokens, **options}
            return json.loads(call("/v1/completions", body))

        pods = {"router": Pod(hosts, "router", manifests, outside, folder / "router")}
        wait_until(lambda: pods["router"].passes("startup"))
        assert pods["router"].passes("liveness")
        assert not pods["router"].passes("readiness")
        for name in WORKER_PODS:
            pods[name] = Pod(hosts, name, manifests, outside, folder / name)
            assert not pods[name].passes("startup")
        wait_until(lambda: all(pod.passes("startup") for pod in pods.values()))
        wait_until(lambda: any(worker["links"] for worker in json.loads(call("/v1/cluster"))["workers"]))
        yield SimpleNamespace(pods=pods, manifests=manifests, call=call, complete=complete)


def test_a_worker_of_two_pods_answers_through_a_prefill_worker_and_a_key_is_wanted(release, tiny_moe):
    completion = release.complete()
    assert token_ids(completion) == tiny_moe.replies[1]
    assert completion["baton"]["route"] == "remote"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        release.call("/v1/models", key="wrong")


def test_probes_pass_until_a_worker_falls_silent(release):
    for pod in release.pods.values():
        assert all(pod.passes(probe) for probe in ("startup", "readiness", "liveness"))
    worker = release.pods["prefill"]
    heartbeat = worker.root / "var/tmp/baton-heartbeat"
    worker.process.send_signal(signal.SIGSTOP)
    os.utime(heartbeat, (0, time.time() - 3600))
    silent = [worker.passes(probe) for probe in ("readiness", "liveness")]
    worker.process.send_signal(signal.SIGCONT)
    assert silent == [False, False]
    wait_until(lambda: worker.passes("liveness"))


def test_the_dashboard_uses_only_what_the_service_monitor_can_scrape(release):
    release.complete()
    (endpoint,) = release.manifests["ServiceMonitor", "baton"]["spec"]["endpoints"]
    assert (endpoint["port"], endpoint["scheme"]) == ("http", "https")
    source = endpoint["authorization"]["credentials"]
    key = base64.b64decode(release.manifests["Secret", source["name"]]["data"][source["key"]]).decode()
    labels_of = {}  # None for a counter that has counted nothing yet
    for family in text_string_to_metric_families(release.call("/metrics", key=key).decode()):
        labels_of |= {sample.name: set(sample.labels) for sample in family.samples} or {f"{family.name}_total": None}

    dashboard = json.loads(release.manifests["ConfigMap", "baton-dashboard"]["data"]["baton.json"])
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert targets
    for target in targets:
        metrics = re.findall(r"([\w:]+)\{", target["expr"])
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"]))))
        assert metrics == re.findall(r"baton_\w+", target["expr"]) != []
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= grouped
        for metric in metrics:
            assert labels_of[metric] is None or grouped <= labels_of[metric], target
    assert re.findall(r"baton_\w+", dashboard["templating"]["list"][1]["query"])[0] in labels_of


def test_an_upgraded_policy_applies_without_a_restart(release):
    release.pods["router"].update_volumes(render(VALUES | {"policy": {"type": "always_local"}}))
    wait_until(lambda: release.complete()["baton"]["route"] == "local", 30)


def test_stopping_one_pod_ends_its_whole_worker_cleanly(release):
    release.pods["decode-0-1"].process.terminate()
    assert [release.pods[name].process.wait(60) for name in ("decode-0-0", "decode-0-1")] == [0, 0]
