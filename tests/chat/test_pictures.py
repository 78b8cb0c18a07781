import hashlib
import io
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from baton.chat.deepseek.images import image_layout
from baton.chat.loading import load_model_text
from baton.chat.pictures import Picture
from baton.errors import CheckpointError
from baton.router.api.image_sources import ImageSource
from baton.router.api.prompts import Prompt, PromptMaker
from baton.router.generation import Limits
from tests.chat.folders import TINY, small_folder

SHAPE = {"patch_size": 14, "downsample_ratio": 3}
V41 = {"vision_config": SHAPE | {"max_image_tokens": 1024, "min_pixels": 295936}}
V4 = SHAPE | {"n_layers": 32, "max_n_token": 384, "min_pixels": 147456, "max_wh_ratio": 8}
V4 = {f"vision_{key}": value for key, value in V4.items()} | {"vocab_size": 129280}


@pytest.fixture(scope="module")
def text():
    return load_model_text(TINY)


def expand(text, prompt, paths):
    files = {ImageSource(path.name, path.name): path.read_bytes() for path in paths}
    return PromptMaker(text).with_images(
        Prompt("", text.tokenizer.encode(prompt)), list(files), files, Limits(512, 999)
    )


def patches(image):
    canvas = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8)
    cut = canvas.view(image.height // 14, 14, image.width // 14, 14, 3).permute(0, 2, 4, 1, 3).flatten(0, 1)
    return ((cut.float() / 255 - 0.5) / 0.5).bfloat16().contiguous()


def test_v41_spans_and_patches_equal_the_goldens(text):
    cases = [case for case in json.loads((TINY / "cases.json").read_text())["cases"] if "images" in case]
    assert len(cases) == 2
    for case in cases:
        prompt = expand(text, case["prompt_text"], [TINY / name for name in case["images"]])
        assert list(prompt.tokens) == case["prompt_ids"]
        for image, span in zip(prompt.images, case["image_spans"], strict=True):
            assert (image.start, image.length, image.indivisible) == (span["start"], span["length"], False)
            assert [image.height // 14, image.width // 14] == span["patch_grid"]
            assert hashlib.sha256(patches(image).view(torch.int16).numpy()).hexdigest() == span["patches_bf16_sha256"]


def test_v4_blocks_and_patches_equal_the_goldens(reference_data):
    golden = reference_data / "golden/deepseek-v4-vision-tiny"
    text, expected = load_model_text(golden / "checkpoint"), load_file(golden / "expected.safetensors")
    cases = [case for case in json.loads((golden / "cases.json").read_text()) if case["images"]]
    assert len(cases) == 3
    for case in cases:
        paths = [golden / each["file"] for each in case["images"]]
        prompt = expand(text, case["prompt"], paths)
        assert list(prompt.tokens) == case["input_ids"]
        for image, each, path in zip(prompt.images, case["images"], paths, strict=True):
            assert (image.start, image.stop - 1, image.indivisible) == (each["block_start"], each["span"][1], True)
            means = patches(image).float().mean((2, 3))
            torch.testing.assert_close(means, expected[f"image.{path.stem}.patch_mean"], atol=1e-6, rtol=0)
            if path.stem == "small":
                assert torch.equal(patches(image), expected["image.small.patches"])


@pytest.mark.parametrize(
    ("config", "size", "canvas", "length"),
    [
        (V41, (100, 100), (546, 546), 13 * 14 + 2),
        (V41, (640, 480), (644, 490), 12 * 17 + 2),
        (V41, (1920, 1080), (1708, 966), 23 * 42 + 2),
        (V4, (1920, 1080), (1036, 588), 366),
    ],
)
def test_the_released_models_canvases(text, config, size, canvas, length):
    layout = image_layout(config, text.tokenizer)
    planned = layout.canvas(*size)
    assert (planned[:2], len(layout.tokens(planned, 3))) == (canvas, length)


@pytest.mark.parametrize(("config", "limit"), [(V41, 1024), (V4, 384)])
def test_no_size_gives_an_empty_canvas_or_too_many_tokens(text, config, limit):
    layout, rng = image_layout(config, text.tokenizer), random.Random(0)
    for _ in range(3000):
        canvas = layout.canvas(*(int(2 ** rng.uniform(0, 16)) for _ in range(2)))
        assert min(canvas[:2]) >= 14
        assert len(layout.tokens(canvas, 0)) <= limit


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def test_files_as_people_save_them_give_the_canvas_of_a_clean_one(text):
    def prepared(data):
        return Picture(data, "image").prepare(text.image_layout, 0)[0]

    levels = np.random.default_rng(0).choice(np.array([0, 51, 204, 255], np.uint8), (30, 50))
    grey, white = Image.fromarray(levels), levels == 255
    black_where_hidden = np.dstack([np.where(white, 0, levels)] * 3 + [np.where(white, 0, 255)]).astype(np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    clean = prepared(saved(grey.convert("RGB")))
    files = {
        "grey": saved(grey),
        "palette": saved(grey.convert("P"), "BMP"),
        "alpha": saved(Image.fromarray(black_where_hidden)),
        "palette with alpha": saved(Image.fromarray(black_where_hidden).quantize()),
        "16-bit": saved(Image.fromarray(levels.astype(np.uint16) * 257)),
        "float": saved(Image.fromarray(levels.astype(np.float32) / 255), "TIFF"),
        "CMYK": saved(grey.convert("CMYK"), "TIFF"),
        "rotated": saved(grey.transpose(Image.Transpose.ROTATE_90), exif=turned),
        "animated": saved(grey, "GIF", save_all=True, append_images=[Image.new("L", grey.size)]),
        "webp": saved(grey, "WEBP", lossless=True),
    }
    assert [name for name, data in files.items() if prepared(data) != clean] == []

    photo = saved(grey.convert("CMYK").transpose(Image.Transpose.ROTATE_90), "JPEG", quality=100, exif=turned)
    lossy, exact = (np.frombuffer(image.pixels, np.uint8).astype(int) for image in (prepared(photo), clean))
    assert np.abs(lossy - exact).max() <= 3
    assert prepared(photo).digest != clean.digest
    for size in (1, 1), (9000, 1), (1, 9000):
        assert 255 in prepared(saved(Image.new("L", size, 255))).pixels


def test_bad_vision_settings_are_named(tmp_path):
    config = {"model_type": "deepseek_v41", "vision_config": {"patch_size": 14}}
    (small_folder(tmp_path) / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=r"config\.json.*downsample_ratio"):
        load_model_text(tmp_path)
