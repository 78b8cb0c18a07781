"""`baton serve` as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from safetensors.torch import load_file, save_file

from baton.errors import BatonError
from tests.support.dense_checkpoints import write_dense
from tests.support.needs import need_program
from tests.support.served import FREE_PORTS, MODEST, Served, serve, token_ids, wait_until

BATON = [sys.executable, "-m", "baton"]
SETTINGS = [f"--set={each}" for each in (*FREE_PORTS, *MODEST)]
LONG = list(range(3, 103))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_dense(tmp_path_factory.mktemp("model"), "llama")


@contextmanager
def serving(folder, *arguments, while_starting=lambda process, log: None):
    log = folder / "serve.log"
    with log.open("w") as output:
        process = subprocess.Popen([*BATON, "serve", *SETTINGS, *map(str, arguments)], stdout=output, stderr=output)
    try:
        while_starting(process, log.read_text)
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        url, grpc_address = re.search(r"at (\S+) \(gRPC (\S+)\)", log.read_text()).groups()
        served = Served(url, None)
        served.process, served.grpc_address, served.log = process, grpc_address, log.read_text
        yield served
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def collector():
    """An OTLP/HTTP endpoint. Its `spans` are all that it has been sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            server.spans += [span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def readiness_without_the_prefill_worker(process, log):
    """The status of /ready when only the decode worker has joined."""

    def prefill_workers():
        return [child for child in psutil.Process(process.pid).children() if "prefill" in child.cmdline()]

    wait_until(prefill_workers)
    (prefill,) = prefill_workers()
    prefill.suspend()
    wait_until(lambda: "HTTP port" in log())
    router = Served(f"http://127.0.0.1:{re.search('HTTP port ([0-9]+)', log())[1]}", None)
    wait_until(lambda: [worker["state"] for worker in router.workers("decode")] == ["ready"])
    with router.open("/ready") as response:
        prefill.resume()
        return response.status


@pytest.fixture(scope="module")
def served(model, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "baton.yaml").write_text("policy:\n  type: threshold\n  max_local_prefill_tokens: 32\n")
    traces = f"--set=router.otlp_endpoint=http://127.0.0.1:{collector.server_port}"
    early = []
    arguments = model, "--config", folder / "baton.yaml", traces
    with serving(
        folder, *arguments, while_starting=lambda *given: early.append(readiness_without_the_prefill_worker(*given))
    ) as served:
        served.file, served.early_readiness = folder / "baton.yaml", early[0]
        yield served


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_is_ready_only_once_the_prefill_worker_has_joined(served):
    assert (served.early_readiness, served.open("/ready").status) == (503, 200)


def test_it_listens_on_loopback_alone(served):
    children = psutil.Process(served.process.pid).children()
    listening = [each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"]
    assert len(children) == 3 <= len(listening)
    assert set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_grpcurl_finds_the_service_and_streams_by_the_remote_route(served):
    need_program("grpcurl")

    def grpcurl(*arguments):
        return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True)

    assert "SERVING" in grpcurl(served.grpc_address, "grpc.health.v1.Health/Check")
    request = {"token_ids": {"ids": LONG}, "max_tokens": 5, "temperature": 0, "cache_salt": "grpc"}
    answer = grpcurl("-d", json.dumps(request), served.grpc_address, "baton.v1.Inference/Generate")
    assert '"route": "remote"' in answer
    tokens = [int(token) for ids in re.findall(r'"token_?[iI]ds": \[([^]]*)]', answer) for token in ids.split(",")]
    assert tokens == token_ids(served.complete(LONG, max_tokens=5))
    assert "links" in grpcurl(served.grpc_address, "baton.v1.Inference/GetCluster")


def test_a_request_shows_in_metrics_traces_and_status(served, collector):
    names = ["first_token_seconds", "queue_seconds", "transfer_seconds", "uncached_tokens", "inter_token_seconds"]
    before = [served.metric(f"baton_{name}_count") for name in names]
    trace = os.urandom(16)
    body = {"prompt": LONG, "max_tokens": 5, "ignore_eos": True, "cache_salt": "traced"}
    served.open("/v1/completions", body, {"traceparent": f"00-{trace.hex()}-{'1' * 16}-01"}).close()
    assert [served.metric(f"baton_{name}_count") - n for name, n in zip(names, before, strict=True)] == [1, 1, 1, 1, 4]
    assert served.metric("baton_requests_total", route="remote", reason="long_suffix")
    assert served.metric("baton_link_bytes_per_second") > 1e6

    wait_until(lambda: sum(span.trace_id == trace for span in collector.spans) == 5)
    spans = {span.name: span for span in collector.spans if span.trace_id == trace}
    stages = [spans[name] for name in ("queue", "prefill", "transfer", "decode")]
    assert spans["route"].parent_span_id == b"\x11" * 8
    assert {span.parent_span_id for span in stages} == {spans["route"].span_id}
    assert [span.end_time_unix_nano for span in stages] == sorted(span.end_time_unix_nano for span in stages)
    assert spans["prefill"].attributes[0].value.string_value.startswith("prefill-")

    status = subprocess.check_output(
        [*BATON, "status", "--url", served.url], text=True, env=os.environ | {"COLUMNS": "160"}
    )
    assert all(word in status for word in ("GB/s", "long_suffix", *(worker["id"] for worker in served.workers())))


def test_status_watch_follows_the_cluster_until_interrupted(served):
    screen, terminal = os.openpty()
    wide = os.environ | {"COLUMNS": "160", "TERM": "xterm"}
    with subprocess.Popen([*BATON, "status", "--watch", "--url", served.url], stdout=terminal, env=wide) as watching:
        shown = os.read(screen, 1 << 16)
        served.complete(list(range(3, 336)), cache_salt="watched")
        while b" 333 " not in shown:
            shown += os.read(screen, 1 << 16)
        watching.send_signal(signal.SIGINT)
    assert watching.returncode == 0


def test_the_policy_follows_its_file_and_outlives_a_bad_edit(served):
    def route():
        return served.complete(LONG, max_tokens=1, cache_salt=os.urandom(4).hex())["baton"]["route"]

    original = served.file.read_text()
    served.file.write_bytes(b'\xef\xbb\xbfpolicy:\r\n  type: threshold\r\n  max_local_prefill_tokens: "100"\r\n')
    wait_until(lambda: route() == "local")
    served.file.write_text("policy:\n  max_local_prefil_tokens: 0\n")
    wait_until(lambda: "kept the policy as it was" in served.log())
    assert "line 2: unknown key policy.max_local_prefil_tokens; did you mean" in served.log()
    assert route() == "local"
    served.file.write_text(f"{original}decode:\n  workers: 2\n")
    wait_until(lambda: route() == "remote")
    wait_until(lambda: "the edit to decode.workers needs a restart" in served.log())


def test_a_dead_worker_is_restarted_and_its_stream_goes_on_then_ctrl_c_leaves_nothing(served):
    options = {"max_tokens": 500, "temperature": 1, "seed": 1}
    (worker,) = served.workers("decode")
    stream = served.stream(LONG, **options)
    events = [next(stream)]
    os.kill(worker["pid"], signal.SIGKILL)
    events += stream
    assert [token for event in events for token in token_ids(event)] == token_ids(served.complete(LONG, **options))
    assert events[-1]["baton"]["migrations"] == 1

    children = psutil.Process(served.process.pid).children(recursive=True)
    served.process.send_signal(signal.SIGINT)
    assert served.process.wait() == 0
    assert all(map(has_ended, children))
    assert "Traceback" not in served.log()
    assert all(re.search(f"{name} +INFO", served.log()) for name in ("serve", "router", "prefill", "decode"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_sigterm_drains_and_even_sigkill_leaves_no_process(model, tmp_path, number):
    with serving(tmp_path, model, "--prefill=0", "--set=router.drain_s=100", "--log-level=warning") as served:
        children = psutil.Process(served.process.pid).children()
        stream = served.stream(LONG, max_tokens=600)
        first = next(stream)
        served.process.send_signal(number)
        if number == signal.SIGTERM:
            assert sum(len(token_ids(event)) for event in (first, *stream)) == 600
            assert served.process.wait() == 0
        wait_until(lambda: all(map(has_ended, children)))
        assert "INFO" not in served.log()  # the log level has reached the router and the worker


def test_it_shows_progress_while_loading_and_ctrl_c_works_then_too(tmp_path):
    os.mkfifo(write_dense(tmp_path, "llama") / "model.safetensors.index.json")  # a download that never ends
    command = [*BATON, "serve", tmp_path, *SETTINGS, "--prefill=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("fetching the model" in line for line in process.stderr)
            children = psutil.Process(process.pid).children()
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert all(map(has_ended, children))


def refusal(*arguments):
    ended = subprocess.run([*BATON, "serve", *SETTINGS, *map(str, arguments)], capture_output=True, text=True)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr


def test_a_slow_link_stops_the_start(model):
    with pytest.raises(BatonError, match=r"slower than transfer\.min_gb_per_s"):
        serve(model, "transfer.min_gb_per_s=100000").__enter__()


def test_what_cannot_start_says_why(model, tmp_path):
    assert "did you mean policy.type?" in refusal(model, "--set=policy.typ=threshold")
    assert "always_remote, but prefill.workers is 0" in refusal(model, "--prefill=0", "--set=policy.type=always_remote")
    assert "model.name: /no/such/folder is not a folder" in refusal("/no/such/folder")
    tensors = load_file(write_dense(tmp_path, "llama") / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if "1.mlp.up" not in name}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    assert "tensor model.layers.1.mlp.up_proj.weight is missing" in refusal(tmp_path, "--prefill=0")
