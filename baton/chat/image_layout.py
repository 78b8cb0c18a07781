"""Where images stand in a prompt, and how a model wants them laid out."""

import re
import secrets
from typing import NamedTuple, Protocol

_SECRET = secrets.token_hex(16)
_MARK = re.compile(rf"\[{_SECRET}:(\d+)\]")


class Canvas(NamedTuple):
    width: int
    height: int
    stretch: bool  # fill it, instead of keeping the image's aspect


class ImageLayout(Protocol):
    placeholder: str  # a control token, which each image's own tokens replace
    placeholder_id: int
    indivisible: bool

    def canvas(self, width: int, height: int) -> Canvas: ...

    def tokens(self, canvas: Canvas, start: int) -> list[int]:
        """What stands in the prompt for this canvas, from position `start`."""


def image_mark(index: int) -> str:
    """Stands for one of a request's images in a message's text. No client can spell it."""
    return f"[{_SECRET}:{index}]"


def place_images(rendered: str, placeholder: str) -> tuple[str, list[int]]:
    """The prompt with placeholders for its marks, and whose they are: a format may have reordered messages."""
    pieces = _MARK.split(rendered)
    return placeholder.join(pieces[::2]), [int(index) for index in pieces[1::2]]
