"""Histories that a template would refuse, or lose words from, are rearranged."""

import pytest

from baton.chat.conversation import Conversation, Message, ToolCall
from baton.chat.loading import load_model_text
from tests.chat.folders import case_folder, deepseek_folder, small_folder

ALTERNATING = """{% for message in messages %}
{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles must alternate.') }}{% endif %}
[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"""
FOLDERS = {
    **{name: lambda folder, name=name: case_folder(folder, name) for name in ("json-calls", "xml-calls", "llama3")},
    **{name: lambda folder, name=name: deepseek_folder(folder, name) for name in ("v3.2", "v4", "v4.1")},
}
CALLS = [ToolCall("f", {"word": "@4"}, "a"), ToolCall("f", {"word": "@5"}, "b")]
HISTORY = [
    Message("system", "@1"),
    Message("developer", "@2"),
    Message("user", "@3"),
    Message("assistant", "", tool_calls=CALLS),
    Message("system", "@6"),
    Message("tool", "@7", tool_call_id="a"),
    Message("tool", "@8", tool_call_id="b"),
]


def render(folder, messages, **options):
    chat_format = load_model_text(folder).chat_format
    return chat_format.encoder.unshield(chat_format.render(Conversation(messages, **options)))


@pytest.mark.parametrize("name", FOLDERS)
def test_every_word_is_kept_and_the_next_prompt_extends_the_last(tmp_path, name):
    folder = FOLDERS[name](tmp_path)
    # V3.2 drops earlier reasoning at each new question, so its prefix lasts only without thinking.
    options = {"tools": [{"name": "f"}], "add_generation_prompt": False, "thinking": name != "v3.2"}
    prompt = render(folder, HISTORY, **options)
    assert [prompt.count(f"@{rank}") for rank in range(1, 9)] == [1] * 8
    order = "1 2 3 4 7 5 8 6" if name == "llama3" else "1 2 3 4 5 7 8 6"
    assert sorted(order.split(), key=lambda rank: prompt.index(f"@{rank}")) == order.split()
    later = [Message("assistant", "@9"), Message("system", "@10"), Message("user", "@11")]
    assert render(folder, HISTORY + later, **options).startswith(prompt)


def test_a_template_whose_roles_must_alternate(tmp_path):
    roles = "system", "user", "user", "assistant", "assistant", "system", "user"
    messages = [Message(role, str(rank)) for rank, role in enumerate(roles)]
    prompt = render(small_folder(tmp_path, chat_template=ALTERNATING), messages)
    assert prompt == "[user]0\n\n1\n\n2[assistant]3\n\n4[user]5\n\n6[assistant]"


def test_reasoning_that_comes_back_in_tags_is_reasoning(tmp_path):
    def prompt(reply):
        messages = [Message("user", "a"), reply, Message("user", "b")]
        return render(deepseek_folder(tmp_path, "v4"), messages, tools=[{"name": "f"}])

    apart = Message("assistant", "Yes.", reasoning_content="So.")
    assert prompt(Message("assistant", "<think>\nSo.\n</think>\n\nYes.")) == prompt(apart)
