"""Tools: their schemas, and running a model's calls so that no failure of theirs can end the run."""

import asyncio
import inspect
import json
import pickle
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from burnish.config.online import GroupConfig
from burnish.data.messages import Message
from burnish.data.transcript import text_of
from burnish.utils import InputError, first_line, logger
from burnish.utils.own_random import own_random
from burnish.utils.threads import run_coroutine, run_in_thread

Tool = Callable[..., Any]  # The user's own, so what it returns is checked at run time.
_MAX_ERROR_CHARS, _MAX_NAME_CHARS = 1000, 128
_UNKNOWN = "unknown"


class ToolCall(NamedTuple):
    """A call that the model has written."""

    name: str
    arguments: Mapping[str, object]
    error: str = ""  # why it cannot be made
    seed: int = 0  # for what the tool draws from the module `random`


class ToolResult(NamedTuple):
    """What a call has returned, or the error that the model is shown in its place."""

    name: str
    content: str | list[Any]
    has_failed: bool = False

    @classmethod
    def failure(cls, name: str, reason: str) -> "ToolResult":
        """Return the result in which TRL tells a model of an error."""
        return cls(name, str({"error": reason[:_MAX_ERROR_CHARS]}), True)


@dataclass
class EpisodeTools:
    """All that one episode can call."""

    by_name: Mapping[str, Tool]
    environment: object = None
    last_call: Future[Any] | None = None  # to a plain method of the environment

    @property
    def is_busy(self) -> bool:
        """Return whether a call that has timed out may still be changing the environment."""
        return self.last_call is not None and not self.last_call.done()

    def is_method(self, name: str) -> bool:
        """Return whether a tool is a method of the episode's environment."""
        return self.environment is not None and getattr(self.by_name.get(name), "__self__", None) is self.environment


