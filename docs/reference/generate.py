"""Writes the reference pages in this folder from the code. Run it after changing a field, a flag or a docstring."""

import dataclasses
import inspect
import json
import re
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import burnish
from burnish import cli
from burnish.cli import parser
from burnish.config.flags import type_members
from burnish.config.settings import field_types

HERE = Path(__file__).parent
PINNED = HERE.parents[1] / "tests" / "fixtures" / "public.json"  # It says which members of a class are public.
MODULES = ("burnish", "burnish.rewards", "burnish.environments", "burnish.kernels", "burnish.memory")
METHODS = [*(method.name for method in burnish._METHODS.values()), "SAE"]
CONFIGS = {name: getattr(burnish, f"{name}Config") for name in METHODS}
SCRIPT_CONFIGS = (burnish.ModelConfig, burnish.ScriptArguments, burnish.DatasetMixtureConfig)
TAKE_A_METHOD = ("data", "plan", "verify")
TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "str", dict: "dict", list: "list"}
SHARED_FLAGS = {  # These classes hold flags of several commands, and each has a section of this title.
    "DatasetArguments": "Dataset flags",
    "RunArguments": "Run flags",
    "Launch": "Launch flags",
    "RewardArguments": "Reward flags",
    "ToolArguments": "Tool flags",
    "ReferenceArguments": "Reference model flags",
    "CaptureConfig": "Activation flags",
}
NOTICE = "<!-- generate.py writes this page from the code. Do not edit it by hand. -->"
CONFIGS_INTRO = """# Config fields

```python
from burnish import DPOConfig

print(DPOConfig("aligned", beta=0.2, batch_size=32).to_json_string())
```

Every field is also a flag of the method's [command](commands.md) and a key of its YAML file. A field that several
configs share is listed once. If it is listed again in a section for fewer configs, that entry applies to them."""
COMMANDS_INTRO = """# Commands

```sh
burnish sft --help
```

`--config FILE` reads a command's settings from [a YAML file](../files.md#yaml-files), and flags override that file.
A flag may be spelled with dashes in place of underscores. A `bool` flag without a value means true, and a list is
given as several words. The exit status is 2 after bad input and 1 after any other error."""
API_INTRO = """# Functions and classes

```python
import burnish

print(burnish.is_conversational({"messages": [{"role": "user", "content": "Hello."}]}))
```

This page lists every public function and class but the configs, which have [a page of their own](configs.md). The
signatures leave out the type hints, which `help()` shows."""


def listed(words):
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def link(title, page=""):
    return f"[{title}]({page}#{re.sub(r'[^a-z0-9_ -]', '', title.lower()).replace(' ', '-')})"


def prose(text):
    """Escape what Markdown would take for HTML, outside of code spans."""
    return "`".join(part if at % 2 else part.replace("<", "&lt;") for at, part in enumerate(text.split("`")))


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(prose(cell).replace('|', '&#124;') for cell in line)} |" for line in lines)


def describe_type(hint):
    members = type_members(hint)
    kinds = [name for kind, name in TYPE_NAMES.items() if kind in members and kind is not list]
    kinds = ["dict"] if dict in members else kinds
    choices = [f"`{member}`" for member in members if isinstance(member, str)]
    single = ", ".join(dict.fromkeys([*kinds, *choices]))
    return (f"one or more of {single}" if single else "list") if list in members else single


def field_table(config, names, prefix=""):
    rows = []
    for name in names:
        field = config.__dataclass_fields__[name]
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        shown = "" if default is None or default in ([], "") else f"`{default}`"
        rows.append([f"`{prefix}{name}`", describe_type(field_types(config)[name]), shown, field.metadata["help"]])
    return table(["Flag" if prefix else "Field", "Type", "Default", "Meaning"], rows)


def users_title(names, kind):
    """Name a set of methods, as the title of what they share."""
    if set(METHODS) - set(names) <= {"SAE"}:
        return f"All {kind.lower()}s" + f" except SAE{kind}" * ("SAE" not in names)
    return f"{names[0]}{kind}" if len(names) == 1 else listed(names)


def configs_page():
    sections = defaultdict(dict)  # For each set of methods, the class that declares each of their fields.
    for owner in dict.fromkeys(base for config in CONFIGS.values() for base in reversed(config.__mro__)):
        users = tuple(name for name, config in CONFIGS.items() if issubclass(config, owner))
        users = users[:1] if owner in CONFIGS.values() else users  # Its subclasses link to its own section.
        if dataclasses.is_dataclass(owner):
            sections[users] |= {name: owner for name in inspect.get_annotations(owner) if name in field_types(owner)}
    shared = sorted((users for users in sections if len(users) > 1 and sections[users]), key=len, reverse=True)
    for name, config in CONFIGS.items():
        bases = [link(users_title(users, "Config")) for users in shared if name in users]
        bases += [link(base.__name__) for base in config.__bases__ if base in CONFIGS.values()]
        yield f"## {name}Config\n\n{config.__doc__} It also has the fields in these sections: {'; '.join(bases)}."
        if own := sections[name,]:
            yield field_table(config, own)
    for users in shared:
        owner = max(sections[users].values(), key=lambda owner: len(owner.__mro__))
        yield f"## {users_title(users, 'Config')}\n\n{field_table(owner, sections[users])}"
    for config in SCRIPT_CONFIGS:
        yield f"## {config.__name__}\n\n{config.__doc__}\n\n{field_table(config, field_types(config))}"
    yield from trl_only_fields()


