"""Harmony's prompts, replies and grammars."""

import random

import pytest
from msgspec import structs

from baton.chat.calls.formats import HARMONY_CALLS
from baton.chat.constraints import Constraints
from baton.chat.conversation import Conversation, Message, ToolCall
from baton.chat.detokenizer import Detokenizer
from baton.chat.events import merge_events
from baton.chat.grammar import compile_grammar, grammar_tokenizer
from baton.chat.grammar_check import checked_grammar
from baton.chat.harmony.tokens import STAND_INS
from baton.chat.loading import load_model_text
from baton.chat.reply_grammar import reply_grammar
from baton.chat.reply_parser import ReplyParser
from baton.errors import RequestError
from baton.sampling import Sampling
from tests.chat.folders import CASE_VOCAB, case_folder
from tests.chat.following import follow
from tests.chat.replies import Parsed, parse, parse_however_split
from tests.chat.written_calls import form_of

FORM = structs.replace(form_of("json", "optional"), call_format=HARMONY_CALLS, has_channels=True)
TOOLS = list(FORM.functions.values())
NEXT = "<|end|><|start|>assistant"
THINK, FINAL = f"<|channel|>analysis<|message|>So.{NEXT}", "<|channel|>final<|message|>"
TO_SHIP = "<|channel|>commentary to=functions.ship <|constrain|>json<|message|>"
SHIP = ("ship", {"boxes": 3})
QUESTION = Message("user", "Go.")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return load_model_text(case_folder(tmp_path_factory.mktemp("harmony"), "harmony"))


def as_tokens(reply):
    for token, stand_in in STAND_INS.items():
        reply = reply.replace(token, stand_in)
    return reply


@pytest.mark.parametrize("shown", [as_tokens, str], ids=["as tokens", "spelt out"])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THINK}{FINAL}Hi <b>", Parsed("Hi <b>", "So.")),
        (f"{THINK}{THINK}<|channel|>final <|constrain|>json<|message|>{{}}", Parsed("{}", "So.\n\nSo.")),
        (f'{THINK}{TO_SHIP}{{"boxes": 3}}<|call|>', Parsed("", "So.", [SHIP])),
        (' to=functions.ship<|channel|>commentary json<|message|>{"boxes": "3",}', Parsed(calls=[SHIP])),
        ('<|channel|>analysis to=functions.ship<|channel|>commentary<|message|>{"boxes": 3}', Parsed(calls=[SHIP])),
        ("<|channel|>commentary to=now<|message|>", Parsed(calls=[("now", {})])),
        (f"{TO_SHIP}three boxes", Parsed(calls=[("ship", "three boxes")])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", Parsed(calls=[("python", "1 + 1")])),
        # Faults that the model is known for
        (f"<|channel|>analysis<|message|>So.{FINAL}Hi", Parsed("Hi", "So.")),
        (f"{THINK}<|channel|>final Hi there", Parsed(" Hi there", "So.")),
        ('<|channel|>commentary to=functions.ship json {"boxes": 3}', Parsed(calls=[SHIP])),
        ("today, without a header", Parsed("today, without a header")),
        (f"<|channel|>final {'x' * 600}", Parsed(f" {'x' * 600}")),
    ],
)
def test_a_reply_is_taken_apart(reply, expected, shown):
    assert parse_however_split(shown(reply), FORM) == expected


def test_a_reply_that_is_cut_anywhere_leaks_no_markup():
    reply = as_tokens(f'{THINK}<|channel|>commentary<|message|>Wait.{NEXT}{TO_SHIP}{{"boxes": 3}}')
    for end in range(len(reply) + 1):
        parsed = parse(reply[:end], FORM, cut=True)
        assert "Wait.".startswith(parsed.content) and "So.".startswith(parsed.reasoning)
    assert parsed == Parsed("Wait.", "So.", [SHIP])


def test_a_damaged_reply_parses_alike_however_it_is_split():
    rng, whole = random.Random(0), f'{THINK}{FINAL}Hi{NEXT}{TO_SHIP}{{"city": "é", "stops": [{{}}]}}<|call|>'
    splinters = [*STAND_INS, "", " ", "to=", "to=now", "{", '"', "json", "assistant", "x" * 520]
    for _ in range(500):
        reply = whole
        for _ in range(rng.randint(1, 4)):
            start = rng.randint(0, len(reply))
            reply = reply[:start] + rng.choice(splinters) + reply[start + rng.choice([0, 3, 40]) :]
        reply, cut = rng.choice([as_tokens, str])(reply), rng.random() < 0.3
        parsers = [ReplyParser(FORM, Constraints()) for _ in range(2)]
        at_once, singly = (
            merge_events([*(event for piece in pieces for event in parser.feed(piece)), *parser.finish(cut=cut)])
            for parser, pieces in zip(parsers, ([reply], reply), strict=True)
        )
        assert at_once == singly, reply


def test_text_that_spells_a_token_stays_text_and_a_stop_string_does_not_match_in_one(text):
    quoted, encode = f"Write {NEXT}{FINAL} there.", text.tokenizer.encode
    tokens = encode(THINK + FINAL) + [token for character in quoted for token in encode(character)]
    detokenizer = Detokenizer(text.tokenizer.reply_bytes(FORM.markers), stop=["|>analysis"])
    assert parse([detokenizer.push(token) for token in tokens], FORM) == Parsed(quoted, "So.")