def tool_schemas(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    """Return the JSON schema of each tool: its attribute `json_schema`, or else what its hints and docstring say."""
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        if not callable(tool) or not (hasattr(tool, "__name__") or hasattr(tool, "json_schema")):
            advice = " Give it the attribute json_schema, or wrap it in such a function." if callable(tool) else ""
            raise InputError(
                f"tools holds functions with type hints and a docstring, not {type(tool).__name__}.{advice}"
            )
        try:
            schema = getattr(tool, "json_schema", None) or get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            advice = "A tool needs type hints, and a docstring that describes each argument under `Args:`."
            raise InputError(f"{first_line(error).rstrip('.!')}. {advice}") from None
        if not isinstance(schema, dict) or "name" not in schema.get("function", schema):
            form = "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': ...}}"
            raise InputError(f"A tool's json_schema must have the form {form}.")
        if schemas.setdefault(tool_name(tool), schema) is not schema:
            raise InputError(f"Two tools have the name {tool_name(tool)!r}, so a model could call only one.")
    return list(schemas.values())


def tool_name(tool: Tool) -> str:
    """Return the name by which the model calls a tool."""
    schema = getattr(tool, "json_schema", None)
    return str(schema.get("function", schema)["name"] if schema else tool.__name__)


def calls_of(message: Message, is_malformed: bool) -> list[ToolCall]:
    """Return a turn's calls. `is_malformed` says that it has one more, which could not be parsed."""
    calls = []
    for call in message.get("tool_calls") or ():
        function, kind = call.get("function", call), call.get("type", "function")
        error = "" if isinstance(function["arguments"], dict) else "The arguments must be an object."
        error = error if kind == "function" else f"Unsupported tool call type: {kind}"
        calls.append(ToolCall(function["name"][:_MAX_NAME_CHARS], function["arguments"], error))
    if is_malformed:
        calls.append(ToolCall(_UNKNOWN, {}, "The tool call is malformed."))
    return calls


class ToolRunner:
    """Runs calls beside the sampler: a plain function in a thread of its own, and an async one on the users' loop."""

    def __init__(self, args: GroupConfig) -> None:
        self._args = args
        self._threads = asyncio.Semaphore(args.tool_threads)
        self._reported: set[tuple[str, str]] = set()

    def start(self, calls: Sequence[ToolCall], tools: EpisodeTools) -> Future[list[ToolResult]]:
        """Start the calls of one turn. Those to the environment share its state, and so keep their order."""
        if not self._args.tool_threads:
            done: Future[list[ToolResult]] = Future()
            done.set_result([self._call_here(call, tools) for call in calls])
            return done

        async def call_all() -> list[ToolResult]:
            in_order = asyncio.Lock()

            async def call_one(call: ToolCall) -> ToolResult:
                async with in_order if tools.is_method(call.name) else nullcontext():
                    return await self._call(call, tools)

            return await asyncio.gather(*map(call_one, calls))

        return run_coroutine(call_all, "tools")  # A tool that blocks the users' loop must still time out.

    def _call_here(self, call: ToolCall, tools: EpisodeTools) -> ToolResult:
        result = _refusal(call, tools) or self._call_plain(call, tools.by_name[call.name])
        return run_coroutine(partial(self._finish, call, result), "tools").result()

    async def _call(self, call: ToolCall, tools: EpisodeTools) -> ToolResult:
        if refusal := _refusal(call, tools):
            return refusal
        if inspect.iscoroutinefunction(tool := tools.by_name[call.name]):
            return await self._finish(call, self._call_plain(call, tool))  # That call only binds the arguments.
        async with self._threads:  # The wait for a thread does not count toward the timeout.
            future = run_in_thread(partial(self._call_plain, call, tool))
            if tools.is_method(call.name):
                tools.last_call = future
            result = await self._wait(call, future)
        return await self._finish(call, result)

    async def _finish(self, call: ToolCall, result: ToolResult | Awaitable[object]) -> ToolResult:
        if isinstance(result, ToolResult):
            return result
        return await self._wait(call, run_coroutine(partial(self._await, call, result)))

    async def _wait(self, call: ToolCall, future: Future[Any]) -> Any:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), self._args.tool_timeout)
        except TimeoutError:
            self._report(call.name, "timeout", f"ran past tool_timeout={self._args.tool_timeout:g}")
            return ToolResult.failure(call.name, f"Timed out after {self._args.tool_timeout:g} s.")
        except (asyncio.CancelledError, KeyboardInterrupt) as error:
            if not future.done():
                raise
            return ToolResult.failure(call.name, type(error).__name__)

    def _call_plain(self, call: ToolCall, tool: Tool) -> ToolResult | Awaitable[object]:
        try:
            with own_random(Random(call.seed)):
                value = tool(**call.arguments)
            return value if inspect.isawaitable(value) else self._result(call.name, value)
        except BaseException as error:  # Code that a tool runs may call `exit()`.
            if isinstance(error, KeyboardInterrupt) and not self._args.tool_threads:
                raise
            return self._failure(call.name, error)

    async def _await(self, call: ToolCall, awaitable: Awaitable[object]) -> ToolResult:
        try:
            with own_random(Random(call.seed)):
                return self._result(call.name, await awaitable)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return self._failure(call.name, error)

    def _result(self, name: str, value: object) -> ToolResult:
        content = _snapshot(value)
        if (size := len(text_of(content))) <= (limit := self._args.max_tool_result_chars):
            return ToolResult(name, content)
        self._report(name, "size", f"returned {size:,} characters, more than max_tool_result_chars={limit}")
        return ToolResult.failure(name, f"The result is too long: {size} characters.")

    def _failure(self, name: str, error: BaseException) -> ToolResult:
        try:
            reason = str(error)
        except Exception:
            reason = type(error).__name__
        is_bound = "main thread" in reason or "same thread" in reason  # as the errors of signal and sqlite3 say
        advice = " To call tools in the main thread, set tool_threads=0." if is_bound else ""
        self._report(name, type(error).__name__, f"raised {type(error).__name__}({reason[:200]!r})", advice)
        return ToolResult.failure(name, reason)

    def _report(self, name: str, kind: str, event: str, advice: str = "") -> None:
        """Say each kind of failure once, since a bug in a tool would otherwise only lower the reward."""
        if (name, kind) not in self._reported:
            self._reported.add((name, kind))
            logger.warning(f"The tool {name} {event}. The model is told, and the run goes on.{advice}")


def _snapshot(value: object) -> str | list[Any]:
    """Return a result as it is now, since its tool may go on to change it.

    As in TRL, a list stays a list in the message that rewards get, provided that it can be copied and logged.
    """
    if isinstance(value, list):
        with suppress(Exception):  # Its items are of any class.
            json.dumps(value, default=str)
            return pickle.loads(pickle.dumps(list(value)))
    return str(value)


def _refusal(call: ToolCall, tools: EpisodeTools) -> ToolResult | None:
    if call.error or call.name not in tools.by_name:
        return ToolResult.failure(call.name, call.error or f"Tool {call.name} not found.")
    if tools.is_method(call.name) and tools.is_busy:
        return ToolResult.failure(call.name, "An earlier call is still running.")
    return None
