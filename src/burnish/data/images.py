"""Finds and checks a row's images, decodes them on demand, and asks a processor for their tokens and pixels."""

import base64
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import blake2b
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeGuard

from PIL import Image, ImageOps
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from burnish.config.settings import as_list
from burnish.data.messages import IMAGE_PART, is_plain
from burnish.data.rows import BadRowError, Row, json_type_name
from burnish.utils import RunError, first_line, plural

ImageSource = str | bytes | Image.Image  # a path, the bytes of a file, or a PIL image
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_MAX_BYTES = 100_000_000
_MAX_PIXELS = 80_000_000
_FETCH_SECONDS = 30


@dataclass(frozen=True, slots=True)
class LazyImage:
    """An image that has been checked, and is decoded again whenever its pixels are needed."""

    digest: str  # of the pixels
    size: tuple[int, int] = field(hash=False, compare=False)  # (width, height) once it is upright
    source: ImageSource = field(hash=False, compare=False, repr=False)

    def open(self) -> Image.Image:
        """Decode the image upright, in RGB, and on white where it is transparent."""
        try:
            return _decode(self.source)
        except (OSError, ValueError) as error:  # it was intact when the rows were read
            raise RunError(f"An image cannot be read any more: {first_line(error)}") from error


def _decode(source: ImageSource) -> Image.Image:
    file = BytesIO(source) if isinstance(source, bytes) else source
    image = file if isinstance(file, Image.Image) else Image.open(file)
    if image.width * image.height > _MAX_PIXELS:  # so far only the header has been read
        raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {_MAX_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of gray, which `convert` would clip
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


class ImageTokens(NamedTuple):
    """The tokens that stand for an image of some size."""

    ids: list[int]  # what one placeholder in the text becomes
    grid: Tensor  # `image_grid_thw`, [1, 3]; only processors for rotary positions with several axes give it


class ImageTokenizer:
    """Asks a processor for the pixels of images, and for the tokens that stand for an image of a given size."""

    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor = processor
        self.frame = lru_cache(maxsize=4096)(self._tokenize)

    def inputs(self, images: Sequence[LazyImage]) -> dict[str, Tensor]:
        """Return the model's keyword arguments that hold the pixels."""
        features = self._process([image.open() for image in images])
        return {name: value for name, value in features.items() if name not in _TEXT_INPUTS}

    def _tokenize(self, size: tuple[int, int]) -> ImageTokens:
        features = self._process([Image.new("RGB", size)])
        return ImageTokens(features["input_ids"][0].tolist(), features.get("image_grid_thw"))

    def _process(self, images: list[Image.Image]) -> BatchFeature:
        text = str(self.processor.image_token) * len(images)
        return self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


def attach_images(row: Row, image_token: str | None, fetch_urls: bool, text_field: str) -> Row:
    """Return a row with `lazy_images` in the order of their placeholders, and with bare image parts in its messages."""
    if image_token is None and not any(map(_may_hold_images, row.values.items())):
        return row
    names = dict.fromkeys(("prompt", "messages", text_field, "text", "completion", "chosen", "rejected"))
    columns = [name for name in names if name in row]
    values = dict(row.values)

    def placeholders(skipped: str = "") -> list[object]:
        return [image for name in columns if name != skipped for image in _placeholders(values[name], image_token)]

    given = (*as_list(row.get("image")), *as_list(row.get("images")))
    listed = [image for image in given if (image if isinstance(image, str) else image is not None)]
    if not listed and not placeholders():
        return row
    if image_token is None:
        raise BadRowError("it has images, but the model takes only text")
    column_images = [_load(image, row, fetch_urls) for image in listed]
    if not placeholders():
        values |= {name: _map_contents(values[name], _split_at_llava_markers) for name in columns}
    if not placeholders():
        for name in columns[:1] if columns[:1] != ["chosen"] else columns:
            values[name] = _prepend_placeholders(values[name], len(column_images))
    if "prompt" in row and "messages" in row:
        columns.remove("messages" if "completion" in row or "chosen" in row else "prompt")

    def resolve(slots: list[object]) -> tuple[LazyImage, ...]:
        if (num_bare := sum(slot is None for slot in slots)) != len(listed):
            counts = f"{plural(len(listed), 'image')} for {plural(num_bare, 'placeholder')}"
            raise BadRowError(f"it has {counts} ({image_token})")
        remaining = iter(column_images)
        return tuple(next(remaining) if slot is None else _load(slot, row, fetch_urls) for slot in slots)

    images = resolve(placeholders(skipped="rejected"))
    if "rejected" in row and resolve(placeholders(skipped="chosen")) != images:
        raise BadRowError("'chosen' and 'rejected' must have the same images")
    is_single = column_images and "images" not in row  # reward functions read these columns
    values |= {"image": column_images[0]} if is_single else {"images": column_images or list(images)}
    values |= {name: _map_contents(values[name], _strip_images) for name in columns}
    return replace(row, values=values, lazy_images=images)


def _may_hold_images(column: tuple[str, object]) -> bool:
    """A quick test, which a text and a chat of texts do not pass."""
    name, value = column
    is_text = type(value) is str or (type(value) is list and all(map(is_plain, value)))
    return name in ("image", "images") or not is_text


def _is_image_part(part: object) -> TypeGuard[Mapping[str, object]]:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url", "input_image")


def _placeholders(text: object, image_token: str | None) -> Iterator[object]:
    """For every placeholder in a string or a chat, yield the image that it carries itself, or None."""
    for message in text if isinstance(text, list) else [{"content": text}]:
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list) else [content]:
            words = part.get("text") if isinstance(part, Mapping) else part
            if _is_image_part(part):
                keys = [key for key in ("image", "image_url", "url", "path", "base64") if part.get(key) is not None]
                yield None if not keys else f"data:;base64,{part['base64']}" if keys[0] == "base64" else part[keys[0]]
            elif image_token and isinstance(words, str):
                yield from [None] * words.count(image_token)


