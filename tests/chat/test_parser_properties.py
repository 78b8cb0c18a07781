"""Properties of the reply parser, on seeded random replies."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.chat.calls.loose_json import repair
from baton.chat.constraints import Constraints
from tests.chat.replies import Parsed, parse
from tests.chat.written_calls import FORMATS, form_of, write

quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)
texts = st.text(st.characters(codec="utf-8") | st.sampled_from("<>/\"'\\\n{}[]`"), max_size=60)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(scalars, lambda each: st.lists(each) | st.dictionaries(texts, each), max_leaves=8)
shipments = st.fixed_dictionaries(
    {}, optional={"city": texts, "boxes": st.integers(), "stops": st.lists(values, max_size=3)}
)
CONSTRAINTS = [Constraints()] * 3 + [Constraints(one_call=True), Constraints(regex=".*")]


def split(rng, reply):
    cuts = sorted(rng.choices(range(len(reply) + 1), k=rng.choice([1, 10, len(reply)])))
    return [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def without_llamas_tag(text):
    while "<|python_tag|>" in text:  # taking one out can join the halves of another
        text = text.replace("<|python_tag|>", "")
    return text


@quick
@given(values)
def test_valid_json_is_rewritten_to_the_same_value(value):
    for layout in {}, {"indent": 1, "ensure_ascii": False}:
        assert repr(json.loads(repair(json.dumps(value, **layout)))) == repr(value)


@quick
@given(st.lists(shipments, min_size=1, max_size=3), st.integers(0, 99))
def test_what_a_format_writes_is_read_back(arguments, seed):
    calls = [("ship", each) for each in arguments]
    for name in FORMATS:
        assert parse(split(random.Random(seed), write(name, *calls)), form_of(name)) == Parsed(calls=calls)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.thorough)])
def test_a_damaged_reply_parses_alike_however_it_is_split_and_loses_no_prose(name, rounds):
    rng, call_format = random.Random(0), FORMATS[name]
    elements, calls = (
        call_format.elements,
        write(name, ("ship", {"city": "é\\", "boxes": 1, "stops": [{}]}), ("now", {})),
    )
    splinters = [
        *(
            "",
            "<",
            "\n",
            "\n\n",
            " " * 5,
            "`",
            "```",
            "```json",
            '"',
            "\\",
            "\\ud83d",
            "{",
            "}",
            ",",
            "[",
            "x" * 50,
            calls,
        ),
        *("<think>", "</think>", '{"name": "now", "arguments": ', elements.call_tag("ship"), elements.call_end[0]),
        *(elements.parameter_tag("note", True), elements.parameter_tag("arguments", False), elements.parameter_end[0]),
        *(call_format.opening[0], *call_format.closing[:1]),
    ]
    outcomes = set()
    for _ in range(rounds):
        reply = f"{rng.choice(['', 'a', 'a</think>'])}\n{calls}\n{rng.choice(['', 'b'])}"
        for _ in range(rng.randint(1, 4)):
            start = rng.randint(0, len(reply))
            reply = reply[:start] + rng.choice(splinters) + reply[start + rng.choice([0, 0, 3, 40, 999]) :]
        form = form_of(name, rng.choice(["none", "none", "open", "optional"]), padded=rng.random() < 0.5)
        options = {"cut": rng.random() < 0.3, "constraints": rng.choice(CONSTRAINTS)}
        whole = parse([reply], form, **options)
        assert parse(split(rng, reply), form, **options).events == whole.events, reply
        if form.reasoning == "none" and not whole.calls and not options["cut"]:
            assert without_llamas_tag(whole.content) == without_llamas_tag(reply)
            outcomes.add("prose")
        outcomes |= {type(arguments) for _, arguments in whole.calls}
    assert outcomes == {"prose", dict, str}