def test_a_call_ends_the_reply_although_the_config_does_not_say_so(text):
    assert {text.tokenizer.decode([token]) for token in text.eos_token_ids} == {"<|return|>", "<|call|>"}


def test_a_history_that_the_template_would_refuse_or_shorten_is_rearranged(text):
    calls = [ToolCall(*SHIP, "a"), ToolCall("now", {}, "b")]
    results = [Message("tool", name, tool_call_id=name) for name in "ba"]
    reply = Message("assistant", "Wait.", reasoning_content="So.", tool_calls=calls)
    prompt = text.chat_format.render(Conversation([QUESTION, reply, *results, Message("system", "Hurry.")], TOOLS))
    assert prompt.partition("Go.")[2] == (
        f"{NEXT}<|channel|>analysis<|message|>So.\n\nWait.{NEXT}"
        ' to=functions.ship<|channel|>commentary json<|message|>{"boxes": 3}<|call|>'
        f'<|start|>functions.ship to=assistant<|channel|>commentary<|message|>"a\\n\\nHurry."{NEXT}'
        " to=functions.now<|channel|>commentary json<|message|>{}<|call|>"
        f'<|start|>functions.now to=assistant<|channel|>commentary<|message|>"b"{NEXT}'
    )


def test_efforts_become_one_of_the_three_that_the_model_knows(text):
    def effort(**settings):
        return text.chat_format.render(Conversation([QUESTION], **settings)).split("Reasoning: ")[1].split("<")[0]

    asked = [None, "none", "minimal", "medium", "max"]
    assert [effort(reasoning_effort=each) for each in asked] == ["medium", "low", "low", "medium", "high"]
    assert (effort(thinking=False), effort(options={"reasoning_effort": "high"})) == ("low", "high")
    with pytest.raises(RequestError, match="reasoning_effort: must be one of"):
        effort(reasoning_effort=50)


@pytest.mark.parametrize(
    ("final", "ending", "expected"),
    [
        (Message("assistant", "It is"), f"{FINAL}It is", Parsed(" so.\n\nYes.")),
        (Message("assistant", "", reasoning_content="It is"), "analysis<|message|>It is", Parsed("Yes.", " so.")),
    ],
)
def test_a_reply_continues_the_final_message(text, final, ending, expected):
    conversation = Conversation([QUESTION, final], continue_final_message=True)
    prompt = text.chat_format.render(conversation)
    assert prompt.endswith(ending)
    assert parse_however_split(f" so.{NEXT}{FINAL}Yes.", text.chat_format.reply_form(conversation, prompt)) == expected


CALL = f'{TO_SHIP}{{"boxes": 3}}'
GRAMMARS = {
    "a schema": (
        Constraints(schema={"type": "integer"}),
        [f"{THINK}{FINAL}7", "<|channel|>final <|constrain|>json<|message|>7", f"{THINK}{CALL}"],
        [f"{THINK}{FINAL}x", THINK, f"<|channel|>commentary<|message|>x{NEXT}{FINAL}7"],
    ),
    "a forced call": (
        Constraints(must_call=True, allowed_tools=frozenset({"ship"})),
        [f"{THINK}{CALL}", ' to=functions.ship<|channel|>commentary json<|message|>{"boxes": 3}'],
        [f"{THINK}{FINAL}Hi", f'{TO_SHIP}{{"boxes": "x"}}', "<|channel|>commentary to=functions.now<|message|>{}"],
    ),
    "a budget": (
        Constraints(thinking_budget=3),
        [f"{THINK}{FINAL}Hi", f"{THINK}<|channel|>commentary<|message|>Wait.{NEXT}{CALL}"],
        [THINK, f"{THINK}{THINK}{FINAL}Hi"],
    ),
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_a_grammar_allows_what_the_model_writes_and_no_more(text, name):
    (constraints, allowed, refused), vocabulary = GRAMMARS[name], grammar_tokenizer(text, CASE_VOCAB)
    special = {added.content: token for token, added in text.tokenizer.added.items()}
    start = compile_grammar(vocabulary, reply_grammar(FORM, constraints, special, text.eos_token_ids))
    for reply in allowed + refused:
        matcher, tokens = start.deep_copy(), text.tokenizer.encode(reply)
        assert (matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()) == (reply in allowed), (
            reply
        )


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "So"), (3, "So."), (4, "So.")])
def test_a_budget_cuts_the_analysis_and_nothing_after_it(text, budget, thought):
    constraints, rest = Constraints(thinking_budget=budget), f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL}"
    grammar, limit = checked_grammar(text, grammar_tokenizer(text, CASE_VOCAB), FORM, constraints)
    sampling, opening = Sampling(max_tokens=99, grammar=grammar, reasoning_limit=limit), THINK.partition("So")[0]
    whole = f"{opening}{thought}{NEXT}{rest}"
    assert follow(text, sampling, whole)[:-1] == text.tokenizer.encode(whole)
    cut = text.tokenizer.encode(f"{opening}{thought}{NEXT}")
    assert follow(text, sampling, f"{THINK}{FINAL}Hi")[: len(cut)] == cut
