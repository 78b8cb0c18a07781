"""The sizes at which equal bits are checked, for whole replies and for a kernel's rows."""

import json
import random
import shutil

import torch

# Where launches change their tiling, attention starts a segment, and the indexer starts to select or to use a pool.
THRESHOLDS = [2, 16, 32, 44, 64, 128, 256, 512, 1024, 2048]
LENGTHS = [edge + step for edge in THRESHOLDS for step in (-1, 0, 1)] + [4090, 4097, 8190, 16_380, 33_000]
LENGTHS += random.Random(0).sample(range(3, 700), 64 - len(LENGTHS))
SHORT = 700  # longer prompts are left out where they would only add time
# Launches change their tiling at powers of two, and products also at some multiples of 64.
COUNTS = [1, 2, 3, 8, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 385, 512, 513, 640, 768, 897, 1025, 1153, 1793, 2049]


def prompt_of(length):
    return random.Random(length).choices(range(3, 4000), k=length)


def lengthened_mini(reference_data, folder):
    """V4.1-mini, with room for the longest prompt."""
    for file in (reference_data / "golden" / "deepseek-v4.1-mini").iterdir():
        shutil.copyfile(file, folder / file.name)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 65536
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_rows_independent(run, total, counts=COUNTS):
    """`run(rows)` returns one or more tensors for a slice of `total` rows."""

    def as_bytes(rows):
        results = run(rows)
        results = [results] if torch.is_tensor(results) else results
        return [each.contiguous().view(torch.uint8).view(len(each), -1) for each in results]

    whole = as_bytes(slice(0, total))
    for count in (count for count in counts if count < total):
        first = min(total - count, 37)  # so that a row also moves within its tile
        for index, part in enumerate(as_bytes(slice(first, first + count))):
            assert torch.equal(part, whole[index][first : first + count]), f"result {index} of {count} rows"
