"""The base class of every config. Its fields are validated whenever they are set, and can be read from flags."""

import argparse
import dataclasses
import json
import os
import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from functools import cache, partial
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from burnish.config.trl_fields import TRLOnlyField
from burnish.utils import InputError, suggest

MAX_DEPTH = 100  # of lists and objects in a setting
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4000
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_SHORT = reprlib.Repr()  # It quotes a bad value of any size in a message.
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 3


def _parse_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (size := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b\s*", value.lower())):
        raise ValueError("it should be a size with a unit, such as 4GB")
    return float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2])


def _parse_whole_number(value: object) -> object:
    """Read a count that is written like 2e6."""
    is_scientific = isinstance(value, str | float) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,3}", str(value))
    return int(number) if is_scientific and (number := Decimal(str(value))) == int(number) else value


def _parse_json(value: object) -> object:
    try:
        value = json.loads(value) if isinstance(value, str) else value
        level: list[Any] = [value]
        for _ in range(MAX_DEPTH + 1):
            groups = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
            level = list({id(item): item for group in groups for item in group}.values())
    except RecursionError:
        level = [value]
    if level:
        raise ValueError(f"it is nested too deeply; the limit is {MAX_DEPTH} levels")
    return value


def _check_path(path: str) -> str:
    names = re.split(rb"[/\\]", os.fsencode(path))
    if max(map(len, names)) > _MAX_NAME_BYTES or len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise ValueError(f"it is too long: a name may have {_MAX_NAME_BYTES} bytes, and a path {_MAX_PATH_BYTES:,}")
    if "\0" in path:
        raise ValueError("a path cannot hold a zero byte")
    return os.path.expanduser(path)  # noqa: PTH111 (a Path would drop the "./" that tells a folder from a Hub name)


def user_path(path: str | os.PathLike[str], name: str) -> str:
    """Return a path that is not a config's field with ~ expanded, or refuse it as `PathStr` would."""
    try:
        return _check_path(os.fspath(path))
    except ValueError as error:
        raise InputError(f"{name} cannot be {_SHORT.repr(os.fspath(path))}: {error}.") from None


def as_list(value: Any) -> Any:
    """Wrap a single string or number in a list, and return anything else unchanged."""
    return [value] if isinstance(value, str | int | float) else value


OneOrMore = BeforeValidator(as_list)
Whole = BeforeValidator(_parse_whole_number)
Count = Annotated[int, Field(ge=1), Whole]
Index = Annotated[int, Field(ge=0), Whole]
AtLeastTwo = Annotated[int, Field(ge=2), Whole]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Floats = Annotated[list[float], OneOrMore]
Size = Annotated[Positive, BeforeValidator(_parse_size)]
Kwargs = Annotated[dict[str, Any], BeforeValidator(_parse_json)]
_PathName = BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
PathStr = Annotated[str, _PathName, AfterValidator(_check_path)]


class FlagAction(argparse.Action):
    """Reads a field's flag, in burnish's parser and in HfArgumentParser. Numbers and JSON are left to validation."""

    def __init__(self, field: dataclasses.Field, hint: type, **options: Any) -> None:
        # HfArgumentParser has just simplified the field's type and derived options from it. Undo both.
        field.type = hint
        self.members = type_members(hint)
        nargs = "?" if bool in self.members else "+" if list in self.members else None
        options.update(type=None, choices=None, nargs=nargs, const="true" if nargs == "?" else None)
        super().__init__(**options)

    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, parse_constant(values, self.members))


def parse_constant(value: object, members: list[object]) -> object:
    """Return the value of a word such as "none" or "true" if a field of these types takes it, and else the word."""
    word = value[0] if isinstance(value, list) and len(value) == 1 else value
    word = word.lower() if isinstance(word, str) else ""
    is_constant = word in _CONSTANTS and word not in members and type(_CONSTANTS[word]) in members
    return _CONSTANTS[word] if is_constant else value


