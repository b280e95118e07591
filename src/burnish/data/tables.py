"""The reader of CSV and TSV files, and finding the header of any table. Every cell is read as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import chain, dropwhile, islice
from pathlib import Path

from burnish.data.readers import DataFile, format_suffix, read_text
from burnish.data.rows import MAX_ROW_CHARS, TOO_LONG, Row
from burnish.utils import InputError, logger, plural

Record = tuple[int, list[str]]  # the number of its first line, and its cells
MAX_TITLE_LINES = 10
_MAX_COLUMNS = 100_000
_QUOTED_CELL = re.compile(' *"(?:[^"]|"")*+"')
_NEEDLESSLY_QUOTED_CELL = re.compile('"[^",;]+"')


class UnusableCell(str):
    """Stands for a cell that has no text to train on, and says why."""


def read_txt(file: DataFile) -> Iterator[Row]:
    """Yield a file's lines, unless it is a table: spreadsheets save tab-separated values as .txt."""
    with file.open_text() as text:
        is_table = sum(map(file.is_known, text.read(4096).lstrip("\n").partition("\n")[0].split("\t"))) > 1
    if is_table:
        file.is_corrected = True
        logger.info(f"{file.path} begins with the names of columns, so it is read as a table.")
    return read_csv(file) if is_table else read_text(file)


def read_csv(file: DataFile) -> Iterator[Row]:
    """Yield the rows of a table whose cells are separated by commas, semicolons, tabs or bars."""
    with file.open_text() as text:
        start = text.read(1 << 16) + text.readline(MAX_ROW_CHARS)  # A wide header may be longer.
    delimiter = _find_delimiter(start, ",;\t" if format_suffix(file.path) == ".csv" else "\t,;", file)
    # A quoted cell may hold the delimiter, and needs no space before it.
    lines = [line for line in re.sub('"[^"]*"', '"', start).splitlines()[:MAX_TITLE_LINES] if delimiter in line]
    is_tight = re.search(f'[{delimiter}][^ "]', "\n".join(lines))
    has_spaces = len(lines) > 1 and f"{delimiter} " in lines[0] and not is_tight
    if has_spaces:
        logger.info(f"{file.path} has a space after each separator, which is not read as part of the cells.")
    quoting = csv.QUOTE_NONE if delimiter == "\t" and _are_quotes_text(file) else csv.QUOTE_MINIMAL
    records = _parse_csv(file.lines(), file.path, delimiter, quoting=quoting, skipinitialspace=has_spaces)
    yield from table_rows(records, file, f"{file.path}, line")


def _are_quotes_text(file: DataFile) -> bool:
    """Return whether a TSV file has no quoting. Spreadsheets quote cells, but most programs just join them."""
    lines = dropwhile(lambda pair: "\t" not in pair[1], enumerate(file.lines(), start=1))
    widths, first_quoted, needless, has_stray_quote, is_header_quoted = set(), 0, 0, False, None
    for number, line in lines:
        is_header_quoted = '"' in line if is_header_quoted is None else is_header_quoted
        widths |= {line.count("\t")} if line.strip() else set()
        if '"' not in line:
            continue
        for cell in line.rstrip("\n").split("\t"):
            has_stray_quote |= '"' in cell and not _QUOTED_CELL.fullmatch(cell.removeprefix("\ufeff"))
            if cell.startswith('"'):
                first_quoted = first_quoted or number
            if _NEEDLESSLY_QUOTED_CELL.fullmatch(cell):
                needless = needless or number
    is_text = has_stray_quote and len(widths) == 1  # Every line is a whole row, so no quoted cell spans lines.
    try:
        is_text = is_text or not all(_parse_csv(file.lines(), file.path, "\t"))
    except InputError:
        is_text = True
    joined = 0 if is_text or not has_stray_quote else _first_joined_line(file)
    advice = "If that is wrong, save it as CSV or JSON Lines."
    if is_text and first_quoted:
        file.is_corrected = True
        logger.warning(f"{file.path}, line {first_quoted}: quotation marks are read as text, not as quoting. {advice}")
    elif joined:
        logger.warning(f"{file.path}, line {joined}: a quotation mark joins the next line to this row. {advice}")
    elif needless and not is_header_quoted:
        logger.warning(f"{file.path}, line {needless}: the quotation marks around a cell are left out. {advice}")
    return is_text


def _first_joined_line(file: DataFile) -> int:
    """Return where a quoted cell spans lines that would each be a row without quoting, or 0."""
    records = dropwhile(lambda record: len(record[1]) < 2, _parse_csv(file.lines(), file.path, "\t"))
    for number, cells in records:
        lines = "\t".join(cells).split("\n")
        if len(lines) > 1 and all("\t" in line.strip() for line in lines):
            return number
    return 0


