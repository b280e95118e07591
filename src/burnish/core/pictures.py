"""An image that is decoded only when it is needed, and what a processor makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from typing import Any, NamedTuple

from burnish.core.errors import RunError, first_line, require_package

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, slots=True)
class Picture:
    digest: str
    size: tuple[int, int] = field(hash=False, compare=False)  # once it is upright
    source: Any = field(hash=False, compare=False, repr=False)  # a path, bytes or a PIL image

    def open(self) -> Any:
        try:
            return decoded(self.source)
        except (OSError, ValueError) as error:  # it was whole when the rows were read
            raise RunError(f"An image cannot be read any more: {first_line(error)}") from error


def opened(source: Any) -> Any:
    """With only its header read."""
    if not isinstance(source, str | bytes):
        return source
    return require_package("PIL.Image", "An image", "pillow").open(
        BytesIO(source) if isinstance(source, bytes) else source
    )


def decoded(source: Any) -> Any:
    """Upright, in RGB, and on white where it was transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(opened(source))
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


class Frame(NamedTuple):
    ids: list[int]  # what one placeholder in the text becomes
    grid: Any  # for rotary positions with several axes


class Framing:
    """A processor, asked about one image at a time."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.placeholder = processor, str(processor.image_token)
        self.frame = lru_cache(maxsize=4096)(self._frame)

    def inputs(self, pictures: Sequence[Picture]) -> dict[str, Any]:
        """The model's arguments that hold the pixels."""
        found = self._process([each.open() for each in pictures])
        return {name: each for name, each in found.items() if name not in _TEXT_INPUTS}

    def _frame(self, size: tuple[int, int]) -> Frame:
        found = self._process([require_package("PIL.Image", "An image", "pillow").new("RGB", size)])
        return Frame(found["input_ids"][0].tolist(), found.get("image_grid_thw"))

    def _process(self, images: list[Any]) -> Any:
        text = self.placeholder * len(images)
        return self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
