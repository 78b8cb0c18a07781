"""vLLM's options for a reply, through every API and in every kind of format."""

import pytest

from tests.api.agents import last_prompt, will_say
from tests.api.chat_apis import ask, every_api

pytestmark = every_api

USER = {"role": "user", "content": "Name a knot."}
# What each format's model writes to begin its reasoning, and to end it.
TAGS = {
    "json-calls": ("<think>\n", "\n</think>\n\n"),
    "xml-calls": ("", "\n</think>\n\n"),
    "deepseek-v4": ("", "</think>"),
}


@pytest.mark.parametrize("name", TAGS)
@pytest.mark.parametrize("budget", [0, 6, 100])
def test_a_thinking_budget_ends_the_reasoning_and_leaves_the_answer(case_server, api, name, budget):
    server, (opening, closing), thought = case_server(name), TAGS[name], "Hitches_or_bends?"
    will_say(server, f"{opening}{thought}{closing}reef")
    body = {"messages": [USER], "thinking_token_budget": budget, "guided_choice": ["reef", "reefer"]}
    answer = ask(server, api, body, stream=True)
    allowed = max(budget - opening.count("\n"), 0)
    assert ("".join(answer.reasoning), "".join(answer.content)) == (thought[:allowed], "reef")


def test_a_thinking_budget_can_end_inside_a_character(case_server, api):
    server = case_server("deepseek-v4")
    will_say(server, "結び目</think>Any knot: 結")
    answer = ask(server, api, {"messages": [USER], "thinking_token_budget": 4}, stream=True)
    assert "".join(answer.reasoning) == "結\ufffd"


@pytest.mark.parametrize("output", ["\n\nreef", "<think>\nSo.\n</think>\n\nreef"])
def test_constrained_content_has_no_padding_whether_or_not_the_model_thinks(agent, api, output):
    will_say(agent, output)
    assert "".join(ask(agent, api, {"messages": [USER], "guided_choice": ["reef"]}, stream=False).content) == "reef"


@pytest.mark.parametrize("name", [*TAGS, "llama3", "plain-roles"])
def test_a_final_message_is_continued_from_its_last_character(case_server, api, name):
    server = case_server(name)
    will_say(server, "reef")
    body = {"messages": [USER, {"role": "assistant", "content": "It is the "}], "continue_final_message": True}
    answer = ask(server, api, body, stream=False)
    assert last_prompt(server).endswith("It is the ")
    assert (answer.reasoning, answer.content) == ([], ["reef"])
