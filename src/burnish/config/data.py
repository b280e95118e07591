"""How rows are read, for every method."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from burnish.config.settings import Settings, option


def _pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [each.partition("=") for each in value.split(",")]
    if not all(name.strip() and source.strip() for name, _, source in pairs):
        raise ValueError("it should read like prompt=question,completion=answer")
    return {name.strip(): source.strip() for name, _, source in pairs}


@dataclass(kw_only=True)
class DataConfig(Settings):
    columns: Annotated[dict[str, str], BeforeValidator(_pairs)] | None = option(
        None, "Your columns under burnish's names, as in prompt=question,completion=answer."
    )
    skip_bad_rows: bool = option(False, "Count and list the rows that cannot be used, instead of stopping.")
