import pytest
from aiohttp import web

from benchmarks.traffic import main
from tests.bench.scripted import event, stream, token


def test_servers_get_the_same_lengths_and_new_prompts(server, capsys, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "sesame")
    main([server.url, f"{server.url}/v1", "--workloads", "chat64"])
    assert "geometric mean against" in capsys.readouterr().out
    first, second = (
        sorted((len(body["prompt"]), body["max_tokens"]) for body in half)
        for half in (server.bodies[:256], server.bodies[256:])
    )
    assert first == second
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 512
    assert {each["Authorization"] for each in server.headers} == {"Bearer sesame"}


def test_usage_may_come_with_the_last_token(server, capsys):
    async def reply(request, body):
        last = event({"choices": [{"text": "a"}], "usage": {"completion_tokens": body["max_tokens"]}})
        return await stream(request, *[token()] * (body["max_tokens"] - 1), last.replace(b"data: ", b"data:"))

    server.reply = reply
    main([server.url, "--model=other", "--workloads", "prefill"])
    assert capsys.readouterr().out.startswith("prefill")
    assert {body["model"] for body in server.bodies} == {"other"}


@pytest.mark.parametrize(
    ("status", "usage", "cause"),
    [
        (401, None, "set BATON_API_KEY"),
        (200, None, "no usage"),
        (200, {"completion_tokens": 1}, "1 tokens for a reply"),
    ],
)
def test_a_refusal_or_a_short_reply_is_an_error(server, status, usage, cause):
    async def reply(request, body):
        return await stream(request, token(), event({"usage": usage})) if status == 200 else web.Response(status=status)

    server.reply = reply
    with pytest.raises(SystemExit, match=cause):
        main([server.url, "--workloads", "decode64"])
