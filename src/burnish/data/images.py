"""An image that is decoded only when it is needed, and what a processor makes of it."""

import base64
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import blake2b
from http.client import HTTPException
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

from burnish.data.rows import BadRowError, Row, kind_of
from burnish.utils.errors import BurnishError, RunError, first_line, require_package
from burnish.utils.logging import plural

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, slots=True)
class LazyImage:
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


class ImageTokenizer:
    """A processor, asked about one image at a time."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.placeholder = processor, str(processor.image_token)
        self.frame = lru_cache(maxsize=4096)(self._frame)

    def inputs(self, pictures: Sequence[LazyImage]) -> dict[str, Any]:
        """The model's arguments that hold the pixels."""
        found = self._process([each.open() for each in pictures])
        return {name: each for name, each in found.items() if name not in _TEXT_INPUTS}

    def _frame(self, size: tuple[int, int]) -> Frame:
        found = self._process([require_package("PIL.Image", "An image", "pillow").new("RGB", size)])
        return Frame(found["input_ids"][0].tolist(), found.get("image_grid_thw"))

    def _process(self, images: list[Any]) -> Any:
        text = self.placeholder * len(images)
        return self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


_MOST_BYTES, _MOST_PIXELS, _SECONDS_TO_FETCH = 100_000_000, 80_000_000, 30
_COLUMNS = ("image", "images")
_TEXTS = ("prompt", "messages", "text", "completion", "chosen", "rejected")
_IMAGE_PARTS = ("image", "image_url", "input_image")


def attach_images(row: Row, placeholder: str | None, fetches: bool, text_field: str = "text") -> Row:
    """The row with its `pictures` in the order of their placeholders. Parts of messages become bare placeholders."""
    columns = [name for name in dict.fromkeys((*_TEXTS[:2], text_field, *_TEXTS[2:])) if name in row]
    as_list = [each for name in _COLUMNS for each in _as_list(row.get(name))]
    if not as_list and not any(_marks(row[name], placeholder) for name in columns):
        return row
    if placeholder is None:
        raise BadRowError("it has images, but the model takes only text")
    loose = [_picture(each, row, fetches) for each in as_list]
    values = dict(row.values) | ({"images": loose} if "images" in row else {"image": loose[0]} if loose else {})
    if not any(_marks(row[name], placeholder) for name in columns):
        values |= {name: _with_marked(row[name]) for name in columns}
    if not any(_marks(values[name], placeholder) for name in columns):
        for name in columns[:1] if columns[:1] != ["chosen"] else columns:
            values[name] = _with_leading(values[name], len(loose))

    def pictures_of(names: list[str]) -> tuple[LazyImage, ...]:
        marks = [each for name in names for each in _marks(values[name], placeholder)]
        if (bare := sum(each is None for each in marks)) != len(loose):
            raise BadRowError(f"it has {plural(len(loose), 'image')} for {plural(bare, 'placeholder')} ({placeholder})")
        remaining = iter(loose)
        return tuple(next(remaining) if each is None else _picture(each, row, fetches) for each in marks)

    if "prompt" in row and "messages" in row:
        columns.remove("messages" if "completion" in row or "chosen" in row else "prompt")
    pictures = pictures_of([name for name in columns if name != "rejected"])
    if "rejected" in row and pictures_of([name for name in columns if name != "chosen"]) != pictures:
        raise BadRowError("'chosen' and 'rejected' must have the same images")
    values |= {} if loose else {"images": list(pictures)}  # for a reward function
    return replace(row, values=values | {name: _bare(values[name]) for name in columns}, lazy_images=pictures)


