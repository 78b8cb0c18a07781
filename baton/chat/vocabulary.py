"""What a tokenizer's files say that each token id stands for."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from baton.chat.pipeline import Spec
from baton.errors import CheckpointError
from baton.hub import read_json


class AddedToken(Struct, kw_only=True):
    """A token that is matched in the text before the tokenizer's model runs."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def __post_init__(self) -> None:
        if self.normalized is None:
            self.normalized = not self.special

    @property
    def is_bracketed(self) -> bool:
        """Whether it looks like markup. Other added tokens may be ordinary words, or runs of spaces."""
        return len(self.content) > 2 and self.content[0] + self.content[-1] in ("<>", "[]")


class Vocabulary:
    """Raises CheckpointError. `settings` is the content of tokenizer_config.json."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self._spec: Spec = read_json(path)
        try:
            entries = self._spec["model"]["vocab"]
            if isinstance(entries, dict):
                self.pieces: dict[int, str] = {token: piece for piece, token in entries.items()}
            else:  # a Unigram model lists its pieces with their scores
                self.pieces = dict(enumerate(piece for piece, _ in entries))
            listed = self._spec.get("added_tokens") or []
            self.added = {entry["id"]: msgspec.convert(entry, AddedToken) for entry in listed}
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path} is not a tokenizer: bad or missing {error}") from error
        try:
            declared = msgspec.convert(settings.get("added_tokens_decoder") or {}, dict[int, AddedToken], str_keys=True)
        except ValueError as error:
            raise CheckpointError(f"{path.with_name('tokenizer_config.json')}: bad added_tokens_decoder") from error
        # Some checkpoints declare their newest tokens in tokenizer_config.json alone.
        self.added = dict(sorted((declared | self.added).items()))
        self.pieces |= {token: added.content for token, added in self.added.items()}

    def merges(self) -> list[tuple[str, str, str]]:
        return [_merged(merge) for merge in self._spec["model"].get("merges", ())]

    def renamed(self, aliases: dict[str, str]) -> Spec:
        """The whole tokenizer, with each added token in `aliases` known only by its alias."""
        model = dict(self._spec["model"])
        if isinstance(model["vocab"], dict):
            in_model = aliases.keys() & model["vocab"].keys()
            model["vocab"] = {aliases.get(piece, piece): token for piece, token in model["vocab"].items()}
            if in_model and "merges" in model:
                model["merges"] = [merge for merge in model["merges"] if in_model.isdisjoint(_merged(merge))]
        else:
            model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        added_tokens = []
        for token, added in self.added.items():
            entry = msgspec.structs.asdict(added) | {"id": token}
            if added.content in aliases:
                entry |= {"content": aliases[added.content], "single_word": False}
            added_tokens.append(entry)
        return self._spec | {"model": model, "added_tokens": added_tokens}


def _merged(merge: str | list[str]) -> tuple[str, str, str]:
    """The two pieces that a BPE merge takes, and the one that it makes."""
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right, left + right
