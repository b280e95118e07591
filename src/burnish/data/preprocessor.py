"""What every method's encoder shares: rows in, entries out, with the tokenizer called on batches."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar, Generic, TypeVar

from burnish.data.formats import RowFormats
from burnish.data.images import attach_images
from burnish.data.rows import BadRowError, DroppedRow, Row
from burnish.data.sequence import ImageSplitError, TokenSequence
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import TextTokenizer, Work

Entry = TypeVar("Entry")
_ROWS_AT_ONCE = 256


class Preprocessor(ABC, Generic[Entry]):
    """An entry is what one row gives. Unless `arrange` says otherwise, it is also what the batch size counts."""

    settings: ClassVar[tuple[str, ...]] = ()  # those that an entry depends on

    def __init__(self, processing_class: Any, args: Any, keep_columns: bool = False) -> None:
        self.keep_columns = keep_columns
        self.text, self.args = TextTokenizer(processing_class, getattr(args, "chat_template_kwargs", None)), args
        self._text_field = getattr(args, "dataset_text_field", "text")
        self.layouts = RowFormats(args.columns, self._text_field, self.text.tokenizer.chat_template is not None)

    @abstractmethod
    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Work[Entry]:
        """Raises `BadRow` or `Dropped`."""

    @abstractmethod
    def sequences(self, item: Any) -> dict[str, TokenSequence]:
        """What the model sees of one item of a step, by names for a person."""

    def rearranges(self, training: bool) -> bool:
        return False

    def arrange(self, entries: Sequence[Entry], training: bool) -> Iterable[Any]:
        """The items that the batch size counts."""
        return entries

    def finish(self, items: Sequence[Any], stats: DatasetStats) -> Sequence[Any]:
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

    def entries(self, rows: Iterable[Row], stats: DatasetStats, training: bool) -> Iterator[Entry]:
        remaining = iter(rows)
        while some := list(islice(remaining, _ROWS_AT_ONCE)):
            found = self.text.together([self._attempt(row, stats, training) for row in some])
            for row, result in zip(some, found, strict=True):
                if isinstance(result, DroppedRow):
                    stats.dropped[str(result)] += 1
                elif not isinstance(result, BadRowError):
                    yield result
                elif self.args.skip_bad_rows:
                    stats.skip(row.message(result))
                else:
                    raise row.error(result) from result.__cause__

    def _attempt(self, row: Row, stats: DatasetStats, training: bool) -> Work[Entry | BadRowError | DroppedRow]:
        try:
            if row.fault is not None:
                raise BadRowError(row.fault)
            if self.keep_columns and row.source_columns is None:
                row = replace(row, source_columns=row.values)
            fetches = getattr(self.args, "fetch_image_urls", False)
            row = attach_images(self.layouts(row), self.text.placeholder, fetches, self._text_field)
            stats.images += len(row.lazy_images)
            return (yield from self.encode(row, stats, training))
        except ImageSplitError:
            return DroppedRow(f"with an image across the limit of max_length={self.args.max_length}")
        except (BadRowError, DroppedRow) as error:
            return error
        except RecursionError:
            return BadRowError("it is nested too deeply")
