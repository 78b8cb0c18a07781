import asyncio
import socket
import ssl
import subprocess

import grpc
import httpx2
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from baton.cli.http import call
from baton.client import Client
from baton.config.schema import SecurityConfig
from baton.errors import BatonError, ConfigError, UnavailableError
from baton.router.api.access import ApiKeys, check_exposure, load_tls
from baton.router.api.servers import open_servers
from tests.api.scripted import MODEL, ScriptedBackend, config_with, serve
from tests.chat.folders import TINY

GUARDED = ["/v1/models", "/v1/cluster", "/metrics", "/v1/completions", "/tokenize", "/nowhere"]


@pytest.fixture
def guarded(monkeypatch):
    monkeypatch.setenv("BATON_API_KEYS", " first, second,\n")
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    with serve(TINY, 512) as server:
        yield server


def certificate(folder):
    folder.mkdir(exist_ok=True)
    files = {"tls_cert": str(folder / "cert.pem"), "tls_key": str(folder / "key.pem")}
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=baton"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files["tls_cert"], "-keyout", files["tls_key"]]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    return files


def test_http_needs_a_key_except_for_probes(guarded):
    for offered in "", "Bearer", "Bearer firs", "Bearer first,second", "Basic first", b"Bearer \xff":
        answers = [guarded.http.post(path, headers={"Authorization": offered}) for path in GUARDED]
        assert {(each.status_code, each.json()["error"]["code"]) for each in answers} == {(401, "invalid_api_key")}
    assert [guarded.http.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [200, 200, 401]
    for key in "first", "second":
        assert guarded.sdk.with_options(api_key=key).models.retrieve(MODEL).id == MODEL


def test_grpc_needs_a_key_except_for_health(guarded):
    with Client(guarded.address, api_key="third") as wrong:
        for attempt in guarded.grpc.cluster, wrong.cluster, lambda: wrong.generate([1]):
            with pytest.raises(BatonError, match="UNAUTHENTICATED"):
                attempt()
    assert guarded.backend.generations == []
    with grpc.insecure_channel(guarded.address) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="API key is required"):
            next(ServerReflectionStub(channel).ServerReflectionInfo(iter([ServerReflectionRequest(list_services="")])))


def test_the_clients_send_the_key_in_the_environment(guarded, monkeypatch):
    url = f"127.0.0.1:{guarded.port}"
    with pytest.raises(BatonError, match="set BATON_API_KEY"), call(url, "/v1/cluster"):
        pass
    monkeypatch.setenv("BATON_API_KEY", "second\n")
    with call(url, "/v1/cluster") as response, Client(guarded.address) as client:
        assert response.status == 200
        assert client.generate([1], max_tokens=1).token_ids == [100]


def test_tls_on_both_servers(tmp_path, monkeypatch):
    files = certificate(tmp_path)
    pem = tmp_path / "cert.pem"
    (tmp_path / "windows.pem").write_bytes(b"\xef\xbb\xbf" + pem.read_bytes().replace(b"\n", b"\r\n"))
    with serve(TINY, 512, security=files | {"tls_cert": str(tmp_path / "windows.pem")}) as server:
        url = f"https://127.0.0.1:{server.port}"
        with Client(server.address, ca_file=pem) as client:
            assert client.generate([1], max_tokens=1).token_ids == [100]
        assert httpx2.get(f"{url}/ready", verify=ssl.create_default_context(cafile=pem), trust_env=False).is_success

        with pytest.raises(httpx2.TransportError):
            server.http.get("/ready")
        with Client(server.address, tls=True) as distrustful:
            for client in server.grpc, distrustful:
                with pytest.raises(UnavailableError):
                    client.cluster()
        with pytest.raises(BatonError, match="SSL_CERT_FILE"), call(url, "/ready"):
            pass
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        with call(url, "/ready") as response:
            assert response.status == 200


def test_bad_secrets_are_named(tmp_path, monkeypatch):
    files, others = certificate(tmp_path), certificate(tmp_path / "other")
    for key, cause in (
        ("", "set together"),
        (str(tmp_path / "none"), "tls_key: cannot"),
        (others["tls_key"], "MISMATCH"),
    ):
        with pytest.raises(ConfigError, match=cause):
            load_tls(SecurityConfig(**files | {"tls_key": key}))
    for keys in ",", "two words":
        monkeypatch.setenv("BATON_API_KEYS", keys)
        with pytest.raises(ConfigError, match="BATON_API_KEYS"):
            ApiKeys()


def test_listening_beyond_loopback_needs_keys_and_tls(monkeypatch):
    async def start():
        async with open_servers(config_with(host="0.0.0.0"), TINY, ScriptedBackend(512)):
            pass

    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    monkeypatch.delenv("BATON_API_KEYS", raising=False)
    with pytest.raises(ConfigError, match=r"router\.host: .* API keys .* and TLS .*allow_insecure"):
        asyncio.run(start())
    with_tls, no_keys = SecurityConfig(tls_cert="c", tls_key="k"), ApiKeys()
    monkeypatch.setenv("BATON_API_KEYS", "key")
    for security, keys, missing in (with_tls, no_keys, "API keys"), (SecurityConfig(), ApiKeys(), "TLS"):
        with pytest.raises(ConfigError, match=f"needs {missing}"):
            check_exposure("::", security, keys)
    check_exposure("0.0.0.0", with_tls, ApiKeys())
    check_exposure("0.0.0.0", SecurityConfig(allow_insecure=True), no_keys)
    check_exposure("::1", SecurityConfig(), no_keys)


@pytest.mark.parametrize("admin_keys", ["boss", ""])
def test_a_clients_key_cannot_administer(monkeypatch, admin_keys):
    monkeypatch.setenv("BATON_API_KEYS", "client")
    monkeypatch.setenv("BATON_ADMIN_KEYS", admin_keys)
    with serve(TINY, 512) as server:
        for path in "/v1/cluster/workers/d0/role", "/v1/cluster/workers/d0/drain", "/v1/cache/flush":
            for key, status in ("client", 403), ("wrong", 401), ("boss", 200 if admin_keys else 401):
                for headers in {"Authorization": f"Bearer {key}"}, {"x-api-key": key}:
                    assert server.http.post(path, json={"role": "prefill"}, headers=headers).status_code == status
            assert server.http.post(path, json={"role": "prefill"}).status_code == 401
        assert server.backend.admin.orders == 6 * bool(admin_keys)


def test_a_key_cannot_be_both_a_clients_and_an_administrators(monkeypatch):
    monkeypatch.setenv("BATON_API_KEYS", "one,both")
    monkeypatch.setenv("BATON_ADMIN_KEYS", "both")
    with pytest.raises(ConfigError, match="BATON_ADMIN_KEYS: must not share"):
        ApiKeys()
