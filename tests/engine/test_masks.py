"""A step's masks, against those of a matcher that has seen only the one reply."""

import random
import shutil
import weakref

import numpy as np
import pytest
from llguidance import LLMatcher

from baton.cache.spec import CacheSpec
from baton.chat import grammar
from baton.chat.loading import load_model_text
from baton.engine.sampling.grammar_compiler import GrammarCompiler
from baton.engine.sampling.masks import Constrained, Masker
from baton.engine.scheduler.sequence import Sequence
from baton.messages import Job
from baton.sampling import ReasoningLimit, Sampling
from tests.chat.folders import TINY

TEXT = load_model_text(TINY)
(EOS,) = TEXT.eos_token_ids
VOCAB, DRAFTS = 512, 3
RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 35}, "age": {"type": "integer"}}}
GRAMMARS = [
    LLMatcher.grammar_from_json_schema({"type": "array", "items": RECORD, "minItems": 3}),
    'start: ("(" /[a-z]+/ ")" | "[" /[a-z]+/ "]")+',  # the same lexeme at the same row, with different ends
    "start: word /[0-9]+/\nword[max_tokens=4]: /[a-z ]+/",
    "start: /[a-z]{3}/",
]


@pytest.fixture
def compiler():
    return GrammarCompiler(TINY, VOCAB)


def start(compiler, text, grammar_id, **more):
    sampling = Sampling(max_tokens=9999, stop_token_ids=(EOS,), grammar=text, grammar_id=grammar_id, **more)
    sequence = Sequence(CacheSpec(16, ()), 0, Job([7, 8], 2, sampling))
    sequence.grammar = compiler.compile(sampling)
    return sequence


def allowed_by(bits):
    return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little")).tolist()


def test_masks_equal_a_fresh_matchers_at_every_draft_that_can_be_accepted(compiler):
    chance, masker = random.Random(0), Masker(8 * (1 + DRAFTS), VOCAB, threads=3)
    plain = grammar.grammar_tokenizer(TEXT, VOCAB).with_slices([])
    references = {text: LLMatcher(plain, text) for text in GRAMMARS}
    sequences, depths = [start(compiler, text, number % 3) for number, text in enumerate(GRAMMARS * 2)], set()
    for _ in range(40):
        step, expected, kept = [], {}, []
        for number, sequence in enumerate(sequences):
            first, tokens = number * (1 + DRAFTS), []
            matcher = references[sequence.job.sampling.grammar].deep_copy()
            matcher.consume_tokens(sequence.tokens[2:])
            while len(tokens) <= DRAFTS and EOS not in tokens:
                allowed = expected[first + len(tokens)] = np.flatnonzero(list(matcher.compute_logit_bias())).tolist()
                tokens.append(chance.choice(allowed) if chance.random() < 0.8 else chance.randrange(VOCAB))
                if tokens[-1] not in allowed:
                    break
                matcher.consume_token(tokens[-1])
            step.append(Constrained(sequence, first, [*tokens, 9, 9][:DRAFTS]))
            kept.append([*tokens[:-1], chance.choice(allowed)][: chance.randint(1, DRAFTS + 1)])
            depths.add(len(tokens))
        masks = masker.compute(step)
        assert not masks.errors
        assert dict(zip(masks.outputs, map(allowed_by, masks.bits), strict=True)) == expected
        for number, (sequence, tokens) in enumerate(zip(sequences, kept, strict=True)):
            sequence.tokens += tokens
            if EOS in tokens:
                sequences[number] = start(compiler, sequence.job.sampling.grammar, number)
    assert depths == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("reply", "drafts", "forced"),
    [
        ("a", "bcd", [False, False, True]),
        ("a", "b.de", [False, False, False, False, False]),
        ("abc", ".d", [True, False, False]),
        ("a.cde", "f", [False, False]),
        ("ab(c", ").d", [False, True, False, False]),  # not until the grammar allows it
    ],
)
def test_a_limit_forces_its_token_once_also_among_drafts(compiler, reply, drafts, forced):
    reply, drafts, (stop,) = ([TEXT.tokenizer.encode(each)[-1] for each in text] for text in (reply, drafts, "."))
    sequence = start(compiler, r"start: /([a-z.]|\([a-z]*\))*/", 0, reasoning_limit=ReasoningLimit(3, stop))
    sequence.tokens += reply
    masks = Masker(5, VOCAB, threads=1).compute([Constrained(sequence, 0, drafts)])
    assert [allowed_by(bits) == [stop] for bits in masks.bits] == forced


def test_long_forced_text_is_tokenised_a_piece_at_a_time_and_alike(compiler):
    text = "".join(random.Random(0).choices(["the ", "cat", "é", "日本", "🙂", ", "], k=1500))
    sequence, masker = start(compiler, f'start: "{text}"', 0), Masker(1, VOCAB, threads=1)
    assert len(sequence.grammar.result().deep_copy().compute_ff_tokens()) <= 1024 < len(text)
    while sequence.tokens[-1] != EOS:
        masks = masker.compute([Constrained(sequence, 0, [])])
        assert not masks.errors
        sequence.tokens.append(max(allowed_by(masks.bits[0]), key=lambda token: len(TEXT.tokenizer.bytes_of[token])))
    assert sequence.tokens[2:-1] == TEXT.tokenizer.encode(text, add_special_tokens=False)


def test_a_reply_that_fills_its_lexer_fails_alone(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_LEXER_STATES", 3000)
    counted, masker, letter = "start: /[a-z]{0,100000}/", Masker(2, VOCAB, threads=2), TEXT.tokenizer.encode("a")[-1]
    long, beside = start(compiler, counted, 1), start(compiler, counted, 2)
    while not (errors := masker.compute([Constrained(long, 0, []), Constrained(beside, 1, [])]).errors):
        long.tokens += [letter] * 10
        assert len(long.tokens) < 4000
    assert list(errors) == [long] and "too many states" in errors[long][1]
    beside.tokens.append(letter)
    masks = masker.compute([Constrained(beside, 0, []), Constrained(start(compiler, counted, 3), 1, [])])
    assert not masks.errors and all(letter in allowed_by(bits) for bits in masks.bits)


def test_choices_share_a_compiled_grammar_until_the_last_has_ended(compiler):
    masker, choices = Masker(1, VOCAB, threads=1), [start(compiler, 'start: "ab"', 5) for _ in range(2)]
    assert choices[0].grammar is choices[1].grammar
    masker.compute([Constrained(choices[0], 0, [])])
    compiled = weakref.ref(choices[0].grammar)
    compiler._threads.shutdown()  # its threads have then let go too
    del choices
    assert compiled() is None


def test_the_vocabulary_is_prepared_before_any_request_and_need_not_exist(tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    early = GrammarCompiler(tmp_path, VOCAB)
    (tmp_path / "tokenizer.json").unlink()
    served, refused = (start(each, 'start: "a"', 0) for each in (early, GrammarCompiler(tmp_path, VOCAB)))
    masks = Masker(2, VOCAB, threads=1).compute([Constrained(served, 0, []), Constrained(refused, 1, [])])
    assert (masks.outputs, list(masks.errors)) == ([0], [refused]) and "no tokenizer" in masks.errors[refused][1]