def _map_contents(chat: object, function: Callable[[object], object]) -> object:
    """Apply `function` to the content of every message. Anything malformed is left for `get_text` to report."""
    if not isinstance(chat, list):
        return chat
    return [{**m, "content": function(m["content"])} if isinstance(m, Mapping) and "content" in m else m for m in chat]


def _split_at_llava_markers(content: object) -> object:
    """LLaVA's files mark an image with `<image>`, whatever the model's own token is."""
    if not isinstance(content, str):
        return content
    pieces = filter(None, re.split("(<image>)", content))
    return [IMAGE_PART if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces]


def _strip_images(parts: object) -> object:
    return [{**IMAGE_PART} if _is_image_part(part) else part for part in parts] if isinstance(parts, list) else parts


def _prepend_placeholders(chat: object, count: int) -> object:
    """Place images at the start of the first user message."""
    turns = chat if isinstance(chat, list) else []
    for index, message in enumerate(turns):
        if isinstance(message, Mapping) and message.get("role") == "user":
            content = message.get("content")
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            return [*turns[:index], {**message, "content": [IMAGE_PART] * count + parts}, *turns[index + 1 :]]
    return chat


def _load(value: object, row: Row, fetch_urls: bool) -> LazyImage:
    """Decode an image once, so that a corrupt one stops the run before training. The pixels are not kept."""
    if isinstance(value, Mapping):  # as `datasets` and OpenAI wrap them
        value = value.get("bytes") or value.get("path") or value.get("url")
    is_named = isinstance(value, PathLike) or (isinstance(value, str) and not value.startswith("data:"))
    name = f"the image {str(value)[:200]}" if is_named else "one of its images"
    try:
        source = _find_source(value, row, fetch_urls)
        with warnings.catch_warnings(action="ignore"):  # Pillow has its own warning about the size
            image = _decode(source)
    except BadRowError:
        raise
    except Exception as error:  # Pillow's decoders all raise their own types
        reason = "it is not an image that can be decoded" if "cannot identify" in str(error) else first_line(error)
        raise BadRowError(f"{name} cannot be used: {getattr(error, 'strerror', None) or reason}") from None
    return LazyImage(blake2b(b"%d:" % image.width + image.tobytes(), digest_size=12).hexdigest(), image.size, source)


def _find_source(value: object, row: Row, fetch_urls: bool) -> ImageSource:
    if isinstance(value, bytes | bytearray | Image.Image):
        return value if isinstance(value, Image.Image) else bytes(value)
    if not isinstance(value, str | PathLike):
        raise BadRowError(f"an image must be a PIL image, bytes or a path, not {json_type_name(value)}")
    if (name := str(value)).startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    if name.lower().startswith(("http://", "https://")):
        if not fetch_urls:
            raise BadRowError(f"its image is the URL {name[:200]}, which is fetched only with fetch_image_urls")
        return _fetch(name)
    path = Path(row.folder, Path(name).expanduser()).resolve(strict=True)
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is not a file of at most {_MAX_BYTES:,} bytes")
    return str(path)


def _fetch(url: str) -> bytes:
    import httpx  # it is slow to import, and few runs need it

    data = bytearray()
    deadline = time.monotonic() + _FETCH_SECONDS
    headers = {"Accept-Encoding": "identity"}  # a compressed body could defeat the size limit
    with httpx.stream("GET", url, headers=headers, timeout=_FETCH_SECONDS, follow_redirects=True) as response:
        for chunk in response.raise_for_status().iter_raw():
            data += chunk
            if len(data) > _MAX_BYTES or time.monotonic() > deadline:
                raise ValueError(f"it takes more than {_MAX_BYTES:,} bytes or {_FETCH_SECONDS} seconds")
    return bytes(data)
