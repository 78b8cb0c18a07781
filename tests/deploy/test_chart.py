"""The chart's manifests, as helm and a real API server judge them."""

import json
import ssl
import urllib.request
from contextlib import suppress

import pytest
import yaml
from msgspec.structs import replace

from baton.config.load import load_config
from tests.deploy.chart import CHART, LEAST, MOST, ON_HOSTS, SECRETS, helm, make_certificate, pods_of, render, selects
from tests.deploy.hosts import ROOT, Hosts
from tests.support.needs import need_program
from tests.support.served import wait_until

API = "https://127.0.0.1:6443"
CLAIM_FOR_ONE_NODE = {
    "metadata": {"name": "models"},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Ti"}}},
}
SERVICE_MONITORS = {  # with no schema: only the Prometheus operator knows its fields
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_it_lints(values):
    linted = helm("lint", "--strict", values=values)
    assert linted.returncode == 0, linted.stdout


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"secrets": SECRETS}, "set tlsSecret"),
        ({"allowInsecure": True}, "secrets.clusterSecret"),
        ({"tlsSecret": "tls", "secrets": LEAST["secrets"]}, "secrets.apiKeys"),
        (LEAST | {"secrets": {"clusterSecret": "short"}}, "clusterSecret"),
        (LEAST | {"secrets": SECRETS | {"apiKeys": ["two,keys"]}}, "apiKeys"),
        (LEAST | {"decode": {"replica": 2}}, "replica"),
        (LEAST | {"decode": {"replicas": 0}}, "replicas"),
        (LEAST | {"decode": {"replicas": 3, "maxReplicas": 2}}, "decode.replicas must be from 1 to decode.maxReplicas"),
        (MOST | {"decode": {"maxReplicas": 9}}, "decode.maxReplicas needs workers of one pod"),
        (LEAST | {"settings": {"cache": {"disk_path": "/tmp"}}}, "disk_path"),
        (LEAST | {"decode": {"hostNetwork": True}}, "networkPolicy.nodeCidrs"),
        (LEAST | {"settings": {"policy": {"type": "always_local"}}}, "policy"),
        (LEAST | {"settings": {"decode": {"workers": 4}}}, "workers"),
        (LEAST | {"settings": {"decode": {"first_node": "a"}}}, "first_node"),
        (LEAST | {"settings": {"decode": {"tp": 0}}}, "tp"),
        (LEAST | {"settings": {"prefill": {"tp": 8, "nodes": 3}}}, "settings.prefill.nodes must divide the 8 ranks"),
    ],
)
def test_bad_values_are_refused_by_name(values, cause):
    rendered = helm("template", "baton", values=values)
    assert rendered.returncode
    assert cause in rendered.stderr


def test_values_reach_the_settings_and_the_pods(tmp_path):
    manifests = render(MOST)
    for name in ("settings", "policy"):
        (tmp_path / name).write_text(manifests["ConfigMap", f"baton-{name}"]["data"][f"{name}.yaml"])
    config = load_config(tmp_path / "settings")
    assert (config.model.name, config.router.port, config.transfer.interfaces) == ("/mnt/models/big", 8443, "all")
    assert config.log.level == "debug"
    assert load_config(tmp_path / "policy").policy.max_local_prefill_tokens == 2_000_000
    assert manifests["Service", "baton"]["spec"]["ports"][0]["port"] == 8443
    pods = {name: pod["spec"] for name, pod in pods_of(manifests).items()}
    limits = {name: pod["containers"][0]["resources"].get("limits") for name, pod in pods.items()}
    assert limits["prefill"] == {"nvidia.com/gpu": 2, "rdma/hca": 1}
    assert limits["decode-4-1"] == {"nvidia.com/gpu": 4, "rdma/hca": 1, "memory": "64Gi"}
    assert all(pod["terminationGracePeriodSeconds"] > config.router.drain_s + 5 for pod in pods.values())


def test_the_example_has_the_layout_of_its_ray_twin(tmp_path):
    manifests = render(LEAST | yaml.safe_load((ROOT / "examples/helm/v41_8xh100.yaml").read_text()))
    (tmp_path / "settings").write_text(manifests["ConfigMap", "baton-settings"]["data"]["settings.yaml"])
    config, twin = load_config(tmp_path / "settings"), load_config(ROOT / "examples/v41_8xh100.yaml")
    for role in ("prefill", "decode"):
        assert replace(config.worker(role), heartbeat_file="") == twin.worker(role)
        assert pods_of(manifests)[role]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8


