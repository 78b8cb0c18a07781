import json

import pytest
import tokenizers

from baton.chat.conversation import Conversation, Message
from baton.chat.loading import load_model_text, tokenizer_digest
from baton.errors import CheckpointError
from tests.chat.folders import TINY, small_folder

HELLO = Conversation([Message("user", "hello")])


def test_end_of_sequence_ids_come_from_every_file(tmp_path):
    small_folder(tmp_path, eos_token={"content": "<｜▁pad▁｜>"})
    (tmp_path / "config.json").write_text('{"eos_token_id": 7, "text_config": {"eos_token_id": [8]}}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 10]}')
    assert load_model_text(tmp_path).eos_token_ids == {2, 7, 8, 9, 10}


def test_the_template_file_wins_and_may_have_a_byte_order_mark_and_crlf(tmp_path):
    small_folder(tmp_path, chat_template=[{"name": "rag", "template": "?"}, {"name": "default", "template": "old"}])
    assert load_model_text(tmp_path).chat_format.render(HELLO) == "old"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfnew\r\n{{ messages[0].content }}\r\n")
    for name in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + (tmp_path / name).read_bytes())
    assert load_model_text(tmp_path).chat_format.render(HELLO) == "new\nhello"


def test_a_token_declared_only_in_the_settings_is_known(tmp_path):
    small_folder(tmp_path, added_tokens_decoder={"512": {"content": "<late>", "special": True}}, eos_token="<late>")
    text = load_model_text(tmp_path)
    assert text.tokenizer.encode("<late>") == [512]
    assert text.eos_token_ids == {512}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "{}"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1"),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", json.dumps({"chat_template": "{% if %}"})),
        ("tokenizer_config.json", json.dumps({"chat_template": 5})),
        ("tokenizer_config.json", json.dumps({"added_tokens_decoder": {"600": 1}})),
        ("generation_config.json", '{"eos_token_id": "end"}'),
        ("chat_template.jinja", "{{ messages | no_such_filter }}"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content):
    (small_folder(tmp_path) / name).write_text(content)
    with pytest.raises(CheckpointError, match=name):
        load_model_text(tmp_path)


def digest_after(folder, change):
    spec = json.loads((TINY / "tokenizer.json").read_text())
    change(spec)
    (small_folder(folder) / "tokenizer.json").write_text(json.dumps(spec, indent=1, sort_keys=True), "utf-8-sig")
    return tokenizer_digest(folder)


def test_the_digest_does_not_depend_on_how_the_file_was_saved(tmp_path):
    def merges_as_strings(spec):
        spec["model"]["merges"] = [" ".join(merge) for merge in spec["model"]["merges"]]

    assert digest_after(tmp_path, merges_as_strings) == tokenizer_digest(TINY)
    tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json")).save(str(tmp_path / "tokenizer.json"))
    assert tokenizer_digest(tmp_path) == tokenizer_digest(TINY)


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec["model"]["vocab"].update(q=spec["model"]["vocab"]["z"], z=spec["model"]["vocab"]["q"]),
        lambda spec: spec["model"]["merges"].pop(),
        lambda spec: spec["added_tokens"][-1].update(content="<other>"),
        lambda spec: spec.update(normalizer={"type": "NFKC"}),
    ],
    ids=["ids", "merges", "added tokens", "normalizer"],
)
def test_the_digest_changes_with_the_tokens(tmp_path, change):
    assert digest_after(tmp_path, change) != tokenizer_digest(TINY)
