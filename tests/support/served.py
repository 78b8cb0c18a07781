"""A cluster of real processes, and an HTTP client for it."""

import http.client
import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from baton.cluster.local import LocalCluster
from baton.config.load import load_config
from tests.support.forked import popen

FREE_PORTS = ["router.port=0", "router.grpc_port=0", "router.worker_port=0"]
MODEST = [
    f"{role}.{key}" for role in ("prefill", "decode") for key in ("cache_tokens=32768", "max_running=16", "threads=1")
]


DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Served:
    def __init__(self, url, config):
        self.url = url
        self.config = config

    def open(self, path, body=None, headers=()):
        """The response, whatever its status."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **dict(headers)})
        try:
            return DIRECT.open(request, timeout=300)
        except urllib.error.HTTPError as response:
            return response

    def call(self, path, body=None, status=200):
        with self.open(path, body) as response:
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def complete(self, prompt, **options):
        return self.call("/v1/completions", _greedy(prompt, options))

    def complete_all(self, prompts, **options):
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, **options), prompts))

    def send(self, prompt, **options):
        """Start a request, to be read or abandoned later."""
        return Pending(self.url, _greedy(prompt, options))

    def stream(self, prompt, **options):
        with self.open("/v1/completions", _greedy(prompt, options | {"stream": True})) as response:
            assert response.status == 200
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def workers(self, role=None):
        return [each for each in self.call("/v1/cluster")["workers"] if role in (None, each["role"])]

    def metric(self, name, **labels):
        """The sum of its samples that have these labels."""
        with self.open("/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        wait_until(lambda: all(each["requests"] == each["blocks_pinned"] == 0 for each in self.workers()))


class Pending:
    def __init__(self, url, body):
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=300)
        self._connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})

    def leave(self):
        self._connection.close()

    def result(self, status=200):
        """The response's JSON or, if it was streamed, the list of its events."""
        with self._connection.getresponse() as response:
            self.headers, body = response.headers, response.read().decode()
        self.leave()
        assert status in (None, response.status), body
        self.status = response.status
        if not body.startswith("data: "):
            return json.loads(body)
        return [json.loads(event[6:]) for event in body.split("\n\n") if event.startswith("data: {")]


def _greedy(prompt, options):
    return {"prompt": prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True} | options


def token_ids(completion):
    return completion["choices"][0]["token_ids"]


def joined(events):
    choices = [event["choices"][0] for event in events]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    return tokens, "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


@contextmanager
def serve(model, *settings):
    config = load_config(overrides=[f"model.name={model}", *FREE_PORTS, *MODEST, "policy.type=threshold", *settings])
    with LocalCluster(config, popen) as cluster:
        cluster.start()
        yield Served(cluster.url, cluster.config)
