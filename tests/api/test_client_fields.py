"""Fields beyond each API's core: which are honoured, which ignored and which refused."""

import json
import logging

import pytest

from baton.router.api import ignored_fields
from tests.api.agents import last_prompt, will_say
from tests.api.scripted import serve
from tests.chat.folders import case_folder

USER = {"role": "user", "content": "Name a knot."}
CHAT, MESSAGES, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions"
BODIES = {
    CHAT: {"messages": [USER]},
    MESSAGES: {"messages": [USER], "max_tokens": 200},
    RESPONSES: {"input": [USER]},
    COMPLETIONS: {"prompt": "A knot:", "max_tokens": 200},
}
every_api = pytest.mark.parametrize("path", BODIES)
every_chat_api = pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])


def post(server, path, status=200, **fields):
    response = server.http.post(path, json=BODIES[path] | fields)
    assert response.status_code == status, response.text
    return response.json()


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0].get("text") or reply["choices"][0]["message"]["content"]
    return (reply.get("content") or reply["output"][-1]["content"])[-1]["text"]


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(ignored_fields, "_logged", set())
    caplog.set_level(logging.WARNING, ignored_fields.logger.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == ignored_fields.logger.name]


@every_api
def test_an_unknown_field_changes_nothing_and_is_logged_once(agent, warnings, path):
    for fields in {}, {"novel": "a secret", "store": True}, {"novel": [1], "service_tier": "flex"}:
        post(agent, path, seed=1, **fields)
    plain, *others = agent.backend.generations
    assert [(each.prompt, each.sampling) for each in others] == [(plain.prompt, plain.sampling)] * 2
    assert warnings() == ["ignoring the unknown field 'novel' in requests"]


def test_a_logged_name_is_escaped_and_short_and_the_names_are_bounded(agent, warnings):
    post(agent, CHAT, messages=[USER | {"a\nb\x1b\u202e%s" + "c" * 1000: 1}])
    (line,) = warnings()
    assert r"'a\nb\x1b\u202e%sccc" in line and line.endswith("in messages[0]") and len(line) < 150
    for batch in range(3):
        post(agent, CHAT, **{f"field_{batch}_{number}": 1 for number in range(200)})
    assert len(ignored_fields._logged) == ignored_fields.MAX_LOGGED_NAMES == len(warnings()) - 1


@pytest.mark.parametrize(
    ("path", "field", "asks_for_nothing", "asks_for_something"),
    [
        (CHAT, "bad_words", [], ["reef"]),
        (CHAT, "prompt_logprobs", None, 0),
        (CHAT, "functions", [], [{"name": "f"}]),
        (CHAT, "modalities", ["text"], ["text", "audio"]),
        (CHAT, "max_output_tokens", None, 5),
        (CHAT, "system", "", "Be brief."),
        (COMPLETIONS, "best_of", 1, 2),
        (COMPLETIONS, "tools", [], [{}]),
        (MESSAGES, "mcp_servers", [], [{}]),
        (MESSAGES, "n", 1, 2),
        (MESSAGES, "stop", [], ["x"]),
        (RESPONSES, "background", False, True),
        (RESPONSES, "previous_response_id", None, "resp_1"),
        (RESPONSES, "conversation", None, "conv_1"),
        (RESPONSES, "prompt", None, {"id": "pmpt_1"}),
        (RESPONSES, "top_logprobs", 0, 2),
        (RESPONSES, "include", ["reasoning.encrypted_content"], ["message.output_text.logprobs"]),
    ],
)
def test_a_known_field_that_would_change_the_reply_is_refused(agent, path, field, asks_for_nothing, asks_for_something):
    post(agent, path, **{field: asks_for_nothing})
    assert post(agent, path, 400, **{field: asks_for_something})["error"]["message"].startswith(f"{field}: ")


@every_api
def test_every_api_takes_priority_and_structured_outputs(agent, path):
    will_say(agent, "A hitch.")
    options = {} if path == COMPLETIONS else {"chat_template_kwargs": {"enable_thinking": False}}
    assert text_of(post(agent, path, priority=-3, structured_outputs={"choice": ["reef"]}, **options)).strip() == "reef"
    post(agent, path)
    assert [generation.priority for generation in agent.backend.generations] == [-3, 0]


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"guided_choice": ["reef"]}, "reef"),
        ({"guided_grammar": 'root ::= "sheet " "bend"'}, "sheet bend"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"structured_outputs": {"regex": "x{3}", "json": None, "disable_fallback": False}}, "xxx"),
        ({"structured_outputs": {"grammar": 'start: "clove"'}}, "clove"),
        ({"structured_outputs": {"json": {"const": [1]}}, "response_format": {"type": "text"}}, "[1]"),
    ],
)
def test_each_kind_of_structured_output(agent, fields, content):
    will_say(agent, "A hitch.")
    assert text_of(post(agent, COMPLETIONS, **fields)) == content


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"jsn": {}}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"priority": "high"}, "priority"),
        ({"priority": 2**63}, "priority"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"thinking": {"type": "enabled"}, "enable_thinking": False}, "thinking"),
        ({"messages": [USER, {"role": "assistant", "function_call": {"name": "f"}}]}, "messages[1].function_call"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ],
)
def test_a_malformed_extension_is_named(agent, fields, param):
    assert post(agent, CHAT, 400, **fields)["error"]["param"] == param


