"""How tokens are spelt in log-probabilities."""

from baton.chat.tokenizer import Tokenizer


class TokenNames:
    def __init__(self, tokenizer: Tokenizer | None, *, as_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.bytes_of[token] if self._tokenizer else b""

    def name(self, token: int) -> str:
        """Distinct for distinct bytes, because completions use names as keys."""
        data = self.bytes_of(token)
        if self._as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
