"""The base class of every config. Its fields are validated whenever they are set, and can be read from flags."""

import dataclasses
import inspect
import json
import os
import re
import reprlib
from argparse import SUPPRESS
from collections.abc import Mapping
from copy import copy
from decimal import Decimal
from functools import cache, partial
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, get_type_hints

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from burnish.config.flags import FlagAction, type_members
from burnish.config.trl_fields import TRLOnlyField
from burnish.utils import InputError, logger, suggest
from burnish.utils.yaml_text import MAX_DEPTH

_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4000
_OPTIONS: set[dataclasses.Field] = set()  # the fields that `option` declared, unlike those of a user's subclass
_TRL_ONLY: set[dataclasses.Field] = set()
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


def _wrap_scalar(value: Any) -> Any:
    """Wrap a single string, path or number in a list. Anything else is left to validation."""
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def as_list(value: Any) -> list[Any]:
    """Return None, one item, or a list or tuple of items as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_entries(value: Any) -> list[Any]:
    """Return one entry or several as a list. A flag gives JSON, of an entry or of a list of them."""
    entries = (_parse_json(each) for each in (value if isinstance(value, list | tuple) else [value]))
    return [entry for each in entries for entry in (each if isinstance(each, list) else [each])]


OneOrMore = BeforeValidator(_wrap_scalar)
Whole = BeforeValidator(_parse_whole_number)
Count = Annotated[int, Field(ge=1), Whole]
Index = Annotated[int, Field(ge=0), Whole]
AtLeastTwo = Annotated[int, Field(ge=2), Whole]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Floats = Annotated[list[float], OneOrMore]
Size = Annotated[Positive, BeforeValidator(_parse_size)]
Entries = Annotated[list[Any], BeforeValidator(_parse_entries)]
Kwargs = Annotated[dict[str, Any], BeforeValidator(_parse_json)]
_PathName = BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
PathStr = Annotated[str, _PathName, AfterValidator(_check_path)]


def option(default: object, help: str, repr: bool = True, flag: bool = True) -> Any:
    """Declare a field with its `--help` text. Without `flag`, HfArgumentParser leaves its name to another class."""
    _OPTIONS.add(field := _flag_field(default, help, repr=repr, init=flag))
    return field


def _flag_field(default: object, help: str, **options: Any) -> dataclasses.Field:
    # HfArgumentParser reads a field that is true by default itself, and adds its --no_ flag.
    metadata = {"help": help} if default is True else {"help": help, "action": FlagAction}
    options |= {"default_factory": default.copy} if isinstance(default, list | dict) else {"default": default}
    return dataclasses.field(metadata=metadata, **options)


@cache
def field_types(config_class: type) -> dict[str, type]:
    """Return the type hint, with its constraints, of each field that is not TRL-only."""
    hints = get_type_hints(config_class, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class) if field not in _TRL_ONLY}


@cache
def option_types(config_class: type) -> dict[str, type]:
    """Return the type hints of burnish's own fields, even of those that a user's subclass declares again."""
    owners = [owner for owner in reversed(config_class.__mro__) if dataclasses.is_dataclass(owner)]
    declared = ((owner, field) for owner in owners for field in dataclasses.fields(owner) if field in _OPTIONS)
    return {field.name: field_types(owner)[field.name] for owner, field in declared}


@cache
def setting_types(config_class: type["Settings"]) -> dict[str, type]:
    """Return the types by which a YAML file is read. A TRL-only field has none, but may be unset."""
    return dict.fromkeys(config_class.trl_only_fields, type(None)) | option_types(config_class)


@cache
def _validators(config_class: type, name: str) -> list[TypeAdapter[object]]:
    """Return the validator of burnish's type for a field, and then that of a subclass's type."""
    rules = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    hint = field_types(config_class)[name]
    own_hint = option_types(config_class).get(name, hint)
    # pydantic takes no rules for a bare dataclass, but does for one in a union.
    hints: list[Any] = [own_hint] if own_hint == hint else [own_hint, hint]
    return [TypeAdapter(hint | None if dataclasses.is_dataclass(hint) else hint, config=rules) for hint in hints]


def _validate(config_class: type, name: str, value: object) -> object:
    errors = []
    for validator in _validators(config_class, name):
        try:
            return validator.validate_python(value)
        except ValidationError as error:
            errors.append(error)
    if name not in option_types(config_class):
        return value  # A script's own hints are often loose, as in `path: str = None`.
    raise InputError(f"{name} cannot be {_SHORT.repr(value)}: {_describe(errors[0], name)}.")


def _describe(error: ValidationError, name: str) -> str:
    """Return why a value is refused. Of a union's faults, a wrong type says the least."""
    fault = min(error.errors(), key=lambda fault: fault["type"].endswith(("_type", "bool_parsing")))
    reason = fault["msg"].replace("Input should", "it should").removeprefix("Value error, ")
    if fault["type"] == "less_than_equal":
        reason = f"it should be at most {fault['ctx']['le']:,.13g}"
    return ": ".join([*(key for key in fault["loc"] if name == "datasets" and isinstance(key, str)), reason])