def trl_only_fields():
    users = defaultdict(list)
    for title, config in (CONFIGS | {config.__name__: config for config in SCRIPT_CONFIGS}).items():
        for name, entry in config.trl_only_fields.items():
            if name not in field_types(config):
                effect = f"Refused. {entry.advice}" if entry.advice else f"Accepted. {entry.note or ''}".strip()
                users[effect, name].append(title)
    rows = defaultdict(list)
    for (effect, name), titles in users.items():
        rows["All" if titles == METHODS else ", ".join(titles), effect].append(f"`{name}`")
    yield "## TRL's other fields"
    yield "An accepted field cannot change the result here. A refused one would, so it may only have its default value."
    yield table(["Fields", "Configs", "What happens"], [[", ".join(rows[key]), *key] for key in sorted(rows)])


def parser_of(command):
    """Return a command's usage, its classes of flags and the class that takes each flag."""
    with patch.object(parser, "_add_flags", side_effect=SystemExit) as add_flags, suppress(SystemExit):
        cli.main([command, *["sft"] * (command in TAKE_A_METHOD)])
    found, classes, owners = add_flags.call_args.args
    return found.prog, classes, owners


def commands_page():
    summaries = {name: method.summary for name, method in burnish._METHODS.items()}
    summaries |= {name: tool[-1] for name, tool in cli._TOOLS.items()}
    yield table(["Command", "Purpose"], [[link(f"burnish {name}"), text] for name, text in summaries.items()])
    shared = {}
    for command, summary in summaries.items():
        usage, classes, owners = parser_of(command)
        if command in TAKE_A_METHOD:
            usage, classes = f"burnish {command} METHOD", [cls for cls in classes if cls not in parser_of("sft")[1]]
        links, own = [], []
        for cls in classes:
            if cls.__name__ in burnish.__all__:
                links.append(link(cls.__name__, "configs.md"))
            elif cls.__name__ in SHARED_FLAGS:
                links.append(link(SHARED_FLAGS[cls.__name__]))
                shared[SHARED_FLAGS[cls.__name__]] = cls
            else:
                own.append(field_table(cls, [name for name in field_types(cls) if owners[name] is cls], "--"))
        takes = f" It {'also ' * bool(own)}takes the flags in {listed(links[::-1])}." if links else ""
        takes = " It takes all flags of that method's command." if command in TAKE_A_METHOD else takes
        yield f"## burnish {command}\n\nUsage: `{usage} [flags]`\n\n{summary}{takes}"
        if own:
            yield "\n".join([own[0], *(each.split("\n", 2)[2] for each in own[1:])])
    for title, cls in shared.items():
        yield f"## {title}\n\n{field_table(cls, field_types(cls), '--')}"


def signature(name, function):
    words, has_star = [], False
    for each in inspect.signature(function).parameters.values():
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words += ["*"] * (each.kind == each.KEYWORD_ONLY and not has_star)
        has_star |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        default = getattr(each.default, "__name__", None) or repr(each.default)
        words += [stars + each.name + f"={default}" * (each.default is not each.empty)] * (each.name != "self")
    return f"`{name}({', '.join(words)})`"


def member_rows(cls, pinned):
    """Yield the call or the name of each public member, and its docstring."""
    for name in sorted(word[1:] for word in pinned.split() if word.startswith(".") and "(" not in word):
        found = [vars(base)[name] for base in cls.__mro__ if name in vars(base) and "burnish" in base.__module__]
        routines = [each for each in found if inspect.isroutine(each) or isinstance(each, property)]
        text = next((" ".join(each.__doc__.split()) for each in routines if each.__doc__), "")
        if routines and callable(getattr(cls, name)):  # An override that only passes its arguments on says nothing.
            calls = (signature(name, getattr(base, name)) for base in cls.__mro__ if hasattr(base, name))
            yield next(call for call in calls if "(*args, **kwargs)" not in call), text
        else:
            yield f"`{name}`", text


def api_page():
    pinned, trainers = json.loads(PINNED.read_bytes()), defaultdict(list)
    for module in map(import_module, MODULES):
        yield f"## {module.__name__}\n\n{prose(inspect.getdoc(module))}"
        for name in sorted(module.__all__, key=str.lower):
            if dataclasses.is_dataclass(value := getattr(module, name)):
                continue
            call = f"`{name}`" if value is burnish.BurnishError else signature(name, value)
            yield f"### {name}\n\n{call}\n\n{prose(inspect.cleandoc(value.__doc__ or ''))}".strip()
            rows = list(member_rows(value, pinned.get(f"{module.__name__}.{name}", "")))
            if name.endswith("Trainer"):
                for row in rows:
                    trainers[row].append(name.removesuffix("Trainer"))
            elif rows:
                yield table(["Member", "Meaning"], rows)
    yield "## Members of the trainers"
    sections = defaultdict(list)
    for row, names in trainers.items():
        sections[tuple(sorted(names, key=METHODS.index))].append(row)
    for names in sorted(sections, key=lambda names: (-len(names), names)):
        yield f"### Members of {users_title(names, 'Trainer').replace('All ', 'all ')}"
        if described := sorted(row for row in sections[names] if row[1]):
            yield table(["Member", "Meaning"], described)
        if attributes := sorted(name for name, text in sections[names] if not text):
            yield f"Attributes: {', '.join(attributes)}."


def pages():
    """Return the text of each page by its file name."""
    parts = {"configs.md": [CONFIGS_INTRO, *configs_page()], "commands.md": [COMMANDS_INTRO, *commands_page()]}
    parts["api.md"] = [API_INTRO, *api_page()]
    return {name: "\n\n".join([*blocks, NOTICE]) + "\n" for name, blocks in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (HERE / name).write_text(text, encoding="utf-8")