def _as_list(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [each for each in items if each is not None and not (isinstance(each, str) and not each)]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def _pieces(text: Any) -> Iterator[Any]:
    for message in text if isinstance(text, list) else [{"content": text}]:
        content = message.get("content") if isinstance(message, Mapping) else None
        yield from content if isinstance(content, list) else [content]


def _marks(text: Any, placeholder: str | None) -> list[Any]:
    """For each placeholder, the image that it carries itself, or None."""
    found: list[Any] = []
    for piece in _pieces(text):
        if _is_image(piece):
            keys = ("image", "image_url", "url", "path", "base64")
            key = next((each for each in keys if piece.get(each) is not None), None)
            found.append(None if key is None else f"data:;base64,{piece[key]}" if key == "base64" else piece[key])
        elif placeholder and isinstance(words := piece.get("text") if isinstance(piece, Mapping) else piece, str):
            found += [None] * words.count(placeholder)
    return found


def _with_marked(chat: Any) -> Any:
    """LLaVA's files mark an image with `<image>`, whatever the model's own token is."""

    def message(each: Any) -> Any:
        if not isinstance(each, Mapping) or not isinstance(each.get("content"), str):
            return each
        pieces = filter(None, re.split("(<image>)", each["content"]))
        return {
            **each,
            "content": [{"type": "image"} if p == "<image>" else {"type": "text", "text": p} for p in pieces],
        }

    return list(map(message, chat)) if isinstance(chat, list) else chat


def _with_leading(chat: Any, count: int) -> Any:
    """Images that the text does not place go at the start of the first question."""
    for index, message in enumerate(chat if isinstance(chat, list) else ()):
        if isinstance(message, Mapping) and message.get("role") == "user":
            content = message.get("content")
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            return [*chat[:index], {**message, "content": [{"type": "image"}] * count + parts}, *chat[index + 1 :]]
    return chat


def _bare(text: Any) -> Any:
    def message(each: Any) -> Any:
        if not isinstance(each, Mapping) or not isinstance(each.get("content"), list):
            return each
        return {**each, "content": [{"type": "image"} if _is_image(part) else part for part in each["content"]]}

    return list(map(message, text)) if isinstance(text, list) else text


def _picture(given: Any, row: Row, fetches: bool) -> LazyImage:
    """It is decoded once here, so that a corrupt one stops the run before training, and is not kept."""
    if isinstance(given, Mapping):  # as `datasets` and OpenAI wrap them
        given = given.get("bytes") or given.get("path") or given.get("url")
    is_name = isinstance(given, PathLike) or (isinstance(given, str) and not given.startswith("data:"))
    name = f"the image {str(given)[:200]}" if is_name else "one of its images"
    try:
        source = _source(given, row, fetches)
        with warnings.catch_warnings(action="ignore"):  # Pillow's own warning about the size
            width, height = opened(source).size
            if width * height > _MOST_PIXELS:
                raise ValueError(f"it has {width} x {height} pixels, and the limit is {_MOST_PIXELS:,}")
            image = decoded(source)
    except (BadRowError, BurnishError):
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        reason = "it is not an image that can be decoded" if "cannot identify" in str(error) else first_line(error)
        raise BadRowError(f"{name} cannot be used: {getattr(error, 'strerror', None) or reason}") from None
    return LazyImage(blake2b(b"%d:" % image.width + image.tobytes(), digest_size=12).hexdigest(), image.size, source)


def _source(given: Any, row: Row, fetches: bool) -> Any:
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if hasattr(given, "getexif"):
        return given
    if not isinstance(given, str | PathLike):
        raise BadRowError(f"an image must be a PIL image, bytes or a path, not {kind_of(given)}")
    if (name := str(given)).startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    if name.lower().startswith(("http://", "https://")):
        if not fetches:
            raise BadRowError(f"its image is the URL {name[:200]}, which is fetched only with fetch_image_urls")
        return _fetched(name)
    path = Path(row.folder, Path(name).expanduser()).resolve(strict=True)
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"it is not a file of at most {_MOST_BYTES:,} bytes")
    return str(path)


def _fetched(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + _SECONDS_TO_FETCH
    with urlopen(url, timeout=_SECONDS_TO_FETCH) as response:
        while part := response.read1(1 << 20):
            data += part
            if len(data) > _MOST_BYTES or time.monotonic() > deadline:
                raise HTTPException(f"it takes more than {_MOST_BYTES:,} bytes or {_SECONDS_TO_FETCH} seconds")
    return bytes(data)
