"""The tokenizers library behind one interface. Its 0.23 and 1.0 share a file format, but few methods."""

from collections.abc import Sequence
from typing import Any

import msgspec
import tokenizers

Spec = dict[str, Any]  # the content of a tokenizer.json

_IS_1_0 = hasattr(tokenizers.Tokenizer, "compile")


class Pipeline:
    """Raises ValueError for a malformed `spec`. Encoding releases the GIL, and any thread may call any method."""

    def __init__(self, spec: Spec) -> None:
        # Many published files truncate or pad, which transformers ignores too.
        text = msgspec.json.encode(spec | {"truncation": None, "padding": None}).decode()
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # 0.23 raises the base class
            raise ValueError(str(error)) from error
        self._library = loaded.compile() if _IS_1_0 else loaded
        # In 0.23, only the batch calls release the GIL.
        self._encode_batch = self._library.encode_batch if _IS_1_0 else self._library.encode_batch_fast

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: Sequence[int]) -> str:
        if _IS_1_0:
            return self._library.decode(tokens, skip_special_tokens=False)
        return self._library.decode_batch([tokens], skip_special_tokens=False)[0]

    def token_to_id(self, piece: str) -> int | None:
        return self._library.token_to_id(piece)

    def id_to_token(self, token: int) -> str | None:
        return self._library.id_to_token(token)