@pytest.mark.parametrize("name", ["v41_8xh100", "v41_4xh200"])
def test_an_examples_roles_add_in_the_same_order(name):
    config = load_config(ROOT / f"examples/{name}.yaml")
    assert (config.prefill.tp, config.prefill.ep) == (config.decode.tp, config.decode.ep)
    assert config.prefill.attention_cp and config.decode.attention_dp


def test_a_pool_scales_on_its_roles_demand_for_each_cache():
    spread = {"decode": {"tp": 4, "ep": 4, "attention_dp": True}}
    manifests = render(LEAST | {"settings": spread, "decode": {"maxReplicas": 5}})
    scaler = manifests["HorizontalPodAutoscaler", "baton-decode"]["spec"]
    ((metric, target),) = (each["external"].values() for each in scaler["metrics"])
    assert (scaler["minReplicas"], scaler["maxReplicas"], target["averageValue"]) == (2, 5, "2800m")
    assert metric == {
        "name": "baton_demand_workers",
        "selector": {"matchLabels": {"service": "baton", "role": "decode"}},
    }
    assert "replicas" not in manifests["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
    assert ("HorizontalPodAutoscaler", "baton-prefill") not in manifests


def test_only_workers_mount_the_disk_cache_and_only_routers_get_the_administrators_keys():
    manifests = render(MOST | {"secrets": SECRETS | {"adminKeys": ["boss"]}})
    settings = yaml.safe_load(manifests["ConfigMap", "baton-settings"]["data"]["settings.yaml"])
    assert settings["cache"] == {"disk_gb": 2000, "disk_path": "/mnt/kv"}
    assert manifests["Secret", "baton"]["data"]["admin-keys"] == "Ym9zcw=="
    for name, pod in pods_of(manifests).items():
        (container,) = pod["spec"]["containers"]
        assert ("/mnt/kv" in [each["mountPath"] for each in container["volumeMounts"]]) == (name != "router")
        assert ("BATON_ADMIN_KEYS" in [each["name"] for each in container["env"]]) == (name == "router")


def test_only_root_is_given_the_capability_to_lock_memory():
    for name, pod in pods_of(render(MOST)).items():
        user, added = pod["spec"]["securityContext"], pod["spec"]["containers"][0]["securityContext"]["capabilities"]
        expected = (0, False, ["IPC_LOCK"]) if name == "prefill" else (1000, True, None)
        assert (user["runAsUser"], user["runAsNonRoot"], added.get("add")) == expected


def test_a_pod_gets_a_roce_device_by_multus_or_from_its_node():
    manifests = render(ON_HOSTS)
    pods = pods_of(manifests)
    assert pods["prefill"]["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "roce-0,fabric/roce-1"
    assert {name for name, pod in pods.items() if not pod["spec"].get("hostNetwork")} == {"router", "prefill"}
    assert pods["decode-0-0"]["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"  # or it could not find the routers
    for name in ("router", "workers"):
        rule = manifests["NetworkPolicy", f"baton-{name}"]["spec"]["ingress"][-1]
        assert {"ipBlock": {"cidr": "10.1.0.0/16"}} in rule["from"]


def test_each_worker_of_several_pods_starts_them_together_and_meets_at_its_own_first():
    manifests = render(MOST)
    pods = pods_of(manifests)
    for worker in (f"decode-{number}" for number in range(5)):
        spec = manifests["StatefulSet", f"baton-{worker}"]["spec"]
        assert spec["podManagementPolicy"] == "Parallel"
        assert {name for name, pod in pods.items() if selects(spec["selector"], pod)} == {f"{worker}-0", f"{worker}-1"}
        arguments = spec["template"]["spec"]["containers"][0]["args"]
        assert f"--set=decode.first_node=baton-{worker}-0.baton-decode.serving.svc" in arguments


@pytest.mark.parametrize(("allowed", "evictions"), [("25%", 2), ("100%", 5), (1, 1), (0, 0)])
def test_a_budget_allows_as_many_evictions_as_it_does_workers(allowed, evictions):
    manifests = render(MOST | {"disruptionBudget": {"maxUnavailable": allowed}})
    assert manifests["PodDisruptionBudget", "baton-prefill"]["spec"]["maxUnavailable"] == allowed
    budget = manifests["PodDisruptionBudget", "baton-decode"]["spec"]
    assert budget["maxUnavailable"] == evictions
    assert sum(selects(budget["selector"], pod) for pod in pods_of(manifests).values()) == 10


def test_settings_replace_the_pods_and_the_policy_does_not():
    changes = ({}, {"policy": {"type": "always_local"}}, {"settings": {"decode": {"max_running": 8}}})
    before, new_policy, new_settings = (pods_of(render(LEAST | change)) for change in changes)
    for role in ("router", "prefill", "decode"):
        assert new_policy[role] == before[role] != new_settings[role]


def test_only_a_releases_workers_reach_its_workers_and_the_routers_port_for_them():
    manifests = render(MOST)
    pods = pods_of(manifests)
    workers = set(pods) - {"router"}
    labels = pods["prefill"]["metadata"]["labels"] | {"app.kubernetes.io/instance": "another"}
    pods["stranger"] = {"metadata": {"labels": labels}}

    def admitted(role, port):
        policies = [each["spec"] for (kind, _), each in manifests.items() if kind == "NetworkPolicy"]
        (policy,) = (each for each in policies if selects(each["podSelector"], pods[role]))
        (rule,) = (each for each in policy["ingress"] if "ports" not in each or {"port": port} in each["ports"])
        (peer,) = rule["from"]
        assert set(peer) == {"podSelector"}
        return {name for name, pod in pods.items() if selects(peer["podSelector"], pod)}

    assert admitted("prefill", 1) == admitted("decode-0-1", 1) == admitted("router", "workers") == workers


def test_an_api_server_accepts_it(namespaces, tmp_path):
    for program in ("helm", "etcd", "kube-apiserver"):
        need_program(program)
    certificate, key = make_certificate(tmp_path, "127.0.0.1")
    (tmp_path / "tokens").write_text("test-token,tester,1,system:masters\n")
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": API, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    (tmp_path / "kubeconfig").chmod(0o600)
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)

    def call(path, body=None):
        headers = {"Authorization": "Bearer test-token", "Content-Type": "application/json"}
        request = urllib.request.Request(API + path, body and json.dumps(body).encode(), headers)
        try:
            return opener.open(request, timeout=60).read().decode()
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def answers(path):
        assert server.poll() is None, (tmp_path / "api.log").read_text()
        with suppress(OSError):
            return call(path)

    environment = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "KUBECACHEDIR": str(tmp_path / "cache")}
    with Hosts("control", environment=environment) as hosts, hosts.inside("control"):
        hosts.start("control", "etcd", f"--data-dir={tmp_path / 'etcd'}", log=tmp_path / "etcd.log")
        server = hosts.start(
            "control",
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={hosts.addresses['control']}",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--service-account-issuer=test",
            "--disable-admission-plugins=ServiceAccount",  # no controller runs to make one
            f"--token-auth-file={tmp_path / 'tokens'}",
            f"--tls-cert-file={certificate}",
            f"--service-account-key-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--service-account-signing-key-file={key}",
            log=tmp_path / "api.log",
        )
        wait_until(lambda: answers("/readyz"))
        call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", SERVICE_MONITORS)
        wait_until(lambda: answers("/apis/monitoring.coreos.com/v1/servicemonitors"))
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        longest_name = "baton".ljust(53, "x")
        for namespace, values, labels, count in (("least", LEAST, restricted, 3), ("most", ON_HOSTS, {}, 7)):
            call("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
            install = ["helm", "install", longest_name, CHART, f"--namespace={namespace}", "--values=-"]
            call(f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", CLAIM_FOR_ONE_NODE)
            printed = hosts.run("control", *install, input=json.dumps(values))
            assert "STATUS: deployed" in printed
            assert ("The claim models is ReadWriteOnce" in printed) == (namespace == "most")
            lists = (call(f"/apis/apps/v1/namespaces/{namespace}/{kind}") for kind in ("deployments", "statefulsets"))
            owners = [owner for listed in lists for owner in json.loads(listed)["items"]]
            assert len(owners) == count
            for owner in owners:  # a pod faces checks that its template does not
                pod, name = owner["spec"]["template"], owner["metadata"]["name"]
                pod["metadata"]["name"] = name
                if "serviceName" in owner["spec"]:
                    pod["metadata"]["labels"]["controller-revision-hash"] = f"{name}-{'0' * 10}"
                call(f"/api/v1/namespaces/{namespace}/pods?fieldValidation=Strict", pod)
