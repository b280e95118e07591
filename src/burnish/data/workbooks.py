"""The reader of Excel workbooks. Every cell is read as text."""

import re
import warnings
from collections import deque
from collections.abc import Iterator
from datetime import datetime, time
from functools import cached_property
from io import BytesIO
from itertools import islice
from typing import TYPE_CHECKING
from zipfile import ZipFile

from burnish.data.readers import DataFile
from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, Row
from burnish.data.tables import MAX_TITLE_LINES, Record, UnusableCell, table_rows
from burnish.utils import BurnishError, InputError, first_line, logger

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

_MAX_UNPACKED_BYTES = 2 * 10**9  # The texts of all cells are held in memory.
_MAX_ROWS = 1 << 20  # as in Excel
_RESAVE = "Open and save the file in a spreadsheet, or store the cell as text"


def read_xlsx(file: DataFile) -> Iterator[Row]:
    """Yield the rows of the one visible sheet that has any, or else of the one that has a known column."""
    with file.open_bytes() as stream:
        content = stream.read()
    try:
        yield from _Workbook(file, content).rows()
    except BurnishError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl all raise their own types
        raise InputError(f"Cannot read {file.path} as an Excel workbook: {first_line(error)}.") from None


class _Workbook:
    def __init__(self, file: DataFile, content: bytes) -> None:
        self._file, self._content = file, content
        with ZipFile(BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                problem = f"{file.path} unpacks to more than {_MAX_UNPACKED_BYTES / 1e9:g} GB, the limit for a workbook"
                raise InputError(f"{problem}. Save it as CSV.")
            settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
        # XlsxWriter stores 0 for every formula, and asks the spreadsheet to calculate them when it opens the file.
        self._placeholders = (None, 0) if re.search(b'fullCalcOnLoad="(1|true)"', settings) else (None,)

    def _load(self, data_only: bool) -> "Workbook":
        from openpyxl import load_workbook

        with warnings.catch_warnings(action="ignore"):  # they are about styles, which do not matter
            book = load_workbook(BytesIO(self._content), read_only=True, data_only=data_only)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs record them wrongly
        return book

    @cached_property
    def _with_formulas(self) -> "Workbook":
        """openpyxl reads either the values or the formulas. Most files never need this second copy."""
        return self._load(data_only=False)

    def rows(self) -> Iterator[Row]:
        file, visible = self._file, (sheet for sheet in self._load(True).worksheets if sheet.sheet_state == "visible")
        heads = {sheet: list(islice(self._records(sheet), MAX_TITLE_LINES)) for sheet in visible}
        sheets = [sheet for sheet, head in heads.items() if any(any(map(file.is_known, cells)) for _, cells in head)]
        sheets = sheets or [sheet for sheet, head in heads.items() if head]
        if len(sheets) > 1:
            titles = ", ".join(repr(sheet.title) for sheet in sheets)
            raise InputError(f"{file.path} has rows on the sheets {titles}. Save the one to use as a file of its own.")
        for sheet in sheets:
            records = self._blank_unused_formulas(_fill_merged(self._records(sheet), sheet, file), heads[sheet])
            yield from table_rows(records, file, f"{file.path}, row", is_padded=False)

    def _records(self, sheet: "Worksheet") -> Iterator[Record]:
        def read_formulas() -> Iterator[tuple[int, tuple["Cell", ...]]]:
            yield from enumerate(self._with_formulas[sheet.title].iter_rows(), start=1)

        formula_rows = read_formulas()
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            if number > _MAX_ROWS:
                raise InputError(f"{self._file.path} has more than {_MAX_ROWS:,} rows, the limit for a sheet.")
            texts = list(map(_cell_text, cells))
            if any(map(self._may_lack_value, cells)):
                formulas = next(row for index, row in formula_rows if index == number)
                for index, (cell, formula) in enumerate(zip(cells, formulas, strict=True)):
                    if formula.data_type == "f" and self._may_lack_value(cell):
                        texts[index] = _Uncalculated(f"the formula in {cell.coordinate} has no stored value. {_RESAVE}")
                        self._file.is_corrected = True
            if sum(map(len, texts)) > MAX_ROW_CHARS:
                raise InputError(f"{self._file.path}, row {number}: {TOO_LONG}.")
            if any(map(str.strip, texts)):
                yield number, texts

    def _may_lack_value(self, cell: "Cell") -> bool:
        return cell.value in self._placeholders and cell.data_type == "n" and hasattr(cell, "row")

    def _blank_unused_formulas(self, records: Iterator[Record], head: list[Record]) -> Iterator[Record]:
        """Keep a row whose formula without a value is in a column that is not trained, such as a count of words."""
        used = {index for _, cells in head for index, cell in enumerate(cells) if self._file.is_known(cell)}
        is_told = False
        for number, cells in records:
            for index, cell in enumerate(cells):
                if isinstance(cell, _Uncalculated) and index not in used:
                    if not is_told:
                        logger.warning(f"{self._file.path}: {cell}. Such cells of other columns are read as empty.")
                    cells[index], is_told = "", True
            if any(map(str.strip, cells)):
                yield number, cells


class _Uncalculated(UnusableCell):
    """Stands for a formula that no spreadsheet has calculated yet."""


def _fill_merged(records: Iterator[Record], sheet: "Worksheet", file: DataFile) -> Iterator[Record]:
    """Give the text of a cell that is merged over several rows to each of them. Only the first one stores it."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # A read-only sheet does not list merged cells, which end its XML.
        ending = b"".join(deque(iter(lambda: source.read(1 << 22), b""), maxlen=16))
    ranges = (range_boundaries(match.decode()) for match in re.findall(rb'mergeCell ref="(\w+:\w+)"', ending))
    starts: dict[int, list[tuple[int, int]]] = {}
    for left, top, _, bottom in ranges:
        starts.setdefault(top, []).append((left - 1, bottom))
    merged: dict[int, tuple[str, int]] = {}  # the text and the last row, by column
    for number, cells in records:
        merged = {column: pair for column, pair in merged.items() if number <= pair[1]}
        for column, (text, _) in merged.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column], file.is_corrected = text, True
        merged |= {column: (cells[column], bottom) for column, bottom in starts.get(number, ()) if column < len(cells)}
        yield number, cells


def _cell_text(cell: "Cell") -> str:
    """Return a cell as its author typed it, such as 007 or 25%."""
    value = cell.value
    if cell.data_type == "e":
        return UnusableCell(f"it has the spreadsheet error {value}")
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
