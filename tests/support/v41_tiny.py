"""The tiny V4.1 checkpoint and its goldens."""

import functools
import itertools
import json
from pathlib import Path

import PIL.Image
import PIL.ImageOps
import torch
from safetensors.torch import load_file

from baton.config.schema import NO_SPECULATION, ModelConfig
from baton.images import Image
from baton.models.registry import load_model

TINY = Path(__file__).parents[1] / "data" / "deepseek-v4.1-tiny"
GOLDEN = load_file(TINY / "expected.safetensors")
CASES = {case["name"]: case for case in json.loads((TINY / "cases.json").read_text())["cases"]}
TEXT_CASES = {name: case for name, case in CASES.items() if "images" not in case}
PATCH = 14
EXACT_TOLERANCE = {"atol": 1e-4, "rtol": 0}


def load_exact(folder, device, speculation=NO_SPECULATION, encoder_only=False, **settings):
    """The model in `folder`, set up as the goldens' `exact` variant unless `settings` say otherwise."""
    exact = {"dtype": "float32", "kv_cache": "unrounded", "decoder_replay": False}
    settings = ModelConfig(name=str(folder), device=device.type, **exact | settings)
    return load_model(settings, speculation, encoder_only=encoder_only)


@functools.cache
def tiny_model(device, **settings):
    return load_exact(TINY, device, **settings).model


def images_of(name):
    images = []
    for file, span in zip(CASES[name]["images"], CASES[name]["image_spans"], strict=True):
        height, width = (PATCH * patches for patches in span["patch_grid"])
        with PIL.Image.open(TINY / file) as picture:
            canvas = PIL.ImageOps.pad(picture.convert("RGB"), (width, height), color=(127, 127, 127))
        images.append(Image(span["start"], span["length"], height, width, canvas.tobytes(), b""))
    return images


def feed(runner, tokens, chunk_sizes):
    """Append tokens to sequence 0 in chunks whose sizes cycle. Returns all their logits, on the CPU."""
    remaining, sizes, logits = iter(tokens), itertools.cycle(chunk_sizes), []
    while chunk := list(itertools.islice(remaining, next(sizes))):
        logits.append(runner.step({0: chunk}))
    return torch.cat(logits).cpu()


def copy_groups(sender, receiver, names):
    """Hand sequence 0's blocks of the named groups to a runner that has its own."""
    for group in sender.spec.groups:
        if group.name in names:
            needed = list(sender.spec.needed(group, sender.lengths[0]))
            for field in group.fields:
                blocks = sender.cache[field.name][sender.tables[group.name][1, needed]]
                receiver.cache[field.name][receiver.tables[group.name][1, needed]] = blocks
