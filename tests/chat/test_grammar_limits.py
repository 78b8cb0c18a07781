"""What passes the router's check works on a worker."""

import json

import pytest

from baton.chat.constraints import Constraints
from baton.chat.conversation import ReplyForm
from baton.chat.grammar_check import GrammarChecker
from baton.chat.lark import MAX_PROPERTIES, GrammarError
from baton.chat.loading import load_model_text
from baton.sampling import Sampling
from tests.chat.folders import TINY
from tests.chat.following import follow


@pytest.fixture(scope="module")
def checker():
    checker = GrammarChecker(TINY)
    yield checker
    checker.close()


def nested_object(count):
    """The large object is out of sight of the first mask."""
    inner = {"type": "object", "properties": {f"p{rank}": {"type": "integer"} for rank in range(count - 1)}}
    return Constraints(schema={"type": "object", "properties": {"inner": inner}})


@pytest.mark.parametrize("count", [700, 3000, pytest.param(MAX_PROPERTIES, marks=pytest.mark.thorough)])
def test_thousands_of_optional_properties_are_followed_to_the_end(checker, count):
    text, reply = load_model_text(TINY), json.dumps({"inner": {"p1": 1, f"p{count - 2}": 2}})
    grammar, _ = checker.grammar(ReplyForm(), nested_object(count), 512)
    tokens = follow(text, Sampling(max_tokens=99, grammar=grammar), reply, 512)
    assert text.tokenizer.decode(tokens[:-1]) == reply


def test_one_property_too_many_is_refused(checker):
    with pytest.raises(GrammarError, match=f"{MAX_PROPERTIES + 1} properties, and the limit is {MAX_PROPERTIES}"):
        checker.grammar(ReplyForm(), nested_object(MAX_PROPERTIES + 1), 512)
