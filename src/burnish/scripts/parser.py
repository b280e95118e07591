"""`TrlParser`, which is transformers' HfArgumentParser with a `--config` file."""

import sys
from argparse import Action, ArgumentParser, _SubParsersAction
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Any, get_type_hints

from transformers import HfArgumentParser

from burnish.config.settings import Settings, setting_types, user_path
from burnish.config.training import TrainingConfig
from burnish.config.yaml_file import parse_settings
from burnish.utils import InputError, logger, suggest
from burnish.utils.text import read_text_file
from burnish.utils.yaml_text import MAX_MEGABYTES


class TrlParser(HfArgumentParser):
    """Makes flags of the fields of dataclasses, and reads their defaults from the YAML file of `--config`."""

    def __init__(self, dataclass_types: type | Iterable[type] | None = None, **kwargs: Any) -> None:
        classes = [dataclass_types] if isinstance(dataclass_types, type) else list(dataclass_types or ())
        if owners := [cls.__name__ for cls in classes if "config" in _flag_names(cls)]:
            raise InputError(f"{owners[0]} has a field named 'config', but --config names the YAML file. Rename it.")
        # burnish has fields that TRL lacks, such as batch_size. A script's own field of such a name keeps the flag.
        ours = {name for cls in classes if issubclass(cls, TrainingConfig) for name in _flag_names(cls)}
        taken = ours & {name for cls in classes if not issubclass(cls, TrainingConfig) for name in _flag_names(cls)}
        hints = (setting_types(cls).items() for cls in classes if issubclass(cls, Settings))
        self._hints = {name: hint for items in hints for name, hint in items if name not in taken}
        classes = [_without(cls, taken) if taken and issubclass(cls, TrainingConfig) else cls for cls in classes]
        super().__init__(classes, **kwargs)

    def parse_args_and_config(
        self, args: Iterable[str] | None = None, return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True, separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:  # fmt: skip
        """Return an instance of each dataclass. Flags override the `--config` file, whose `env` block is exported.

        With `return_remaining_strings`, a list of what no field takes follows: the file's words and then the flags', or
        one list of each with `separate_remaining_strings`.
        """
        finder = ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, flags = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
        unknown = [] if found.config is None else self.set_defaults_with_config(**self._read_config(found.config))
        if not return_remaining_strings:
            for flag in unknown[::2]:
                self._report_unknown(flag.removeprefix("--"), found.config, fail_with_unknown_args)
        parsed = self.parse_args_into_dataclasses(flags, return_remaining_strings)
        for config in parsed:
            if isinstance(config, TrainingConfig):
                _start_accelerate(config)
        if not return_remaining_strings:
            return parsed
        *instances, remaining = parsed
        return (*instances, unknown, remaining) if separate_remaining_strings else (*instances, unknown + remaining)

    def set_defaults_with_config(self, **kwargs: object) -> list[str]:
        """Make these the defaults, in subparsers too. Return those that no flag takes, as the words of flags."""
        actions = [action for action in _all_actions(self) if action.dest in kwargs]
        for action in actions:
            action.default, action.required = kwargs[action.dest], False
        known = {action.dest for action in actions}
        return [word for name, value in kwargs.items() if name not in known for word in (f"--{name}", str(value))]

    def _report_unknown(self, name: str, file: str, fails: bool) -> None:
        problem = f"{file}: there is no setting {name!r}"
        suggestion = suggest(name, {action.dest for action in _all_actions(self)})
        if fails:
            raise InputError(f"{problem}.{suggestion}")
        logger.warning(f"{problem}, so it has no effect.{suggestion}")

    def _read_config(self, name: str) -> dict[str, object]:
        path = Path(user_path(name, "config"))
        parsers = [parser for parser in _all_parsers(self) if isinstance(parser, TrlParser)]
        hints = {name: hint for parser in parsers for name, hint in parser._hints.items()}
        return parse_settings(_read_text(path), path, hints)


def _read_text(path: Path) -> str:
    # The tests of a script often replace the built-in `open` to give it a file.
    with suppress(OSError, UnicodeError), open(path, encoding="utf-8-sig") as file:  # noqa: PTH123
        if len(text := file.read(MAX_MEGABYTES * 10**6 + 1)) <= MAX_MEGABYTES * 10**6:
            return text
    return read_text_file(path, MAX_MEGABYTES)  # It detects other encodings, or says what is wrong.


def _flag_names(cls: type) -> list[str]:
    return [field.name for field in fields(cls) if field.init]


def _without(config_class: type, names: Collection[str]) -> type:
    """Return a dataclass that lacks these fields, and whose constructor returns an instance of `config_class`."""
    hints = get_type_hints(config_class)
    kept = [(field.name, hints[field.name], copy(field)) for field in fields(config_class) if field.name not in names]
    namespace = {"__new__": lambda _, **values: config_class(**values)}
    return make_dataclass(config_class.__name__, kept, namespace=namespace, init=False)


def _all_parsers(parser: ArgumentParser) -> Iterator[ArgumentParser]:
    yield parser
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for subparser in action.choices.values():
                yield from _all_parsers(subparser)


def _all_actions(parser: ArgumentParser) -> list[Action]:
    actions = (action for member in _all_parsers(parser) for action in member._actions)
    return [action for action in actions if not isinstance(action, _SubParsersAction)]


def _start_accelerate(args: TrainingConfig) -> None:
    """Scripts log through accelerate, which raises without the state that TRL's configs set up."""
    from accelerate import PartialState

    from burnish.distributed.world import init_distributed

    init_distributed(args.device, args.ddp_timeout)  # accelerate then joins this group instead of making its own.
    if not PartialState._shared_state:
        PartialState(cpu=args.device.type == "cpu")
