"""The tools and environments of a run, with TRL's meanings: which a row gets, their pool, and their rewards."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeAlias

from burnish.config.online import GroupConfig
from burnish.data.batching import Task
from burnish.data.messages import Text
from burnish.data.prompts import Prompt, PromptPreprocessor
from burnish.data.response_templates import ensure_response_template
from burnish.data.rows import BadRowError, Row
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import ProcessingClass
from burnish.rollout.reward_models import RewardFunction
from burnish.rollout.tool_calls import Tool, tool_name, tool_schemas
from burnish.utils import InputError, suggest
from burnish.utils.fingerprint import fingerprint

Environment: TypeAlias = Any  # the user's own object, with `reset`, its tools, and perhaps `get_reward`
EnvironmentFactory: TypeAlias = Callable[[], Environment] | Mapping[str, Callable[[], Environment]] | None
EMPTY_PROMPT = [{"role": "user", "content": ""}]
GROUP_SEED: ContextVar[int] = ContextVar("group_seed")  # It is set while `reset` runs.


class Toolbox:
    """A run's tools, with its pool of environments.

    An environment serves one episode at a time, and is made once and reset often.
    """

    def __init__(self, tools: Iterable[Tool] | Tool | None, factory: EnvironmentFactory) -> None:
        tools = () if tools is None else tools
        self._tools = list(tools) if isinstance(tools, Iterable) else [tools]
        self.is_routed = isinstance(factory, Mapping)  # The column `environment` then names each row's.
        self.factories: dict[str | None, Any] = {} if factory is None else {None: factory}
        if isinstance(factory, Mapping):
            if not factory:
                raise InputError("environment_factory is an empty dict. Leave it out, or name an environment.")
            self.factories = dict(factory.items())
        self.latest: list[Environment] | None = None  # those of the episodes that began last
        self._idle = {name: [self._make(name)] for name in self.factories}
        samples = {name: idle[0] for name, idle in self._idle.items()} or {None: None}
        self._schemas = {name: tool_schemas([*self._tools, *_methods(each)]) for name, each in samples.items()}
        self.all_tools = [*self._tools, *(method for each in samples.values() for method in _methods(each))]
        scored = dict.fromkeys(type(each) for each in samples.values() if hasattr(each, "get_reward"))
        self.reward_functions = list(map(_reward_function, scored))

    @property
    def has_environments(self) -> bool:
        """Whether the run has an `environment_factory`."""
        return bool(self.factories)

    @property
    def digest(self) -> str:
        """A fingerprint of all that the tools add to a prompt."""
        return fingerprint([repr(self._schemas), self.has_environments])

    def schemas(self, row: Row) -> list[dict[str, Any]]:
        """Return the tools that a row's prompt shows."""
        return self._schemas[self._name(row)]

    def with_tools(self, row: Row) -> Row:
        """Return the row from which a template gets those tools."""
        return replace(row, values={**row.values, "tools": schemas}) if (schemas := self.schemas(row)) else row

    def tools(self, environment: Environment) -> dict[str, Tool]:
        """Return all that an episode can call."""
        return {tool_name(tool): tool for tool in (*self._tools, *_methods(environment))}

    def acquire(self, row: Row) -> Environment:
        """Return an idle or a new environment for a row, or None if the run has none."""
        if not self.has_environments:
            return None
        name = self._name(row)
        return self._idle[name].pop(0) if self._idle[name] else self._make(name)

    def release(self, row: Row, environment: Environment) -> None:
        """Put back an environment whose episode is over."""
        if environment is not None:
            self._idle[self._name(row)].append(environment)

    def _name(self, row: Row) -> str | None:
        name = row["environment"] if self.is_routed else None
        if self.is_routed and not (isinstance(name, str | int) and name in self.factories):
            known = [str(each) for each in self.factories]
            problem = f"its environment {name!r} is not among those of environment_factory: {', '.join(known)}"
            raise BadRowError(f"{problem}.{suggest(str(name), known)}")
        return name

    def _make(self, name: str | None) -> Environment:
        if not callable(factory := self.factories[name]):
            raise InputError(f"environment_factory is a class or a function, not {type(factory).__name__}.")
        environment = factory()
        if not callable(getattr(environment, "reset", None)):
            raise InputError(f"An environment needs a method reset, which {type(environment).__name__} lacks.")
        return environment


def _methods(environment: Environment) -> list[Tool]:
    """They are looked up in the class, because reading an instance would evaluate its properties."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]


def _reward_function(kind: type[Environment]) -> RewardFunction:
    """Return `get_reward` as a reward function, which abstains from the episodes of other classes."""
    takes_completion = "completion" in inspect.signature(kind.get_reward).parameters

    def start(environments: Sequence[Environment], completions: Sequence[Text], **columns: object) -> list[Any]:
        return [
            each.get_reward(**{"completion": text} if takes_completion else {}) if type(each) is kind else None
            for each, text in zip(environments, completions, strict=True)
        ]

    async def gather(**columns: Any) -> list[object]:
        return await asyncio.gather(*(asyncio.sleep(0) if each is None else each for each in start(**columns)))

    function: Any = gather if inspect.iscoroutinefunction(kind.get_reward) else start
    function.__name__ = kind.__name__
    return function


class ToolPromptPreprocessor(PromptPreprocessor):
    """Renders each prompt with its tools. With an environment a row needs no prompt, since `reset` can give one."""

    def __init__(self, tokenizer: ProcessingClass, args: GroupConfig, keep_columns: bool, toolbox: Toolbox) -> None:
        super().__init__(tokenizer, args, keep_columns)
        self._toolbox = toolbox
        if toolbox.all_tools:
            ensure_response_template(self.text.template)

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[Prompt]:
        if self._toolbox.schemas(row) and isinstance(row.get("prompt"), str):
            raise BadRowError("a prompt with tools must be a list of messages, since only a chat can show them")
        prompt = yield from super().encode(self._toolbox.with_tools(row), stats, training)
        return replace(prompt, row=row)

    def _prompt_and_completion(self, row: Row) -> tuple[Text, Text | None]:
        is_left_to_reset = self._toolbox.has_environments and "prompt" not in row and "messages" not in row
        return (EMPTY_PROMPT, None) if is_left_to_reset else super()._prompt_and_completion(row)

    def cache_key(self, training: bool) -> str | None:
        key = super().cache_key(training)
        return key and key + self._toolbox.digest
