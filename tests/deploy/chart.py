"""Renders the chart."""

import json
import subprocess
from copy import deepcopy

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
    "diskCache": {"volume": {"persistentVolumeClaim": {"claimName": "kv"}}},
    "policy": {"max_local_prefill_tokens": 2_000_000},
    "settings": {
        "router": {"port": 8443, "drain_s": 99.5},
        "log": {"level": "debug"},
        "cache": {"disk_gb": 2000},
        "planner": {"window_s": 20},
        "prefill": {"tp": 2},
        "decode": {"tp": 8, "ep": 8, "attention_dp": True, "nodes": 2},
    },
    "router": {"serviceType": "LoadBalancer", "podAnnotations": {"note": "a: b"}},
    "prefill": {
        "maxReplicas": 6,
        "rdmaResource": "rdma/hca",
        "networks": ["roce-0", "fabric/roce-1"],
        "runAsRoot": True,
        "env": [{"name": "UCX_TLS", "value": "rc,cuda"}],
    },
    "decode": {
        "replicas": 5,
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
ON_HOSTS = MOST | {
    "decode": MOST["decode"] | {"hostNetwork": True},
    "networkPolicy": {"nodeCidrs": ["10.1.0.0/16"]},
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


def pods_of(manifests):
    """{name: pod} as the controllers would make them, with one pod of a Deployment."""
    pods = {}
    for (kind, name), manifest in manifests.items():
        if kind == "Deployment":
            pods[name] = manifest["spec"]["template"]
        for index in range(manifest["spec"]["replicas"] if kind == "StatefulSet" else 0):
            pod = pods[f"{name}-{index}"] = deepcopy(manifest["spec"]["template"])
            pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = str(index)
            pod["spec"] |= {"hostname": f"{name}-{index}", "subdomain": manifest["spec"]["serviceName"]}
    return {name.removeprefix("baton-"): pod for name, pod in pods.items()}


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
