"""Renders the chart."""

import json
import subprocess

import yaml

from tests.deploy.hosts import ROOT
from tests.support.needs import need_program

CHART = ROOT / "helm"
SECRETS = {"clusterSecret": 'known to "this" test: alone', "apiKeys": ["first-key", "second-key"]}
LEAST = {"allowInsecure": True, "secrets": {"clusterSecret": SECRETS["clusterSecret"]}}
MOST = {
    "image": {"repository": "registry.example/baton", "tag": "1", "pullSecrets": [{"name": "pull"}]},
    "model": {
        "name": "/mnt/models/big",
        "volume": {"persistentVolumeClaim": {"claimName": "models"}},
        "cacheVolume": {"persistentVolumeClaim": {"claimName": "cache"}},
        "hubTokenSecret": "hub",
    },
    "secrets": {"existing": "ours"},
    "tlsSecret": "tls",
    "policy": {"max_local_prefill_tokens": 2_000_000},
    "settings": {"router": {"port": 8443, "drain_s": 99.5}},
    "router": {"serviceType": "LoadBalancer", "podAnnotations": {"note": "a: b"}},
    "prefill": {"rdmaResource": "rdma/hca", "env": [{"name": "UCX_TLS", "value": "rc,cuda"}]},
    "decode": {
        "rdmaResource": "rdma/hca",
        "resources": {"limits": {"memory": "64Gi"}},
        "nodeSelector": {"pool": "decode"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    },
    "disruptionBudget": {"maxUnavailable": "25%"},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "search"}}}]},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}, "tlsConfig": {"serverName": "baton"}},
    "dashboard": {"enabled": True},
}


def helm(*arguments, values):
    need_program("helm")
    command = ["helm", *arguments, CHART, "--namespace=serving", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values):
    """{(kind, name): manifest} of a release named baton."""
    rendered = helm("template", "baton", values=values)
    assert rendered.returncode == 0, rendered.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered.stdout) if each}


def pod_of(manifests, role):
    return manifests["Deployment", f"baton-{role}"]["spec"]["template"]


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    listed = all(labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", ()))
    return listed and selector["matchLabels"].items() <= labels.items()


def make_certificate(folder, address):
    need_program("openssl")
    certificate, key = folder / "tls.crt", folder / "tls.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=test"
    options = ["-addext", f"subjectAltName=IP:{address}", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    return certificate, key
