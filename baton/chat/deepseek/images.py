"""The canvases and token blocks of V4.1 and V4-Flash-Vision."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.chat.image_layout import Canvas, ImageLayout
from baton.chat.tokenizer import Tokenizer

_Positive = Annotated[int, Meta(gt=0)]
_PLACEHOLDER = "<｜deepseek_image｜>"
_START, _PAD, _IMAGE, _NEWLINE, _END = range(5)  # V4's ids, counted from the end of the vocabulary
_GROUP = 4  # V4 compresses this many positions into a row, and aligns images to that


class _Geometry(Struct, frozen=True):
    patch_size: _Positive
    downsample_ratio: _Positive
    max_image_tokens: Annotated[int, Meta(ge=16)]
    min_pixels: int = 0
    max_wh_ratio: Annotated[float, Meta(ge=1)] | None = None

    @property
    def cell(self) -> int:
        """The side of the square that one token covers."""
        return self.patch_size * self.downsample_ratio

    def grid(self, canvas: Canvas) -> tuple[int, int]:
        """Rows and columns of tokens."""
        return math.ceil(canvas.height / self.cell), math.ceil(canvas.width / self.cell)

    def natural(self, width: float, height: float) -> tuple[float, float, Canvas]:
        """The size to plan with, and the canvas if there were no limit on tokens."""
        stretch = self.max_wh_ratio is not None and width >= self.max_wh_ratio * height
        if self.max_wh_ratio is not None:
            width = min(width, self.max_wh_ratio * height)
        if width * height < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            width, height = int(width * growth), int(height * growth)
        patch = self.patch_size
        return width, height, Canvas(math.ceil(width / patch) * patch, math.ceil(height / patch) * patch, stretch)

    def shrunk(self, width: float, height: float, tokens: int, row_multiple: int) -> tuple[int, int]:
        """The largest canvas of about this aspect whose rows, newlines and two markers come to `tokens`."""
        room, aspect, cell, patch = tokens - 2, height / width, self.cell, self.patch_size
        columns = math.sqrt(room / aspect + 0.25) - 0.5
        rows = columns * aspect
        if columns < 1:
            return cell, room // 2 // row_multiple * row_multiple * cell
        if rows < row_multiple:
            return (room // row_multiple - 1) * cell, row_multiple * cell
        scale = min(int(columns) * cell / width, int(rows) // row_multiple * row_multiple * cell / height)
        return int(width * scale / patch) * patch, int(height * scale / patch) * patch


class _V41Layout:
    """Rows in order, each with a newline, between two markers. Every position keeps the placeholder's id."""

    placeholder, indivisible = _PLACEHOLDER, False

    def __init__(self, geometry: _Geometry, placeholder_id: int) -> None:
        self._geometry = geometry
        self.placeholder_id = placeholder_id

    def canvas(self, width: int, height: int) -> Canvas:
        geometry = self._geometry
        planned_width, planned_height, canvas = geometry.natural(width, height)
        if self._length(canvas) <= geometry.max_image_tokens:
            return canvas
        return Canvas(*geometry.shrunk(planned_width, planned_height, geometry.max_image_tokens, 1), canvas.stretch)

    def tokens(self, canvas: Canvas, start: int) -> list[int]:
        return [self.placeholder_id] * self._length(canvas)

    def _length(self, canvas: Canvas) -> int:
        rows, columns = self._geometry.grid(canvas)
        return rows * (columns + 1) + 2


class _V4Layout:
    """Rows in pairs, column by column, padded so that the body starts and ends on a group's boundary."""

    placeholder, indivisible = _PLACEHOLDER, True

    def __init__(self, geometry: _Geometry, placeholder_id: int, vocab_size: int) -> None:
        self._geometry = geometry
        self._vocab_size = vocab_size
        self.placeholder_id = placeholder_id

    def canvas(self, width: int, height: int) -> Canvas:
        geometry = self._geometry
        planned_width, planned_height, canvas = geometry.natural(width, height)
        limit = budget = geometry.max_image_tokens - (_GROUP - 1)  # leaves room for the leading pads
        while self._body_length(canvas) + 2 > limit:
            canvas = Canvas(*geometry.shrunk(planned_width, planned_height, budget, 2), canvas.stretch)
            budget -= 1
        return canvas

    def tokens(self, canvas: Canvas, start: int) -> list[int]:
        rows, columns = self._geometry.grid(canvas)
        body = ([_IMAGE, _IMAGE] * columns + [_NEWLINE, _NEWLINE]) * (rows // 2)
        body += ([_IMAGE, _PAD] * columns + [_NEWLINE, _PAD]) * (rows % 2)
        body += [_PAD] * (-len(body) % _GROUP)
        kinds = [*[_PAD] * (_GROUP - 1 - start % _GROUP), _START, *body, _END]
        return [self._vocab_size + kind for kind in kinds]

    def _body_length(self, canvas: Canvas) -> int:
        rows, columns = self._geometry.grid(canvas)
        return _GROUP * math.ceil((rows + rows % 2) * (columns + 1) / _GROUP)


def image_layout(config: dict[str, Any], tokenizer: Tokenizer) -> ImageLayout | None:
    """None for a checkpoint without a vision tower. Raises ValueError."""
    if not config.get("vision_config") and not config.get("vision_n_layers"):
        return None
    placeholder_id = tokenizer.pipeline.token_to_id(_PLACEHOLDER)
    if placeholder_id is None or config.get("image_token_id", placeholder_id) != placeholder_id:
        raise ValueError(f"the tokenizer must have {_PLACEHOLDER}, as image_token_id if that is given")
    if config.get("vision_config"):
        return _V41Layout(msgspec.convert(config["vision_config"], _Geometry), placeholder_id)
    flat = {key.removeprefix("vision_"): value for key, value in config.items() if key.startswith("vision_")}
    geometry = msgspec.convert(flat | {"max_image_tokens": flat.get("max_n_token")}, _Geometry)
    return _V4Layout(geometry, placeholder_id, msgspec.convert(config.get("vocab_size"), int))
