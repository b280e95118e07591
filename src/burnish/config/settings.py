"""The base of every config: typed fields, checked whenever they are set."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Annotated, Any, ClassVar, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from burnish.config.trl_fields import TRLOnlyField
from burnish.utils.errors import InputError, suggest


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _from_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _from_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (size := re.fullmatch(r"\s*([\d.]+)\s*([kmgt])(i?)b\s*", value.lower())):
        raise ValueError("it should be a size with a unit, such as 4GB")
    return float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2])


def as_list(value: Any) -> Any:
    """Let one value stand for a list of one."""
    return [value] if isinstance(value, str | int | float) else value


Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Keywords = Annotated[dict[str, Any], BeforeValidator(_from_json)]
Size = Annotated[Positive, BeforeValidator(_from_size)]
Location = Annotated[str, BeforeValidator(_from_path)]


def option(default: Any, help: str) -> Any:
    """A field, with the line that `--help` and the manual show for it."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


@cache
def field_types(config: type) -> dict[str, Any]:
    hints = get_type_hints(config, include_extras=True)
    return {each.name: hints[each.name] for each in fields(config)}


@cache
def _validator(config: type, name: str) -> TypeAdapter[Any]:
    rules = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(field_types(config)[name], config=rules)


class _AcceptsForeignFields(type):
    def __call__(cls: Any, *positional: Any, **values: Any) -> Any:
        own = {name: value for name, value in values.items() if name in field_types(cls)}
        settings = type.__call__(cls, *positional, **own)
        for name in values.keys() - own.keys():
            if name not in cls.trl_only_fields:
                raise InputError(f"{cls.__name__} has no field {name!r}.{suggest(name, cls.names())}")
            setattr(settings, name, values[name])
        return settings


@dataclass
class Settings(metaclass=_AcceptsForeignFields):
    trl_only_fields: ClassVar[Mapping[str, TRLOnlyField]] = {}  # the peer's fields that burnish does not act on
    resume_safe_fields: ClassVar[frozenset[str]] = frozenset()  # fields that a resumed run may change without a word

    @classmethod
    def names(cls) -> list[str]:
        return [*field_types(cls), *cls.trl_only_fields]

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuse values that are fine alone and wrong together."""

    def __setattr__(self, name: str, value: Any) -> None:
        config: type = type(self)
        if name in field_types(config):
            try:
                value = _validator(config, name).validate_python(value)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].replace("Input should", "it should").removeprefix("Value error, ")
                inner = [each for each in error.errors()[0]["loc"] if name == "datasets" and isinstance(each, str)]
                raise InputError(f"{name} cannot be {value!r}: {': '.join([*inner, reason])}.") from None
        elif name in self.trl_only_fields:
            self.trl_only_fields[name].admit(name, value)
        elif not name.startswith("_") and (near := suggest(name, self.names())):
            raise InputError(f"{config.__name__} has no field {name!r}.{near}")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        # Callbacks written for transformers read these.
        if name in self.trl_only_fields:
            return self.trl_only_fields[name].default
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with access tokens left out."""
        return {each.name: _plain(getattr(self, each.name)) for each in fields(self) if each.repr}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key != "token"}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)
