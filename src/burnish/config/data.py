"""The settings that decide how rows are read, for every method."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from burnish.config.settings import Settings, option


def _parse_columns(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(",")]
    if not all(name.strip() and source.strip() for name, _, source in pairs):
        raise ValueError("it should read like prompt=question,completion=answer")
    return {name.strip(): source.strip() for name, _, source in pairs}


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("it should name a text encoding, such as utf-8, cp1252, gbk or shift_jis") from None
    return name


@dataclass(kw_only=True)
class DataConfig(Settings):
    columns: Annotated[dict[str, str], BeforeValidator(_parse_columns)] | None = option(
        None, "Maps the column names that burnish expects to yours, as in prompt=question,completion=answer."
    )
    skip_bad_rows: bool = option(False, "Count and list the rows that cannot be used, instead of stopping.")
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = option(
        None, "The encoding of text data files, such as gbk. By default Unicode and Windows-1252 are detected."
    )
