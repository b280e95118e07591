"""Tables as spreadsheets save them. Every cell is text."""

import csv
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from datetime import datetime, time
from io import BytesIO, StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

from burnish.data.decoding import ending, open_bytes, open_text
from burnish.data.rows import LONGEST_ROW, TOO_LONG, Row
from burnish.utils.errors import BurnishError, InputError, first_line
from burnish.utils.logging import get_logger, plural

logger = get_logger(__name__)
Record = tuple[int, list[str]]  # its first line, and its cells
_MOST_TITLE_LINES = 10


class _Failed(str):
    """The text of a cell whose formula failed."""


def read_csv(path: Path, names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    with open_text(path) as text:
        delimiter = _delimiter(start := text.read(1 << 16), "\t,;" if ending(path) == ".tsv" else ",;\t", names)
    first = [line for line in start.splitlines()[:_MOST_TITLE_LINES] if delimiter in line]
    if is_spaced := len(first) > 1 and all(line.count(delimiter) == line.count(f"{delimiter} ") for line in first):
        logger.info(f"{path} has a space after each separator, which is taken to be no part of the cells.")
    # Programs that write tabs seldom quote, and their cells may begin with a quotation mark.
    is_quoted = delimiter != "\t" or _is_valid(path, delimiter)
    with open_text(path) as text:
        lines = iter(lambda: text.readline(LONGEST_ROW + 1), "")
        yield from _rows(_records(lines, delimiter, is_quoted, path, is_spaced), names, f"{path}, line")


def _records(
    lines: Iterable[str], delimiter: str, is_quoted: bool, path: Path | None, is_spaced: bool = False
) -> Iterator[Record]:
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        strict=True,
        skipinitialspace=is_spaced,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        reason = (
            TOO_LONG if "field limit" in str(error) else f"it is not valid CSV ({error}). Check its quotation marks"
        )
        raise InputError(f"{path}, line {line}: {reason}.") from None


def _is_valid(path: Path, delimiter: str) -> bool:
    with suppress(InputError), open_text(path) as text:
        return all(_records(iter(lambda: text.readline(LONGEST_ROW + 1), ""), delimiter, True, path))
    return False


def _delimiter(start: str, candidates: str, names: Collection[str]) -> str:
    """The one under which the header has the most known names, and then the most cells."""

    def fit(delimiter: str) -> tuple[int, int]:
        records: list[Record] = []
        with suppress(InputError):
            records.extend(islice(_records(StringIO(start), delimiter, True, None), _MOST_TITLE_LINES))
        header = records[_header_among(records, names)][1] if records else []
        return _known(header, names), len(header)

    return max(candidates, key=fit)


def _known(cells: list[str], names: Collection[str]) -> int:
    return sum(cell.strip().lower() in names for cell in cells)


def _header_among(records: list[Record], names: Collection[str]) -> int:
    """The first record with a known name; what stands above it must be narrower, unless it has several or one cell."""
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in records]
    for index, (_, cells) in enumerate(records):
        known = _known(cells, names)
        if known >= min(2, filled[index]) or (known and max(filled[:index], default=0) < filled[index]):
            return index
    return 0


def _rows(records: Iterator[Record], names: Collection[str], where: str) -> Iterator[Row]:
    if not (first := list(islice(records, _MOST_TITLE_LINES))):
        return
    above = _header_among(first, names)
    line, header = first[above][0], [name.strip() for name in first[above][1]]
    if above:
        logger.info(f"{where} {line} is the header, and the {plural(above, 'line')} above it left out.")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{where} {line}: two columns are named {repeated[0]!r}.")
    needed = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in chain(first[above + 1 :], records):
        if len(cells) < needed or any(map(str.strip, cells[len(header) :])):
            yield Row({}, f"{where} {line}", f"it has {plural(len(cells), 'cell')}, but the header has {len(header)}")
        elif wrong := next((each for each in cells if isinstance(each, _Failed)), None):
            yield Row({}, f"{where} {line}", f"it has the spreadsheet error {wrong}")
        else:
            yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, f"{where} {line}")


def read_xlsx(path: Path, names: Collection[str]) -> Iterator[Row]:
    from openpyxl import load_workbook

    with open_bytes(path) as file:
        content = BytesIO(file.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter
            book = load_workbook(content, read_only=True, data_only=True)
        with closing(book):
            sheets = [each for each in book.worksheets if each.sheet_state == "visible" and any(_cells(each))]
            if len(sheets) > 1:
                sheets = [
                    each for each in sheets if any(_known(c, names) for _, c in islice(_cells(each), 10))
                ] or sheets
            if len(sheets) > 1:
                titles = ", ".join(repr(each.title) for each in sheets)
                raise InputError(f"{path} has rows on the sheets {titles}. Save the one to use as a file of its own.")
            for sheet in sheets:
                yield from _rows(_cells(sheet), names, f"{path}, row")
    except BurnishError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own
        raise InputError(f"Cannot read {path} as an Excel workbook: {first_line(error)}.") from None


def _cells(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs record them wrongly
    width = 0
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        texts = list(map(_as_typed, cells))
        width = max(width, len(texts))
        if any(map(str.strip, texts)):
            yield number, texts + [""] * (width - len(texts))


def _as_typed(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return _Failed(value)
    if isinstance(value, str):
        return re.sub(r"_x(00[01][0-9A-F]|005F)_", lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        form = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or "")
        if form is None:
            return str(value) if isinstance(value, int) else f"{value:.15g}"
        return f"{value * (100 if form[3] else 1):0{len(form[0]) - len(form[3])}.{len(form[2] or '')}f}{form[3]}"
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)
