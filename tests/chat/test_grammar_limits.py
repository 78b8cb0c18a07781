"""What passes the router's check works on a worker."""

import asyncio
import json
import threading

import pytest

from baton.chat import grammar_check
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
    grammar, _ = asyncio.run(checker.grammar(ReplyForm(), nested_object(count), 512))
    tokens = follow(text, Sampling(max_tokens=99, grammar=grammar), reply, 512)
    assert text.tokenizer.decode(tokens[:-1]) == reply


def test_one_property_too_many_is_refused(checker):
    with pytest.raises(GrammarError, match=f"{MAX_PROPERTIES + 1} properties, and the limit is {MAX_PROPERTIES}"):
        asyncio.run(checker.grammar(ReplyForm(), nested_object(MAX_PROPERTIES + 1), 512))


def test_one_slow_check_holds_up_no_other_and_a_known_grammar_waits_for_none(checker, monkeypatch):
    ask, release = grammar_check._Child.ask, threading.Event()

    def ask_slowly(child, question, vocab_size):
        assert b"slow" not in question or release.wait(60)
        return ask(child, question, vocab_size)

    async def check(text):
        return await checker.grammar(ReplyForm(), Constraints(schema={"const": text}), 512)

    async def run():
        held, answers = [], []
        for text in ("slow", "also slow"):
            held.append(asyncio.create_task(check(text)))
            await asyncio.sleep(0)
            answers.append(await check("quick"))
            assert not any(each.done() for each in held)
        release.set()
        return answers, await asyncio.gather(*held)

    monkeypatch.setattr(grammar_check._Child, "ask", ask_slowly)
    (new, known), (first, second) = asyncio.run(run())
    assert new == known and "quick" in new[0] and "also" not in first[0] and "also slow" in second[0]
