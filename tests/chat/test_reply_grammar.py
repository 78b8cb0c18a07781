import json
import random
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from baton.chat.constraints import Constraints
from baton.chat.conversation import Conversation, Message, ToolCall
from baton.chat.grammar import compile_grammar, grammar_tokenizer
from baton.chat.lark import GrammarError
from baton.chat.loading import load_model_text
from baton.chat.reply_grammar import reply_grammar
from tests.chat.folders import GLM_CALL, JSON_CALL, XML_CALL, deepseek_folder, tool_folder
from tests.chat.replies import parse

EOS, VOCAB = 1, 544
TAGS = ["<tool_call>", "</tool_call>"]
ARGUMENT_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    floor: int = Field(ge=0, le=9)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    note: str
    size: Literal["s", "small", "7"]
    code: str = Field(pattern="^[a-c]{2}$")
    count: int | None = Field(None, ge=1, le=3)
    places: list[Place] = Field([], max_length=2)


TOOLS = [{"name": "order", "parameters": Order.model_json_schema()}, {"name": "or"}]
ORDER = ToolCall("order", {"note": "a <b>\n</c", "size": "small", "code": "ab", "places": [{"floor": 1}]})
STRICT = frozenset({"order"})


def special_dsml(folder):
    deepseek_folder(folder, "v4")
    path = folder / "tokenizer.json"
    content = json.loads(path.read_text())
    for added in content["added_tokens"]:
        added["special"] = True
    path.write_text(json.dumps(content))
    return folder


FOLDERS = {
    "v4.1": lambda folder: deepseek_folder(folder, "v4.1"),
    "special dsml": special_dsml,
    "json as text": lambda folder: tool_folder(folder, JSON_CALL),
    "json": lambda folder: tool_folder(folder, JSON_CALL, added=TAGS, special=True),
    "xml": lambda folder: tool_folder(folder, XML_CALL, added=TAGS),
    "glm": lambda folder: tool_folder(folder, GLM_CALL, added=TAGS + ARGUMENT_TAGS, special=True),
    "glm as text": lambda folder: tool_folder(folder, GLM_CALL),
}


class Model:
    def __init__(self, folder):
        self.text = load_model_text(folder)
        self.vocabulary = grammar_tokenizer(self.text, VOCAB)
        added = self.text.tokenizer.added.items()
        self.special = {each.content: token for token, each in added if self.vocabulary.is_special_token(token)}

    def constrain(self, constraints, tools=TOOLS, thinking=False):
        conversation = Conversation([Message("user", "a")], tools, options={"enable_thinking": thinking})
        self.form = self.text.chat_format.reply_form(conversation, self.text.chat_format.render(conversation))
        self.constraints = constraints
        self.matcher = compile_grammar(self.vocabulary, reply_grammar(self.form, constraints, self.special, [EOS]))

    def written(self, *calls):
        """The calls as the model was trained to write them."""
        rendered = self.text.chat_format.render(Conversation([Message("assistant", "@", tool_calls=list(calls))]))
        return rendered.partition("@")[2].partition("<｜end")[0].lstrip()

    def allows(self, reply):
        matcher, tokens = self.matcher.deep_copy(), self.text.tokenizer.encode(reply)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def babble(self, rng, likes):
        """A reply of random allowed tokens, and often of the pieces in `likes`, so that free text ends."""
        matcher, tokens = self.matcher.deep_copy(), []
        liked = [self.text.tokenizer.encode(piece) for piece in likes]
        while EOS not in tokens and not matcher.is_stopped():
            step = rng.choice([[EOS], *liked])
            if matcher.validate_tokens(step) < len(step):
                step = [int(rng.choice(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))))]
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step
            assert len(tokens) < 5000
        assert not matcher.is_error()
        text = b"".join(self.text.tokenizer.reply_bytes(self.form.markers)[token] for token in tokens).decode()
        return parse([text], self.form, constraints=self.constraints)


