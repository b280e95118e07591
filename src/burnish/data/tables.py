"""Readers for CSV, TSV and Excel files. Every cell is read as text."""

import csv
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from datetime import datetime, time
from io import BytesIO, StringIO
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.data.readers import DataFile, format_suffix
from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, Row
from burnish.utils import BurnishError, InputError, first_line, logger, plural

if TYPE_CHECKING:
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

Record = tuple[int, list[str]]  # the number of its first line, and its cells
_MAX_TITLE_LINES = 10


class _FormulaError(str):
    """The text of a cell whose formula failed, such as #DIV/0!."""


def read_csv(file: DataFile) -> Iterator[Row]:
    """Yield the rows of a table whose cells are separated by commas, semicolons or tabs."""
    with file.open_text() as text:
        start = text.read(1 << 16)
    delimiter = _find_delimiter(start, "\t,;" if format_suffix(file.path) == ".tsv" else ",;\t", file.column_names)
    # A quoted cell may hold the delimiter, and needs no space before it.
    lines = [line for line in re.sub('"[^"]*"', '"', start).splitlines()[:_MAX_TITLE_LINES] if delimiter in line]
    has_spaces = len(lines) > 1 and f"{delimiter} " in lines[0] and not re.search(f'{delimiter}[^ "]', "\n".join(lines))
    if has_spaces:
        logger.info(f"{file.path} has a space after each separator, which is not read as part of the cells.")
    quoting: int = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # programs that write tabs seldom quote, so a cell may begin with a plain quotation mark
        try:
            all(_parse_csv(file.lines(), file.path, delimiter))
        except InputError:
            quoting = csv.QUOTE_NONE
    records = _parse_csv(file.lines(), file.path, delimiter, quoting=quoting, skipinitialspace=has_spaces)
    yield from _to_rows(records, file.column_names, f"{file.path}, line")


def _parse_csv(lines: Iterable[str], path: Path | None, delimiter: str, **dialect: int) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, **dialect)  # type: ignore[arg-type]
    while True:
        line = reader.line_num + 1
        previous_limit = csv.field_size_limit(MAX_ROW_CHARS)  # it is global, so it is restored before every yield
        try:
            cells = next(reader, None)
        except csv.Error as error:
            reason = f"it is not valid CSV ({error}). Check its quotation marks"
            raise InputError(f"{path}, line {line}: {TOO_LONG if 'field limit' in reason else reason}.") from None
        finally:
            csv.field_size_limit(previous_limit)
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield line, cells


def _find_delimiter(start: str, candidates: str, column_names: Collection[str]) -> str:
    """Return the delimiter that gives the header with the most known names, and then with the most cells."""

    def score(delimiter: str) -> tuple[int, int]:
        records: list[Record] = []
        with suppress(InputError):
            records.extend(islice(_parse_csv(StringIO(start), None, delimiter), _MAX_TITLE_LINES))
        header = records[_find_header(records, column_names)][1] if records else []
        return _count_known(header, column_names), len(header)

    return max(candidates, key=score)


def _count_known(cells: list[str], column_names: Collection[str]) -> int:
    return sum(cell.strip().lower() in column_names for cell in cells)


def _find_header(records: list[Record], column_names: Collection[str]) -> int:
    """Return the first record with two known names, or with one if it stands alone or is wider than all above it."""
    widths = [sum(map(bool, map(str.strip, cells))) for _, cells in records]
    for index, (_, cells) in enumerate(records):
        num_known = _count_known(cells, column_names)
        if num_known >= min(2, widths[index]) or (num_known and max(widths[:index], default=0) < widths[index]):
            return index
    return 0


def _to_rows(records: Iterator[Record], column_names: Collection[str], where: str) -> Iterator[Row]:
    if not (head := list(islice(records, _MAX_TITLE_LINES))):
        return
    num_titles = _find_header(head, column_names)
    line, cells = head[num_titles]
    header = [name.strip() for name in cells]
    if num_titles:
        logger.info(f"{where} {line} is the header, and the {plural(num_titles, 'line')} above it left out.")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{where} {line}: two columns are named {repeated[0]!r}.")
    min_cells = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in chain(head[num_titles + 1 :], records):
        if len(cells) < min_cells or any(map(str.strip, cells[len(header) :])):
            yield Row({}, f"{where} {line}", f"it has {plural(len(cells), 'cell')}, but the header has {len(header)}")
        elif errors := [cell for cell in cells if isinstance(cell, _FormulaError)]:
            yield Row({}, f"{where} {line}", f"it has the spreadsheet error {errors[0]}")
        else:
            yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, f"{where} {line}")


def read_xlsx(file: DataFile) -> Iterator[Row]:
    """Yield the rows of the one visible sheet that has any, or else of the one that has a known column."""
    from openpyxl import load_workbook

    def has_header(sheet: "Worksheet") -> bool:
        return any(_count_known(cells, file.column_names) for _, cells in islice(_read_sheet(sheet), _MAX_TITLE_LINES))

    path = file.path
    with file.open_bytes() as stream:
        content = BytesIO(stream.read())
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about styles, which do not matter
            book = load_workbook(content, read_only=True, data_only=True)
        with closing(book):
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and any(_read_sheet(sheet))]
            sheets = list(filter(has_header, sheets)) or sheets
            if len(sheets) > 1:
                titles = ", ".join(repr(sheet.title) for sheet in sheets)
                raise InputError(f"{path} has rows on the sheets {titles}. Save the one to use as a file of its own.")
            for sheet in sheets:
                yield from _to_rows(_read_sheet(sheet), file.column_names, f"{path}, row")
    except BurnishError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl all raise their own types
        raise InputError(f"Cannot read {path} as an Excel workbook: {first_line(error)}.") from None


def _read_sheet(sheet: "Worksheet") -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs record them wrongly
    width = 0
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        texts = list(map(_cell_text, cells))
        width = max(width, len(texts))
        if any(map(str.strip, texts)):
            yield number, texts + [""] * (width - len(texts))


def _cell_text(cell: "Cell") -> str:
    """Return a cell as its author typed it, such as 007 or 25%."""
    value = cell.value
    if cell.data_type == "e":
        return _FormulaError(value)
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