class _ChecksNames(type):
    def __call__(cls: Any, *args: object, **kwargs: object) -> Any:
        settings = object.__new__(cls)
        for name in kwargs.keys() - inspect.signature(cls.__init__).parameters.keys():
            if name not in cls.names():
                raise InputError(f"{cls.__name__} has no field {name!r}.{suggest(name, cls.names())}")
            if not cls.__dataclass_fields__[name].init:
                setattr(settings, name, kwargs.pop(name))
        settings.__init__(*args, **kwargs)
        return settings


@dataclasses.dataclass
class Settings(metaclass=_ChecksNames):
    """A dataclass whose fields are validated whenever they are set, and which refuses a misspelled name."""

    trl_only_fields: ClassVar[Mapping[str, TRLOnlyField]] = {}  # TRL's fields that burnish does not act on.
    resume_safe_fields: ClassVar[frozenset[str]] = frozenset()  # A resumed run may change these without a notice.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        hints = inspect.get_annotations(cls)
        inherited = {name for base in cls.__mro__ for name in getattr(base, "__dataclass_fields__", ())}
        for name, entry in vars(cls).get("trl_only_fields", {}).items():  # HfArgumentParser has flags for fields only.
            if name not in inherited and not hasattr(cls, name):
                hidden = _flag_field(entry.default, SUPPRESS, kw_only=True, repr=False, compare=False, hash=False)
                _TRL_ONLY.add(hidden)
                setattr(cls, name, hidden)
                cls.__annotations__ = hints = hints | {name: bool if entry.default is True else object}
        for name, field in vars(cls).items():  # `option` cannot see the annotation that its FlagAction needs.
            if isinstance(field, dataclasses.Field) and field.metadata.get("action") is FlagAction:
                # What burnish decides by itself may be true by default in TRL, which gives it a --no_ flag.
                is_automatic = bool in type_members(hints[name]) and field.default is not False
                metadata = {
                    "action": partial(FlagAction, field, hints[name]),
                    "aliases": [f"--no_{name}"] if is_automatic else [],
                }
                field.metadata = MappingProxyType(field.metadata | metadata)

    @classmethod
    def names(cls) -> list[str]:
        """Return every name that the constructor accepts."""
        return [*field_types(cls), *cls.trl_only_fields]

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise if fields that are valid on their own conflict with one another."""

    def report_unused(self) -> None:
        """Say which of the fields that are set would have an effect in TRL, and have none here."""
        for name, entry in self.trl_only_fields.items():
            if entry.note and (value := entry.changed_part(getattr(self, name))) is not None:
                logger.info(f"{name}={value!r} has no effect. {entry.note}")

    def __setattr__(self, name: str, value: object) -> None:
        config_class: type = type(self)
        if name in field_types(config_class):
            value = _validate(config_class, name, value)
        elif name in self.trl_only_fields:
            self.trl_only_fields[name].check(name, value)
        elif not name.startswith("_") and (suggestion := suggest(name, self.names())):
            raise InputError(f"{config_class.__name__} has no field {name!r}.{suggestion}")
        super().__setattr__(name, value)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        # HfArgumentParser asks the class for its fields, and `dataclasses.replace` asks the instance.
        return {key: _as_argument(field) for key, field in value.items()} if name == "__dataclass_fields__" else value

    def to_dict(self) -> dict[str, JsonValue]:
        """Return the fields as JSON values, without access tokens."""
        return {field.name: _to_json(getattr(self, field.name)) for field in dataclasses.fields(self) if field.repr}

    def to_json_string(self) -> str:
        """Return `to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), indent=2)


def _as_argument(field: dataclasses.Field) -> dataclasses.Field:
    """Return a field with `init` set if it was unset only to have no flag, since the constructor does take it."""
    if field in _OPTIONS and not field.init:
        field = copy(field)
        field.init = True
    return field


def _to_json(value: object) -> JsonValue:
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items() if key != "token"}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)
