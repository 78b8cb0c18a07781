import json
import shutil
import subprocess

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from msgspec.structs import asdict, replace

from baton.chat.conversation import ToolCall
from baton.chat.deepseek.dsml import write_calls
from baton.chat.deepseek.formats import V41Format
from baton.errors import OverloadedError, RequestError, UnavailableError
from baton.proto import inference_pb2 as pb
from baton.router.api.limits import MAX_BODY_BYTES
from tests.api.scripted import HANG, MODEL, SERVED, WORKER, wait_until

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("prompt", ["Hello", [5, 6], HELLO], ids=["text", "token ids", "messages"])
def test_grpc_and_http_ask_and_answer_alike(server, prompt):
    server.backend.script = server.tokenizer.encode("One 🙂 two three four")
    options = {"temperature": 0, "top_p": 0.5, "top_k": 9, "seed": -3, "stop": ["o th"], "stop_token_ids": [7]}
    options |= {"ignore_eos": True, "cache_salt": "s", "model": MODEL, "min_p": 0.1, "min_tokens": 1, "priority": -7}
    options |= {"presence_penalty": 0.5, "frequency_penalty": -1, "repetition_penalty": 1.5, "logit_bias": {9: -4}}
    if prompt is HELLO:
        path, body = "/v1/chat/completions", {"messages": prompt, "logprobs": True, "top_logprobs": 1}
    else:
        path, body = "/v1/completions", {"prompt": prompt, "logprobs": 1}
    by_http = server.http.post(path, json=body | options | {"return_token_ids": True}).json()
    reply = server.grpc.generate(prompt, top_logprobs=1, **options)
    over_http, over_grpc = (replace(each, request_id="") for each in server.backend.generations)
    assert over_http == over_grpc and over_grpc.priority == -7
    assert (reply.text, reply.finish_reason) == ("One 🙂 tw", "stop")
    assert reply.token_ids == by_http["choices"][0]["token_ids"]
    assert [entry.chosen.logprob for entry in reply.logprobs] == [-token / 1024 for token in reply.token_ids]
    assert reply.logprobs[0].top == [pb.Candidate(token_id=40, token="8", logprob=-0.0)]
    counts = {name: by_http["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
    assert reply.usage == pb.Usage(**counts, cached_tokens=1)
    assert reply.baton == pb.Served(**by_http["baton"]) == pb.Served(**asdict(SERVED))


def test_only_the_last_of_several_choices_carries_the_report(server):
    responses = list(server.grpc.stream("Hello", n=2, max_tokens=2))
    assert sorted(response.index for response in responses) == [0, 0, 1, 1]
    assert [response.HasField("baton") for response in responses] == [False, False, False, True]


def test_tools_and_reasoning(deepseek):
    backend = deepseek.backend
    backend.max_length = 4096
    backend.script = [
        *deepseek.tokenizer.encode(f"So.</think>\n\n{write_calls(V41Format.dsml, [ToolCall('f', {'x': 1})])}"),
        1,
    ]
    chat = pb.Chat(messages=HELLO, tools=[pb.Tool(name="f", parameters='{"z": 1, "a": 2}')], reasoning_effort="30")
    reply = deepseek.grpc.generate(chat)
    assert (reply.reasoning_content, reply.text, reply.finish_reason) == ("So.", "", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", '{"x": 1}')]
    prompt = deepseek.tokenizer.decode(backend.generations[0].prompt)
    assert "Reasoning Effort: 30 " in prompt
    assert '{"name": "f", "parameters": {"z": 1, "a": 2}}' in prompt

    chat.messages.add(role="assistant", reasoning_content="So.", tool_calls=reply.tool_calls)
    chat.messages.add(role="tool", content="2", tool_call_id=reply.tool_calls[0].id)
    deepseek.grpc.generate(chat)
    first_turn = backend.generations[0].prompt + backend.script
    assert backend.generations[1].prompt[: len(first_turn)] == first_turn


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("", {}, "text"),
        ([49152], {}, "token_ids"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": float("nan")}, "top_p"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"top_logprobs": 21}, "top_logprobs"),
        ("a", {"model": "other"}, "model"),
        ([{"content": "a"}], {}, "messages[0].role"),
    ],
)
def test_a_bad_field_is_named(server, prompt, options, field):
    with pytest.raises(RequestError) as refusal:
        server.grpc.generate(prompt, **options)
    assert refusal.value.field == field


def test_an_oversized_request_is_not_mistaken_for_overload(server):
    with pytest.raises(RequestError, match=str(MAX_BODY_BYTES)):
        server.grpc.generate("a" * MAX_BODY_BYTES)


@pytest.mark.parametrize("script", [[OverloadedError("full")], [100, UnavailableError("worker died")]])
def test_the_client_raises_what_the_backend_raised(server, script):
    server.backend.script = script
    with pytest.raises(type(script[-1]), match=str(script[-1])):
        server.grpc.generate("a")


@pytest.mark.parametrize("n", [1, 3])
def test_closing_a_stream_stops_generation(server, n):
    server.backend.script = [100, HANG]
    responses = server.grpc.stream("a", n=n)
    next(responses)
    assert server.backend.running == n
    responses.close()
    wait_until(lambda: server.backend.running == 0)


def test_cluster_and_health_follow_the_backend(server):
    assert server.grpc.cluster() == pb.GetClusterResponse(
        workers=[asdict(WORKER)], model=MODEL, ready=True, decisions=[asdict(SERVED)]
    )
    with grpc.insecure_channel(server.address) as channel:
        health = HealthStub(channel)
        changes = health.Watch(HealthCheckRequest(service="baton.v1.Inference"), timeout=20)
        assert next(changes).status == HealthCheckResponse.SERVING
        server.backend.ailment = "the engine is wedged"
        assert next(changes).status == health.Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING
    cluster = server.grpc.cluster()
    assert (cluster.ready, cluster.trouble) == (False, "the engine is wedged")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_needs_no_proto_file(server):
    def grpcurl(target, *options):
        return subprocess.check_output(["grpcurl", "-plaintext", *options, server.address, target], text=True)

    assert "baton.v1.Inference" in grpcurl("list").split()
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = json.dumps({"chat": {"messages": HELLO}, "max_tokens": 1})
    reply = json.loads(grpcurl("baton.v1.Inference/Generate", "-d", request))
    assert (reply["text"], reply["baton"]["route"]) == ("t", "remote")
