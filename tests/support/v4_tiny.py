"""The tiny V4-Vision checkpoint, its text-only form with MTP, and their goldens."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file

from baton.chat.loading import load_model_text
from baton.chat.pictures import Picture

DATA = Path(__file__).parents[1] / "data" / "deepseek-v4-vision-tiny"
VISION = DATA / "checkpoint"
GOLDEN = load_file(DATA / "expected.safetensors")
CASES = {case["name"]: case for case in json.loads((DATA / "cases.json").read_text())}


def write_mtp(folder):
    for source in (VISION, DATA / "mtp-overlay"):
        shutil.copytree(source, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return folder


def images_of(case):
    layout = load_model_text(VISION).image_layout
    pictures = [(Picture((DATA / each["file"]).read_bytes(), "image"), each["block_start"]) for each in case["images"]]
    return tuple(picture.prepare(layout, start)[0] for picture, start in pictures)