@pytest.fixture(scope="module", params=FOLDERS)
def model(request, tmp_path_factory):
    return Model(FOLDERS[request.param](tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("thinking", [False, True])
def test_whatever_a_forced_call_s_grammar_allows_is_a_valid_call(model, thinking):
    model.constrain(Constraints(must_call=True, strict_tools=STRICT), thinking=thinking)
    endings = [
        "</think>",
        "\n</parameter>",
        "</｜DSML｜ parameter>",
        "</｜DSML｜",
        '"',
        "}",
        "｜DSML｜",
        "</arg_value>",
    ]
    rng, names = random.Random(0), set()
    for _ in range(15):
        parsed = model.babble(rng, endings)
        assert parsed.calls
        assert parsed.content == ""
        for name, arguments in parsed.calls:
            names.add(name)
            assert Order.model_validate(arguments) if name == "order" else arguments == {}
    assert names == {"order", "or"}


def test_the_grammar_allows_calls_as_the_model_learnt_to_write_them(model):
    other = ToolCall("or", {})
    model.constrain(Constraints(must_call=True), thinking=True)
    assert model.allows(f"Let me <see>.\n</think>\n\n{model.written(ORDER, other)}")
    assert not model.allows("So.</think>No.")
    assert not model.allows(f"</think>{model.written(ToolCall('order', {'note': 'a'}))}")
    model.constrain(Constraints(must_call=True, allowed_tools=frozenset({"or"}), one_call=True))
    assert [model.allows(model.written(*calls)) for calls in ([other], [ORDER], [other, other])] == [True, False, False]


def test_an_unforced_call_may_follow_text_or_not_come(model):
    model.constrain(Constraints(one_call=True))
    assert model.allows("No <need>.")
    assert model.allows(f"Wait <a>.\n\n{model.written(ORDER)}")
    assert not model.allows(f"Wait.\n\n{model.written(ORDER, ORDER)}")
    assert not model.allows(model.written(ToolCall("unknown", {})))


def test_a_schema_lets_reasoning_and_calls_through(model):
    model.constrain(Constraints(schema=Place.model_json_schema()), thinking=True)
    assert model.allows('{"floor": "x"}?</think>{"floor": 3}')
    assert model.allows(f"</think>\n\n{model.written(ORDER)}")
    assert not model.allows('{"floor": 3}')
    assert not model.allows('</think>{"floor": 10}')
    model.constrain(Constraints(schema=Place.model_json_schema()), tools=[], thinking=True)
    rng = random.Random(0)
    for _ in range(10):
        assert Place.model_validate_json(model.babble(rng, ["</think>", "</thin", "k>"]).content)


def test_a_template_that_leaves_thinking_to_the_model(tmp_path):
    model = Model(tool_folder(tmp_path, JSON_CALL))
    model.constrain(Constraints(schema={"type": "object"}), tools=[], thinking=None)
    assert [model.allows(reply) for reply in ("<think>\nSo.\n</think>\n\n{}", "{}", "So.{}")] == [True, True, False]
    assert not model.allows("\n\n{}")  # nothing would take these newlines out of the content


@pytest.mark.parametrize(
    "model",
    [pytest.param(name, marks=[pytest.mark.thorough] * (name not in ("v4.1", "json", "glm"))) for name in FOLDERS],
    indirect=True,
)
def test_references_that_multiply_are_given_up_on(model):
    shared = {"type": "object", "anyOf": [{"$ref": "#/$defs/shared"}] * 500}
    parameters = {"properties": {f"p{rank}": shared for rank in range(90)}, "$defs": {"shared": shared}}
    with pytest.raises(GrammarError, match="over the limit"):
        model.constrain(Constraints(must_call=True), [{"name": "f", "parameters": parameters}])


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(model):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}]
    model.constrain(Constraints(must_call=True, strict_tools=frozenset("f")), tools)
    assert "uniqueItems" in model.matcher.get_error().partition("\n")[0]
    model.constrain(Constraints(must_call=True), tools)
    assert model.allows(model.written(ToolCall("f", {"a": [1, 1]})))
    model.constrain(Constraints(must_call=True), [{"name": "f", "parameters": {"type": "object"}}])
    assert model.allows(model.written(ToolCall("f", {"any": "thing", "n": 1})))