def type_members(hint: object) -> list[object]:
    """Return the plain types and the literal values that a type hint mentions."""
    hint = getattr(hint, "__value__", hint)  # Look inside a TypeAliasType.
    origin = get_origin(hint)
    if origin is None or origin is dict:
        return [origin or hint]
    members = [member for argument in get_args(hint) for member in type_members(argument)]
    return members if origin is Literal else [origin, *members]


def option(default: object, help: str, repr: bool = True) -> Any:
    """Declare a field with its `--help` text."""
    # HfArgumentParser reads a field that is true by default itself, and adds its --no_ flag.
    metadata = {"help": help} if default is True else {"help": help, "action": FlagAction}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, repr=repr, metadata=metadata)


@cache
def field_types(config_class: type) -> dict[str, type]:
    """Return each field's type hint, with its constraints."""
    hints = get_type_hints(config_class, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class)}


@cache
def _validator(config_class: type, name: str) -> TypeAdapter[object]:
    rules = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(field_types(config_class)[name], config=rules)


def _describe(error: ValidationError, name: str) -> str:
    """Return why a value is refused. Of a union's faults, a wrong type says the least."""
    fault = min(error.errors(), key=lambda fault: fault["type"].endswith(("_type", "bool_parsing")))
    reason = fault["msg"].replace("Input should", "it should").removeprefix("Value error, ")
    if fault["type"] == "less_than_equal":
        reason = f"it should be at most {fault['ctx']['le']:,.13g}"
    return ": ".join([*(key for key in fault["loc"] if name == "datasets" and isinstance(key, str)), reason])


class _AcceptsTRLOnlyFields(type):
    def __call__(cls: Any, *args: object, **kwargs: object) -> Any:
        settings = type.__call__(cls, *args, **{name: kwargs[name] for name in kwargs if name in field_types(cls)})
        for name in kwargs.keys() - field_types(cls).keys():
            if name not in cls.trl_only_fields:
                raise InputError(f"{cls.__name__} has no field {name!r}.{suggest(name, cls.names())}")
            setattr(settings, name, kwargs[name])
        return settings


@dataclasses.dataclass
class Settings(metaclass=_AcceptsTRLOnlyFields):
    trl_only_fields: ClassVar[Mapping[str, TRLOnlyField]] = {}  # TRL's fields that burnish does not act on.
    resume_safe_fields: ClassVar[frozenset[str]] = frozenset()  # A resumed run may change these without a notice.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, field in vars(cls).items():  # `option` cannot see the annotation that its FlagAction needs.
            if isinstance(field, dataclasses.Field) and field.metadata.get("action") is FlagAction:
                action = partial(FlagAction, field, cls.__annotations__[name])
                field.metadata = MappingProxyType(field.metadata | {"action": action})

    @classmethod
    def names(cls) -> list[str]:
        """Return every name that the constructor accepts."""
        return [*field_types(cls), *cls.trl_only_fields]

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise if fields that are valid on their own conflict with one another."""

    def __setattr__(self, name: str, value: object) -> None:
        config_class: type = type(self)
        if name in field_types(config_class):
            try:
                value = _validator(config_class, name).validate_python(value)
            except ValidationError as error:
                raise InputError(f"{name} cannot be {_SHORT.repr(value)}: {_describe(error, name)}.") from None
        elif name in self.trl_only_fields:
            self.trl_only_fields[name].check(name, value)
        elif not name.startswith("_") and (suggestion := suggest(name, self.names())):
            raise InputError(f"{config_class.__name__} has no field {name!r}.{suggestion}")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self.trl_only_fields:  # Callbacks written for transformers read these.
            return self.trl_only_fields[name].default
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    def to_dict(self) -> dict[str, JsonValue]:
        """Return the fields as JSON values, without access tokens."""
        return {field.name: _to_json(getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


def _to_json(value: object) -> JsonValue:
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items() if key != "token"}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)
