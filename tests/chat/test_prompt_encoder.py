"""A conversation's next turn tokenises only what is new, to the ids that the whole prompt has."""

import random
from array import array

import pytest

from baton.chat.conversation import Conversation, Message
from baton.chat.loading import load_model_text
from baton.chat.pipeline import Pipeline
from baton.chat.token_cache import TokenCache
from tests.chat.folders import TINY, sentencepiece_folder, smollm2

WORDS = ["a", "ab", " ", "  ", "\n", "12", "345", "é", "🙂", "北京", "<", ">", ".", "'s", "def f():"]
TURN_TEMPLATE = "{% for message in messages %}<turn> {{ message.content }}{{ eos_token }}{% endfor %}<turn>"
FOLDERS = {
    "smollm2": lambda folder: smollm2(),
    "deepseek": lambda folder: TINY,
    "sentencepiece": lambda folder: sentencepiece_folder(folder, chat_template=TURN_TEMPLATE),
}


def turn(rng, words):
    return [Message(role, "".join(rng.choices(WORDS, k=words))) for role in ("assistant", "user")]


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that reaches the tokenizers library."""
    lengths, encode = [], Pipeline.encode

    def counted(pipeline, text, **options):
        lengths.append(len(text))
        return encode(pipeline, text, **options)

    monkeypatch.setattr(Pipeline, "encode", counted)
    return lengths


@pytest.mark.parametrize("name", FOLDERS)
def test_a_growing_and_edited_conversation_has_the_ids_of_one_call(tmp_path, name):
    text, rng = load_model_text(FOLDERS[name](tmp_path)), random.Random(0)
    messages = [Message("user", "Go.")]
    for words in [*rng.choices([0, 3, 100, 400], k=12), 20_000, 3]:
        messages += turn(rng, words)
        if rng.random() < 0.3:
            rng.choice(messages).content += " a"
        rendered = text.chat_format.render(Conversation(messages))
        whole = text.tokenizer.pipeline.encode(text.chat_format.encoder.unshield(rendered))
        assert text.chat_format.encoder.encode(rendered).tolist() == whole


@pytest.mark.parametrize("name", FOLDERS)
def test_only_a_new_turn_is_tokenised_unless_the_salt_differs(tmp_path, encoded, name):
    chat_format, rng = load_model_text(FOLDERS[name](tmp_path)).chat_format, random.Random(0)
    messages = [Message("user", "Go."), *(message for _ in range(40) for message in turn(rng, 200))]

    def characters_tokenised(salt):
        encoded.clear()
        chat_format.encoder.encode(chat_format.render(Conversation(messages)), salt=salt)
        return sum(encoded)

    first = characters_tokenised("ours")
    messages += turn(rng, 200)
    assert 0 < characters_tokenised("ours") < first / 10
    assert characters_tokenised("theirs") > first


def test_the_cache_drops_what_was_used_longest_ago():
    cache, tokens = TokenCache(max_bytes=10_000), array("i", range(1000))
    for key in b"a", b"b":
        cache.put(key, tokens)
    cache.get(b"a")
    cache.put(b"c", tokens)
    assert [cache.get(key) for key in (b"a", b"b", b"c")] == [tokens, None, tokens]
