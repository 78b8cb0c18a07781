"""Names a model's blocks on disk: the same under any role and parallel layout, and for no other weights or format."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import file_digest
from pathlib import Path

import xxhash
from msgspec import json

from baton.chat.loading import tokenizer_digest
from baton.errors import CheckpointError
from baton.models.registry import LoadedModel, file_identity

_FILES_AT_ONCE = 8
_NOTE_TTL_S = 90 * 86400  # a note is used only at start-up, which may be rare
# A rank's digests cover only its shards, and the layout's changes whenever a release extends the declaration.
_LEFT_OUT = ("tensor ", "the cache layout")


def namespace_of(loaded: LoadedModel, root: Path) -> bytes:
    """Users' files are found by this, so it must stay the same from release to release."""
    settings = {key: value for key, value in loaded.fingerprint.items() if not key.startswith(_LEFT_OUT)}
    settings["random weights"] = loaded.fingerprint.get("tensor random weights", "")  # they depend on the device
    settings["tokenizer"] = tokenizer_digest(loaded.folder)  # a model may derive tables from it
    spec = loaded.model.cache_spec
    layout = [
        [group.name, [[each.name, each.shape, each.dtype, each.tokens_per_row] for each in group.fields]]
        for group in spec.groups
        if spec.is_shared(group)
    ]
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        weights = sorted(threads.map(partial(_digest, root / "weights"), loaded.files, loaded.files.values()))
    for note in root.glob("weights/*"):
        with suppress(OSError):
            if note.stat().st_mtime < time.time() - _NOTE_TTL_S:
                note.unlink()
    return xxhash.xxh3_128_digest(json.encode([settings, layout, weights], order="sorted"))


def _digest(notes: Path, path: Path, identity: str) -> str:
    """A note in the folder spares later workers from reading the file again."""
    note = notes / xxhash.xxh3_128_hexdigest(os.fsencode(identity))
    with suppress(OSError, ValueError):
        digest, check = note.read_text().split()
        if check == _check(note, digest) and note.stat().st_uid == os.geteuid():
            with suppress(OSError):
                note.touch()
            return digest
    with path.open("rb") as file:
        digest = file_digest(file, xxhash.xxh3_128).hexdigest()
    if file_identity(path) != identity:
        raise CheckpointError(f"{path} was changed while it was being loaded")
    with suppress(OSError):  # the disk may be full
        notes.mkdir(0o700, exist_ok=True)
        note.touch(0o600)
        note.write_text(f"{digest} {_check(note, digest)}\n")
    return digest


def _check(note: Path, digest: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{note.name} {digest}".encode())
