"""An image in a prompt, as the chat format has prepared it for the model."""

from msgspec import Struct


class Image(Struct, frozen=True):
    start: int  # it stands for the prompt's positions from here
    length: int
    height: int
    width: int
    pixels: bytes  # the canvas: uint8 RGB, [height, width, 3]
    digest: bytes  # of the canvas and its size; block hashes cover it
    indivisible: bool = False  # its positions attend to each other, so no chunk or prefix hit may end among them

    @property
    def stop(self) -> int:
        return self.start + self.length
