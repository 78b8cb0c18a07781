"""Stands in for the kubelet and the cluster's DNS: runs a rendered pod as a process, on a node of its own."""

import base64
import re
import shlex
import ssl
import subprocess
import urllib.request
from contextlib import suppress

from tests.deploy.chart import pods_of, selects

_PRIVATE = ("/mnt", "/var/tmp", "/etc/hosts")  # the paths in which a pod differs from this machine


class Pod:
    def __init__(self, hosts, name, manifests, outside, root):
        """`outside` has the {file name: bytes} of each Secret and claim that the chart does not make."""
        self._hosts, self._name, self._outside, self.root = hosts, name, outside, root
        pod = pods_of(manifests)[name]
        self._spec, self._labels = pod["spec"], pod["metadata"]["labels"]
        (self.container,) = self._spec["containers"]
        for folder in ("var/tmp", "etc"):
            (root / folder).mkdir(parents=True)
        (root / "etc/hosts").write_text("127.0.0.1 localhost\n" + "".join(self._names(manifests)))
        self.update_volumes(manifests)
        environment = {each["name"]: self._variable(each, manifests) for each in self.container["env"]}
        words = [*self.container["command"], *self.container["args"]]
        command = self._inside([re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], word) for word in words])
        self.process = hosts.start(name, *command, log=root / "log", environment=environment)

    def update_volumes(self, manifests):
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            assert "subPath" not in mount
            for name, content in self._files(volumes[mount["name"]], manifests).items():
                path = self.root / mount["mountPath"].lstrip("/") / name
                path.parent.mkdir(parents=True, exist_ok=True)
                (self.root / "draft").write_bytes(content)
                (self.root / "draft").replace(path)

    def passes(self, name):
        assert self.process.poll() is None, (self.root / "log").read_text()
        probe = self.container[f"{name}Probe"]
        if "exec" in probe:
            command = self._hosts.command(self._name, *self._inside(probe["exec"]["command"]))
            return subprocess.run(command, capture_output=True).returncode == 0
        get = probe["httpGet"]
        url = f"{get['scheme'].lower()}://{self._hosts.addresses[self._name]}:{self.port(get['port'])}{get['path']}"
        unverified = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())  # as the kubelet's is
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({}), unverified).open(url):
            return True
        return False

    def port(self, name):
        return next(port["containerPort"] for port in self.container["ports"] if port["name"] == name)

    def _inside(self, command):
        binds = [shlex.join(["mount", "--bind", f"{self.root}{path}", path]) for path in _PRIVATE]
        return ["unshare", "--mount", "sh", "-c", " && ".join([*binds, 'exec "$@"']), "sh", *command]

    def _names(self, manifests):
        """No pod is ready yet, so a headless service lists its pods only if it says to."""
        for (kind, name), service in manifests.items():
            spec = service.get("spec", {})
            if kind == "Service" and spec.get("clusterIP") == "None" and spec.get("publishNotReadyAddresses"):
                for pod_name, pod in pods_of(manifests).items():
                    if selects({"matchLabels": spec["selector"]}, pod):
                        address = self._hosts.addresses[pod_name]
                        yield f"{address} {name}.serving.svc\n"
                        if pod["spec"].get("subdomain") == name:
                            yield f"{address} {pod['spec']['hostname']}.{name}.serving.svc\n"

    def _variable(self, variable, manifests):
        if "value" in variable:
            return variable["value"]
        if field := variable["valueFrom"].get("fieldRef"):
            return self._labels[re.fullmatch(r"metadata\.labels\['(.+)']", field["fieldPath"])[1]]
        source = variable["valueFrom"]["secretKeyRef"]
        data = manifests["Secret", source["name"]]["data"]
        return base64.b64decode(data.get(source["key"], "") if source.get("optional") else data[source["key"]]).decode()

    def _files(self, volume, manifests):
        match volume:
            case {"configMap": {"name": name}}:
                return {file: text.encode() for file, text in manifests["ConfigMap", name]["data"].items()}
            case {"secret": {"secretName": name}} | {"persistentVolumeClaim": {"claimName": name}}:
                return self._outside[name]
        assert "emptyDir" in volume
        return {}
