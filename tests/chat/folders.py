"""Model folders that hold only what the text layer reads."""

import json
import shutil
from functools import cache
from pathlib import Path

from baton.hub import model_folder

TINY = Path(__file__).parents[1] / "data" / "deepseek-v4.1-tiny"
CASES = Path(__file__).parents[1] / "data" / "cases"
CASE_VOCAB = 288

_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)

JSON_CALL = """{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}{{ '\\n' }}"""
XML_CALL = """<function={{ call.name }}>
{% for name, value in call.arguments.items() %}<parameter={{ name }}>
{{ value | tojson if value is mapping or value is sequence and value is not string else value }}
</parameter>
{% endfor %}</function>
"""
GLM_CALL = """{{ call.name }}{% for name, value in call.arguments.items() %}<arg_key>{{ name }}</arg_key><arg_value>
{{- value if value is string else value | tojson }}</arg_value>{% endfor %}"""
_TOOL_TEMPLATE = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}[{{ message.role }}]{{ message.content }}
{%- for call in message.tool_calls | map(attribute='function') %}{{ '\\n' }}<tool_call>
CALL</tool_call>{% endfor %}{{ eos_token }}{% endfor %}[assistant]
{%- if enable_thinking is true %}<think>
{% elif enable_thinking is false %}<think></think>
{% endif %}"""


@cache
def smollm2():
    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=False)


def small_folder(folder, **settings):
    """The tiny checkpoint's tokenizer, in a family that takes its chat format from `settings`."""
    shutil.copyfile(TINY / "tokenizer.json", folder / "tokenizer.json")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    defaults = json.loads((TINY / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return folder


def deepseek_folder(folder, version):
    (small_folder(folder) / "config.json").write_text(
        json.dumps({"model_type": f"deepseek_{version.replace('.', '')}"})
    )
    return folder


def tool_folder(folder, call, *, added=(), special=False):
    """A thinking model whose template writes each call as `call` does. `added` become single tokens."""
    declared = {str(512 + rank): {"content": content, "special": special} for rank, content in enumerate(added)}
    template = _TOOL_TEMPLATE.replace("CALL", call)
    if call is GLM_CALL:
        template = template.replace("{{ '\\n' }}<tool_call>\n", "<tool_call>")
    return small_folder(folder, chat_template=template, added_tokens_decoder=declared)


def sentencepiece_folder(folder, **settings):
    """A tokenizer built like Llama 2's: a space before the first word, byte fallback, and an added first token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    added = [{"id": token, "content": pieces[token]} for token in range(3)]
    added.append({"id": len(pieces), "content": "<turn>", "rstrip": True})
    first = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spec = {
        "version": "1.0",
        # Truncation is left in many published files, and transformers ignores it.
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [_FLAGS | {"special": True} | entry for entry in added],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": [*first, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["▁", "a"], ["▁a", "b"]], "byte_fallback": True},
    }
    small_folder(folder, bos_token="<s>", eos_token="</s>", pad_token=None, **settings)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


def case_folder(folder, name):
    """A model in one of the formats of tests/data/cases. Each byte is a token, and so is each tag."""
    spec = json.loads((TINY / "tokenizer.json").read_text())
    if name == "deepseek-v4":
        tags = {added["content"]: added["special"] for added in spec["added_tokens"]}
        eos, settings = ["<｜end▁of▁sentence｜>"], {}
    else:
        tokens = json.loads((CASES / "formats" / "tokens.json").read_text())[name]
        eos, bos = tokens["eos"], [tokens["bos"]] if "bos" in tokens else []
        tags = dict.fromkeys(bos + eos + tokens["special"], True) | dict.fromkeys(tokens["not_special"], False)
        template = (CASES / "formats" / f"{name}.jinja").read_text()
        settings = {"bos_token": tokens.get("bos"), "eos_token": eos[0], "chat_template": template}
    letters = [piece for piece in spec["model"]["vocab"] if len(piece) == 1]
    spec["model"] |= {"vocab": {letter: token for token, letter in enumerate(letters)}, "merges": []}
    ids = {tag: token for token, tag in enumerate(tags, len(letters))}
    spec["added_tokens"] = [_FLAGS | {"id": ids[tag], "content": tag, "special": tags[tag]} for tag in tags]
    config = {"model_type": "deepseek_v4" if name == "deepseek-v4" else "llama", "eos_token_id": [ids[e] for e in eos]}
    for file, content in ("tokenizer", spec), ("tokenizer_config", settings), ("config", config):
        (folder / f"{file}.json").write_text(json.dumps(content))
    return folder
