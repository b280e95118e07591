"""What every method's encoder shares: rows in, entries out, with the tokenizer called on batches."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

from burnish.core.tokens import SplitImage, TokenSequence
from burnish.data.census import Census
from burnish.data.images import with_pictures
from burnish.data.layouts import Layouts
from burnish.data.rows import BadRow, Dropped, Row
from burnish.data.text import TextEncoder, Work

Entry = TypeVar("Entry")
_ROWS_AT_ONCE = 256


class Encoder(ABC, Generic[Entry]):
    """An entry is what one row gives. Unless `arrange` says otherwise, it is also what the batch size counts."""

    settings: ClassVar[tuple[str, ...]] = ()  # those that an entry depends on

    def __init__(self, processing_class: Any, args: Any) -> None:
        self.text, self.args = TextEncoder(processing_class, getattr(args, "chat_template_kwargs", None)), args
        self._text_field = getattr(args, "dataset_text_field", "text")
        self.layouts = Layouts(args.columns, self._text_field, self.text.tokenizer.chat_template is not None)

    @abstractmethod
    def encode(self, row: Row, census: Census, training: bool) -> Work[Entry]:
        """Raises `BadRow` or `Dropped`."""

    @abstractmethod
    def sequences(self, item: Any) -> dict[str, TokenSequence]:
        """What the model sees of one item of a step, by names for a person."""

    def rearranges(self, training: bool) -> bool:
        return False

    def arrange(self, entries: Sequence[Entry], training: bool) -> Iterable[Any]:
        """The items that the batch size counts."""
        return entries

    def finish(self, items: Sequence[Any], census: Census) -> Sequence[Any]:
        """With any state that the method keeps beside them."""
        return items

    def worth(self, entry: Entry) -> float:
        """The least that it adds to `args.rows_needed`."""
        return 1

    def key(self, training: bool) -> str | None:
        """All that entries depend on beside the rows; None if that cannot be known."""
        names = ("columns", "skip_bad_rows", "chat_template_kwargs", "dataset_text_field", *self.settings)
        settings = [getattr(self.args, name, None) for name in names]
        text = self.text.key
        return text and json.dumps([type(self).__name__, self.rearranges(training), text, settings], default=repr)

    def entries(self, rows: Iterable[Row], census: Census, training: bool) -> Iterator[Entry]:
        remaining = iter(rows)
        while some := list(islice(remaining, _ROWS_AT_ONCE)):
            found = self.text.together([self._attempt(row, census, training) for row in some])
            for row, result in zip(some, found, strict=True):
                if isinstance(result, Dropped):
                    census.dropped[str(result)] += 1
                elif not isinstance(result, BadRow):
                    yield result
                elif self.args.skip_bad_rows:
                    census.skip(row.message(result))
                else:
                    raise row.error(result) from result.__cause__

    def _attempt(self, row: Row, census: Census, training: bool) -> Work[Entry | BadRow | Dropped]:
        try:
            if row.fault is not None:
                raise BadRow(row.fault)
            fetches = getattr(self.args, "fetch_image_urls", False)
            row = with_pictures(self.layouts(row), self.text.placeholder, fetches, self._text_field)
            census.images += len(row.pictures)
            return (yield from self.encode(row, census, training))
        except SplitImage:
            return Dropped(f"with an image across the limit of max_length={self.args.max_length}")
        except (BadRow, Dropped) as error:
            return error
        except RecursionError:
            return BadRow("it is nested too deeply")
