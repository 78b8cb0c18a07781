"""Decodes image files, and fits them to a model's canvas."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image as pillow
from PIL import ImageOps, UnidentifiedImageError

from baton.chat.image_layout import Canvas, ImageLayout
from baton.errors import RequestError
from baton.images import Image

MAX_PIXELS = 80_000_000  # below the size at which Pillow starts to warn
MAX_SIDE = 65_535  # resampling takes memory in proportion to a side

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_GREY = (127, 127, 127)


class Picture:
    """An image file of which only the header has been read. Errors are RequestErrors that name `field`."""

    def __init__(self, data: bytes, field: str) -> None:
        self._field = field
        with self._errors_named():
            self._file = pillow.open(io.BytesIO(data), formats=_FORMATS)
        width, height = self._file.size
        self.pixels = width * height
        if self.pixels > MAX_PIXELS:
            raise RequestError(field, f"the image is {width}×{height}, over the limit of {MAX_PIXELS:,} pixels")
        if max(width, height) > MAX_SIDE:
            raise RequestError(field, f"the image is {width}×{height}, over the limit of {MAX_SIDE:,} pixels a side")

    def prepare(self, layout: ImageLayout, start: int) -> tuple[Image, list[int]]:
        """The image and its tokens, at position `start`. Of an animation, that is the first frame."""
        with self._errors_named():
            ImageOps.exif_transpose(self._file, in_place=True)
            picture = _as_rgb(self._file)
        canvas = layout.canvas(*picture.size)
        pixels = _fit(picture, canvas).tobytes()
        self._file.close()
        digest = hashlib.sha256(b"%d %d %b" % (canvas.height, canvas.width, pixels)).digest()
        tokens = layout.tokens(canvas, start)
        return Image(start, len(tokens), canvas.height, canvas.width, pixels, digest, layout.indivisible), tokens

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except UnidentifiedImageError:
            raise RequestError(self._field, f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
        except pillow.DecompressionBombError:
            raise RequestError(self._field, f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # each decoder has its own ways to fail
            raise RequestError(self._field, f"the image is broken or cut short: {error}") from None


def _as_rgb(picture: pillow.Image) -> pillow.Image:
    """What a viewer shows. Pillow's own conversion clips deep greys, and bares what lies under transparent pixels."""
    if picture.mode == "F" or picture.mode.startswith("I"):
        levels = np.nan_to_num(np.asarray(picture, np.float32))
        white = 65535 if picture.mode != "F" else max(float(levels.max()), 1.0)
        picture = pillow.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _fit(picture: pillow.Image, canvas: Canvas) -> pillow.Image:
    size = canvas.width, canvas.height
    if canvas.stretch:
        return picture.resize(size)
    scale = min(canvas.width / picture.width, canvas.height / picture.height)
    if min(picture.size) * scale < 1:  # padding would round the thin side to nothing
        picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    return ImageOps.pad(picture, size, color=_GREY)
