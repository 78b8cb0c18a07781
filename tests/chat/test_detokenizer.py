import random

from baton.chat.detokenizer import Detokenizer
from baton.chat.loading import load_model_text
from tests.chat.folders import TINY, sentencepiece_folder


def pieces(bytes_of, tokens, stop=()):
    detokenizer, released = Detokenizer(bytes_of, stop), []
    for token in tokens:
        released.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*released, detokenizer.flush()]


def test_any_tokens_decode_as_the_tokenizer_decodes_them_at_once():
    tokenizer, rng = load_model_text(TINY).tokenizer, random.Random(0)
    hidden = {token for token, added in tokenizer.added.items() if added.special}
    for _ in range(500):
        tokens = rng.choices(range(520), k=12)  # bytes in invalid orders, special tokens, and ids beyond the table
        assert "".join(pieces(tokenizer.reply_bytes(), tokens)) == tokenizer.decode(
            [t for t in tokens if t not in hidden]
        )


def test_a_character_is_withheld_until_whole_and_a_leading_space_is_kept(tmp_path):
    tokenizer = load_model_text(sentencepiece_folder(tmp_path)).tokenizer
    tokens = tokenizer.encode("ab🙂 a")
    assert pieces(tokenizer.reply_bytes(), tokens) == ["", " ab", "", "", "", "🙂", " a", ""]


def test_stop_strings_cut_where_a_search_of_the_whole_text_does():
    rng = random.Random(0)
    words = ["a", "b", "c", "ab", "bca", ""]
    bytes_of = {token: word.encode() for token, word in enumerate(words)}
    stopped = 0
    for _ in range(2000):
        tokens = rng.choices(range(len(words)), k=8)
        stop = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        expected = ""
        for token in tokens:
            expected += words[token]
            if hits := [expected.index(text) for text in stop if text in expected]:
                expected = expected[: min(hits)]
                stopped += 1
                break
        assert "".join(pieces(bytes_of, tokens, stop)) == expected
    assert 500 < stopped < 1500


def test_only_a_possible_stop_string_is_withheld():
    bytes_of = dict(enumerate([b"x E", b"N", b"y", b"E"]))
    assert pieces(bytes_of, [0, 1, 2, 3], ["END"]) == ["x ", "", "ENy", "", "E"]