def _parse_csv(lines: Iterable[str], path: Path | None, delimiter: str, **dialect: int) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, **dialect)  # type: ignore[arg-type]
    while True:
        line = reader.line_num + 1
        previous_limit = csv.field_size_limit(MAX_ROW_CHARS)  # it is global, so it is restored before every yield
        try:
            cells = next(reader, None)
        except csv.Error as error:
            reason = TOO_LONG if "field limit" in str(error) else f"it is not valid CSV ({error})"
            raise InputError(f"{path}, line {line}: {reason}. Check its quotation marks.") from None
        finally:
            csv.field_size_limit(previous_limit)
        if cells is None:
            return
        if any(map(str.strip, cells)):
            yield line, cells


def _find_delimiter(start: str, candidates: str, file: DataFile) -> str:
    """Return the delimiter that gives the header with the most known names, and then with the most cells."""

    def score(delimiter: str) -> tuple[int, int]:
        records: list[Record] = []
        with suppress(InputError):
            records.extend(islice(_parse_csv(StringIO(start), None, delimiter), MAX_TITLE_LINES))
        header = records[_find_header(records, file)][1] if records else []
        return sum(map(file.is_known, header)), len(header) * (delimiter in candidates)

    return max(f"{candidates}|", key=score)


def _find_header(records: list[Record], file: DataFile) -> int:
    """Return the first record with two known names, or with one if it stands alone or is wider than all above it."""
    widths = [sum(map(bool, map(str.strip, cells))) for _, cells in records]
    for index, (_, cells) in enumerate(records):
        num_known = sum(map(file.is_known, cells))
        if num_known >= min(2, widths[index]) or (num_known and max(widths[:index], default=0) < widths[index]):
            return index
    return 0


def table_rows(records: Iterator[Record], file: DataFile, where: str, is_padded: bool = True) -> Iterator[Row]:
    """Yield the rows below the header. Unless `is_padded`, a record may lack the empty cells at its end."""
    if not (head := list(islice(records, MAX_TITLE_LINES))):
        return
    num_titles = _find_header(head, file)
    line, cells = head[num_titles]
    if num_titles:
        logger.info(f"{where} {line} is the header, and the {plural(num_titles, 'line')} above it left out.")
    header = _check_header(cells, f"{where} {line}")
    by_lower_case = {name.lower(): name for name in header if name}
    known = set(filter(file.is_known, by_lower_case))
    min_cells, repeats = max(index for index, name in enumerate(header) if name) + 1, []
    for line, cells in chain(head[num_titles + 1 :], records):
        cells = cells if is_padded else cells + [""] * (min_cells - len(cells))
        if (again := _as_header(cells, by_lower_case, known)) is not None:
            header = _check_header(again, f"{where} {line}")
            min_cells = max(index for index, name in enumerate(header) if name) + 1
            repeats.append(line)
            file.is_corrected = True
        elif len(cells) < min_cells or any(map(str.strip, cells[len(header) :])):
            yield Row({}, f"{where} {line}", f"it has {plural(len(cells), 'cell')}, but the header has {len(header)}")
        elif fault := next((cell for cell in cells if isinstance(cell, UnusableCell)), None):
            yield Row({}, f"{where} {line}", str(fault))
        else:
            yield Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, f"{where} {line}")
    if repeats:
        logger.info(
            f"{where} {repeats[0]} repeats the header, so it is left out ({plural(len(repeats), 'time')} in all)."
        )


def _check_header(cells: list[str], place: str) -> list[str]:
    if len(cells) > _MAX_COLUMNS:
        raise InputError(f"{place}: it has {len(cells):,} columns, and the limit is {_MAX_COLUMNS:,}.")
    header = [name.strip() for name in cells]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{place}: two columns are named {repeated[0]!r}.")
    return header


def _as_header(cells: list[str], by_lower_case: dict[str, str], known: set[str]) -> list[str] | None:
    """Return the columns if a record is an appended file's header, whose order and unknown columns may differ."""
    first = cells[0].removeprefix("\ufeff").strip('"') if cells[0].startswith("\ufeff") else cells[0]
    names = [name.strip() for name in (first, *cells[1:])]
    found = {name.lower() for name in names if name}
    is_header = known <= found if len(known) > 1 else found == by_lower_case.keys()  # One name may be a row's text.
    return [by_lower_case.get(name.lower(), name) for name in names] if is_header else None
