import base64
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from baton.chat.pictures import Picture
from baton.errors import ConfigError
from baton.proto import inference_pb2 as pb
from baton.router.api import limits
from baton.router.api.image_sources import ImageFetcher
from tests.api.scripted import serve
from tests.chat.folders import TINY

A, B = ((TINY / f"image_{name}.png").read_bytes() for name in "ab")
IMAGE_TOKEN, FIELD = 511, "messages[0].content[0].image_url"


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def ask(server, *parts, role="user", **options):
    body = {"messages": [{"role": role, "content": parts}], "max_tokens": 1, "reasoning_effort": "none"}
    return server.http.post("/v1/chat/completions", json=body | options)


def refusal(server, *parts, **options):
    response = ask(server, *parts, **options)
    assert response.status_code == 400
    assert server.backend.generations == []
    return response.json()["error"]["message"]


def claiming(width, height):
    """A small PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


def test_images_reach_the_backend_alike_by_both_servers(deepseek):
    words = "not <｜deepseek_image｜>"
    usage = ask(deepseek, part(data_url(A)), {"type": "text", "text": words}, part(data_url(B))).json()["usage"]
    parts = [{"image": A}, {"text": words}, {"image_url": data_url(B)}]
    from_proto = pb.Chat(messages=[{"role": "user", "parts": parts}], reasoning_effort="none")
    deepseek.grpc.generate(from_proto, max_tokens=1)
    over_http, over_grpc = deepseek.backend.generations
    assert (over_http.prompt, over_http.images) == (over_grpc.prompt, over_grpc.images)
    first, second = over_http.images
    assert (first.length, second.length, usage["prompt_tokens"]) == (17, 11, len(over_http.prompt))
    spans = [*range(first.start, first.stop), *range(second.start, second.stop)]
    assert [place for place, token in enumerate(over_http.prompt) if token == IMAGE_TOKEN] == spans
    assert deepseek.tokenizer.decode(over_http.prompt[first.stop : second.start]) == f"\n\n{words}\n\n"


def test_images_follow_their_tool_results_into_call_order(deepseek):
    calls = [{"id": name, "function": {"name": "f"}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [part(data_url(data))]} for name, data in (("b", B), ("a", A))
    ]
    deepseek.backend.max_length = 1024
    assert ask(deepseek, messages=[{"role": "assistant", "tool_calls": calls}, *results]).status_code == 200
    assert [image.length for image in deepseek.backend.generations[0].images] == [17, 11]


def test_base64_as_tools_write_it(deepseek):
    plain = base64.b64encode(B).decode()
    for text in plain, base64.encodebytes(B).decode(), base64.urlsafe_b64encode(B).decode().rstrip("="), quote(plain):
        assert ask(deepseek, part(f"data:image/jpeg;base64,{text}")).status_code == 200
    assert len({generation.images for generation in deepseek.backend.generations}) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b""), "is not an image"),
        (data_url(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "is not an image"),
        (data_url(A[: len(A) // 2]), "cut short"),
        (data_url(A[:200] + bytes(100) + A[300:]), "broken"),
        (data_url(claiming(9000, 9000)), "9000×9000, over the limit"),
        (data_url(claiming(60_000, 60_000)), "over the limit"),
        (data_url(claiming(70_000, 1)), "pixels a side"),
        ("data:image/png;base64,a$b", "not valid base64"),
        ("data:image/png,abc", "must have the form"),
        ((TINY / "image_a.png").as_uri(), "must be a data URL"),
    ],
    ids=range(10),
)
def test_a_bad_image_is_named_with_its_cause(deepseek, url, cause):
    message = refusal(deepseek, part(data_url(B)), part(url))
    assert message.startswith("messages[0].content[1].image_url: ")
    assert cause in message


def test_limits_on_images(deepseek, server):
    small = part(data_url(B))
    assert refusal(server, small) == f"{FIELD}: this model takes only text"
    assert "only user and tool" in refusal(deepseek, small, role="system")
    assert f"[64].image_url: the limit is {limits.MAX_IMAGES}" in refusal(deepseek, *[small] * (limits.MAX_IMAGES + 1))
    assert "maximum context length" in refusal(deepseek, *[small] * 30)
    assert "pixels in all" in refusal(deepseek, *[part(data_url(claiming(8000, 8000)))] * 16)
    assert refusal(deepseek, small, n=limits.MAX_IMAGE_COPIES + 1).startswith("n: ")


def test_other_requests_are_served_while_an_image_is_decoded(deepseek, monkeypatch):
    prepare = Picture.prepare

    def prepare_after_another_request(*arguments):
        assert deepseek.grpc.generate([1], max_tokens=1).finish_reason == "length"
        return prepare(*arguments)

    monkeypatch.setattr(Picture, "prepare", prepare_after_another_request)
    assert ask(deepseek, part(data_url(B))).status_code == 200


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        target = unquote(self.path.partition("/to/")[2]) or (self.path == "/loop" and "/loop")
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(A)
            while self.path == "/endless":
                self.wfile.write(bytes(2**20))
            if self.path == "/stalled":
                self.rfile.read(1)

    def log_message(self, *arguments):
        pass


class Host(ThreadingHTTPServer):
    connections = 0

    def verify_request(self, *arguments):
        self.connections += 1
        return True


@contextmanager
def image_host():
    with Host(("127.0.0.1", 0), Pages) as host:
        host.paths, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture
def hosts():
    with image_host() as listed, image_host() as other:
        with serve(TINY, 512, security={"image_hosts": f" {listed.name}, 127.0.0.1"}) as server:
            yield server, listed, other
        assert other.connections == 0


def test_a_listed_host_is_fetched_directly(hosts, monkeypatch):
    server, listed, other = hosts
    monkeypatch.setenv("http_proxy", f"http://{other.name}")
    monkeypatch.setenv("no_proxy", "")
    for url in f"http://{listed.name}/to/%2Fa.png", data_url(A):
        assert ask(server, part(url)).status_code == 200
    assert listed.paths[-1] == "/a.png"
    assert server.backend.generations[0].images == server.backend.generations[1].images


def test_no_other_host_is_contacted(hosts, deepseek):
    server, listed, other = hosts
    assert "security.image_hosts" in refusal(deepseek, part(f"http://{listed.name}/a.png"))
    assert "security.image_hosts" in refusal(server, part(f"http://{listed.name}/"), part(f"http://{other.name}/"))
    assert "without credentials" in refusal(server, part(f"http://{listed.name}@{other.name}/"))
    assert listed.connections == 0
    for target in f"http://{other.name}/", f"//{other.name}/":
        assert "redirects to a host" in refusal(server, part(f"http://{listed.name}/to/{quote(target, safe='')}"))


def test_a_fetch_is_bounded(hosts, monkeypatch):
    server, listed, _ = hosts
    for path, cause in ("missing", "status 404"), ("loop", "more than 3 times"), ("endless", "64 MiB"):
        assert cause in refusal(server, part(f"http://{listed.name}/{path}"))
    monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 0.05)
    assert refusal(server, part(f"http://{listed.name}/stalled")) == f"{FIELD}: was not fetched within 0.05 s"


@pytest.mark.parametrize("entry", ["https://images.test", "*.test", "images.test:port"])
def test_a_bad_host_list_is_refused(entry):
    with pytest.raises(ConfigError, match=r"security\.image_hosts"):
        ImageFetcher(entry)