@every_chat_api
def test_a_thinking_budget_needs_a_grammar_only_if_it_can_be_reached(agent, path):
    will_say(agent, f"<think>{'Hm. ' * 20}</think>Reef.")
    usage = post(agent, path, thinking={"type": "enabled", "budget_tokens": 10})["usage"]
    (spent,) = (usage.get("completion_tokens_details") or usage["output_tokens_details"]).values()
    assert 8 <= spent <= 12  # with the two tags
    post(agent, path, thinking_token_budget=10**6)
    assert agent.backend.generations[-1].sampling.grammar == ""


@pytest.mark.parametrize("arguments", ['{"a": "cut', "[1, 2]", "null", "", None, [1], 7, '"twice"'])
def test_no_history_that_a_model_wrote_is_refused(agent, arguments):
    name = "no such tool!"
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    histories = {
        CHAT: [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "Bad."}],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": name, "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Bad."}]},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "c", "name": name, "arguments": arguments},
            {"type": "function_call_output", "call_id": "c", "output": "Bad."},
        ],
    }
    prompts = set()
    for path, history in histories.items():
        post(agent, path, **{"input" if path == RESPONSES else "messages": [USER, *history]})
        prompts.add(last_prompt(agent))
    (prompt,) = prompts
    assert name in prompt and "Bad." in prompt


def test_a_file_that_the_model_asked_for_and_cannot_read_does_not_end_the_session(agent):
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    blocks = [{"type": "image", "source": source}, {"type": "document", "source": source}]
    parts = [{"type": "input_image", "image_url": "data:,"}, {"type": "input_file", "file_data": "AAAA"}]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks}]}
    post(agent, MESSAGES, messages=[USER, result])
    prompt = last_prompt(agent)
    post(agent, RESPONSES, input=[USER, {"type": "function_call_output", "call_id": "c", "output": parts}])
    assert (last_prompt(agent), prompt.count("which this model cannot read")) == (prompt, 2)
    for block in blocks:
        post(agent, MESSAGES, 400, messages=[{"role": "user", "content": [block]}])


def test_reasoning_may_come_back_as_a_part_of_a_chat_message(agent):
    parts = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "text", "text": "Reef."}]
    prompts = set()
    for turn in {"content": parts}, {"content": "Reef.", "reasoning": "Hm."}:
        post(agent, CHAT, messages=[USER, {"role": "assistant", **turn}])
        prompts.add(last_prompt(agent))
    assert ["Hm." in prompt for prompt in prompts] == [True]


@pytest.mark.parametrize(
    ("path", "fields", "max_tokens", "open_ended"),
    [
        (CHAT, {}, None, True),
        (CHAT, {"max_tokens": 9}, 9, False),
        (MESSAGES, {"max_tokens": 32000}, None, True),
        (MESSAGES, {"max_tokens": 9}, 9, False),
        (RESPONSES, {}, None, True),
        (RESPONSES, {"max_output_tokens": 32000}, None, True),
        (COMPLETIONS, {"max_tokens": None}, 16, False),
    ],
)
def test_a_reply_that_may_take_all_the_room_is_open_ended(agent, path, fields, max_tokens, open_ended):
    post(agent, path, **fields)
    (generation,) = agent.backend.generations
    room = agent.backend.max_length - len(generation.prompt)
    assert (generation.sampling.max_tokens, generation.open_ended) == (max_tokens or room, open_ended)


def test_choices_share_one_prompt_and_one_grammar(agent, monkeypatch):
    seen, generate = [], agent.backend.generate
    monkeypatch.setattr(agent.backend, "generate", lambda each, read: seen.append(each) or generate(each, read))
    assert len(post(agent, CHAT, n=40, max_tokens=1, guided_regex="a+")["choices"]) == len(seen) == 40
    assert len({(id(each.prompt), id(each.sampling.grammar), each.sampling.grammar_id) for each in seen}) == 1
    post(agent, CHAT, max_tokens=1, guided_regex="a+")
    first, again = seen[0].sampling, seen[-1].sampling
    assert again.grammar is first.grammar and again.grammar_id != first.grammar_id  # checked once, but compiled apart


def test_every_api_takes_sampling_defaults_from_the_checkpoint(tmp_path):
    defaults = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.25}
    (case_folder(tmp_path, "json-calls") / "generation_config.json").write_text(json.dumps(defaults))
    with serve(tmp_path, 512) as server:
        for path in BODIES:
            post(server, path, top_p=1, **{"max_output_tokens" if path == RESPONSES else "max_tokens": 1})
        server.grpc.generate("A knot:", top_p=1, max_tokens=1)
        used = [{name: getattr(each.sampling, name) for name in defaults} for each in server.backend.generations]
    assert used == [defaults | {"top_p": 1}] * 5
