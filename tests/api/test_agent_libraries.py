"""Each client library completes a streamed tool loop: the model calls a tool, and is then given its result."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.api.agents import QUESTION, SCHEMA, call_text, last_prompt, will_say
from tests.api.scripted import MODEL

ANSWER = "It is dry."


def weather(city: str) -> str:
    """Today's weather."""
    return f"No rain in {city}"


@pytest.fixture
def url(agent, monkeypatch):
    """The address of a model that calls the tool and then answers. Afterwards, checks what it was sent."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    call = call_text(city="Ghent")
    will_say(agent, f"<think>\nAsk.\n</think>\n\n{call}", f"<think>\nGood.\n</think>\n\n{ANSWER}")
    yield f"http://127.0.0.1:{agent.port}"
    first, _ = agent.backend.generations
    assert last_prompt(agent).startswith(agent.tokenizer.decode(first.prompt) + call)
    assert weather("Ghent") in last_prompt(agent)


def test_anthropic(url):
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        turns = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=32000,
            tools=[anthropic.beta_tool(weather)],
            messages=[{"role": "user", "content": QUESTION}],
            stream=True,
        )
        messages = [turn.get_final_message() for turn in turns]
    assert ([message.stop_reason for message in messages], messages[1].content[-1].text) == (
        ["tool_use", "end_turn"],
        ANSWER,
    )


def test_openai_chat_completions(agent, url):
    request = {"model": MODEL, "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]}
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        with agent.sdk.chat.completions.stream(messages=messages, **request) as chunks:
            message = chunks.get_final_completion().choices[0].message
        messages.append(message)
        for call in message.tool_calls or []:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert message.content == ANSWER


def test_openai_responses(agent, url):
    request = {"model": MODEL, "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]}
    items = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        with agent.sdk.responses.stream(input=items, **request) as events:
            response = events.get_final_response()
        items += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            result = weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    assert response.output_text == ANSWER


@pytest.mark.parametrize("model_class", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents(url, model_class):
    import agents  # here, since importing it takes seconds

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
            model = getattr(agents, model_class)(MODEL, client)
            forecaster = agents.Agent(
                "forecaster", instructions="Rules", model=model, tools=[agents.function_tool(weather)]
            )
            result = agents.Runner.run_streamed(
                forecaster, QUESTION, run_config=agents.RunConfig(tracing_disabled=True)
            )
            events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        return "".join(
            event.delta for event in events if event.type == "response.output_text.delta"
        ), result.final_output

    assert asyncio.run(run()) == (ANSWER, ANSWER)


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(url, monkeypatch, api):
    import pydantic_ai  # here, since importing it takes seconds

    for provider, base_url in ("OPENAI", f"{url}/v1"), ("ANTHROPIC", url):
        monkeypatch.setenv(f"{provider}_BASE_URL", base_url)
        monkeypatch.setenv(f"{provider}_API_KEY", "unused")

    async def run():
        forecaster = pydantic_ai.Agent(f"{api}:{MODEL}", instructions="Rules", tools=[weather])
        async with forecaster, forecaster.run_stream(QUESTION) as result:
            return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    assert asyncio.run(run()) == ANSWER
