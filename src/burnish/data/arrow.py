"""Rows from Parquet and Arrow, without Arrow's null padding and with its JSON columns decoded."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow

from burnish.data.readers import DataFile, format_suffix
from burnish.data.rows import Row, RowReport

# True for a JSON value, a dict of the keys that lead to one, or else None. A list has the places of its items.
JsonPlaces = Any


def find_json(fields: pyarrow.Schema | pyarrow.StructType | None) -> JsonPlaces:
    """Return where a schema has JSON, as which `datasets` stores values that differ in type."""

    def find(kind: pyarrow.DataType) -> JsonPlaces:
        if getattr(kind, "extension_name", None) == "arrow.json":
            return True
        if pyarrow.types.is_struct(kind):
            return find_json(kind)
        return find(kind.value_type) if hasattr(kind, "value_type") else None

    return {field.name: places for field in fields or () if (places := find(field.type))} or None


def make_arrow_row(values: Mapping[str, object], place: str, json_places: JsonPlaces, decodes: bool = False) -> Row:
    """Return a row without the padding in chats and tools. Reward functions may expect the other nulls."""

    def clean(value: object, places: JsonPlaces, strips: bool) -> object:
        if isinstance(value, list) and (decodes or places is not True):
            return [clean(item, places, strips) for item in value]
        if places is True:  # A null inside JSON is one that was written.
            return json.loads(value) if decodes and isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        kept = (pair for pair in value.items() if pair[1] is not None or not strips)
        return {key: clean(item, places and places.get(key), strips) for key, item in kept}

    cleaned = dict(values)
    for name, value in values.items():
        is_chat = isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]
        strips, places = is_chat or name in ("tools", "chat_template_kwargs"), json_places and json_places.get(name)
        if strips or places:
            cleaned[name] = clean(value, places, strips)
    return Row(cleaned, place, report=RowReport(is_corrected=bool(json_places)))


def read_arrow(file: DataFile) -> Iterator[Row]:
    """Yield the rows of a Parquet file, an Arrow file or an Arrow stream."""
    from pyarrow import ipc, parquet

    with file.open_bytes() as stream:
        is_arrow_file = stream.peek(6).startswith(b"ARROW1")
        source = stream if stream.seekable() else pyarrow.BufferReader(stream.read())
        if format_suffix(file.path) == ".parquet":
            batches = parquet.ParquetFile(source).iter_batches(256)
        elif is_arrow_file:
            reader = ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(source)
        number = 0
        for part in (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256)):
            json_places = find_json(part.schema)
            file.is_corrected |= bool(json_places)
            for values in part.to_pylist():
                place = f"{file.path}, row {(number := number + 1)}"
                try:
                    yield make_arrow_row(values, place, json_places, decodes=True)
                except (ValueError, RecursionError):
                    yield Row({}, place, "it has a JSON value that is not valid")
