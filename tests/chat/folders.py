"""Model folders that hold only what the text layer reads."""

import json
import shutil
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from baton.hub import model_folder

TINY = Path(__file__).parents[1] / "data" / "deepseek-v4.1-tiny"

JSON_CALL = """{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}{{ '\\n' }}"""
XML_CALL = """<function={{ call.name }}>
{% for name, value in call.arguments.items() %}<parameter={{ name }}>
{{ value | tojson if value is mapping or value is sequence and value is not string else value }}
</parameter>
{% endfor %}</function>
"""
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
    return small_folder(folder, chat_template=_TOOL_TEMPLATE.replace("CALL", call), added_tokens_decoder=declared)


def sentencepiece_folder(folder, **settings):
    """A tokenizer built like Llama 2's: a space before the first word, byte fallback, and an added first token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("<turn>", rstrip=True, normalized=False)])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.enable_truncation(4)  # left in many published files, and transformers ignores it
    small_folder(folder, bos_token="<s>", eos_token="</s>", pad_token=None, **settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
