"""One episode on its way from a prompt through turns and tool calls, and the loop that plays many at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.data.messages import Chat, Message
from burnish.data.prompts import Prompt
from burnish.data.rows import BadRowError, Row
from burnish.data.sequence import ImageSpan, TokenSequence
from burnish.data.transcript import Content, ToolChat, Transcript
from burnish.distributed import RankGroup
from burnish.rollout.groups import Episode
from burnish.rollout.requests import Completion, SamplingRequest, Turns
from burnish.rollout.tool_calls import EpisodeTools, ToolCall, ToolResult, calls_of
from burnish.utils.seeds import derive_seed

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class EpisodeRules:
    """The limits and the settings that all episodes of a run share."""

    chat: ToolChat
    max_tokens: int  # after the prompt, with those of the results
    max_positions: int
    max_iterations: float
    parses: bool  # whether turns are parsed into messages
    may_rewrite: bool  # whether a template that rewrites earlier turns gets its way


class EpisodeState:
    """An episode that is being played.

    `row` has the episode's tools and images, and `shown` is the prompt as the template gets it.
    """

    def __init__(self, rules: EpisodeRules, prompt: Prompt, shown: Chat | str, row: Row, seed: int) -> None:
        self._rules, self.prompt, self._shown, self._row, self._seed = rules, prompt, shown, row, seed
        self.tools, self.has_tools = EpisodeTools({}), False
        self.first_turn: tuple[Completion, NDArray[np.bool_]] | None = None  # from `rollout_func`, with its mask
        self._context = prompt.sequence
        self._earlier: list[TokenSequence] = []  # the contexts that the template has since rewritten
        self._turns: list[Completion] = []
        self._ids: list[int] = []
        self._messages: list[Message] = []
        self._transcript: Transcript | None = None
        self._calls = self._failures = self._turn_start = 0

    def begin_with(self, prompt_ids: NDArray[np.int32], turn: Completion, mask: NDArray[np.bool_]) -> None:
        """Take the first turn from elsewhere. Its tokens are all of `turn.ids`, and `mask` marks the sampled ones."""
        self.prompt = replace(self.prompt, ids=prompt_ids)
        self._context, self.first_turn = self.prompt.sequence, (turn, mask)

    @property
    def request(self) -> SamplingRequest:
        """The next turn."""
        context, drawn = self._context, sum(len(turn.ids) for turn in self._turns)
        return SamplingRequest(context.ids, [self._seed], self._room(context, 0), context.images, self.prompt, drawn)

    def end_turn(self, turn: Completion, mask: NDArray[np.bool_] | None = None) -> list[ToolCall]:
        """Add a turn, and return the calls to make. Without any, the episode is over."""
        prefix, ids = self._context.ids, turn.ids.tolist()
        mask = np.ones(len(ids), np.bool_) if mask is None else mask
        self._context = _followed_by(self._context, TokenSequence(turn.ids, mask))
        self._turns.append(turn.select(mask))
        self._turn_start = len(self._ids)
        self._ids += ids
        if not self._rules.parses or isinstance(self._shown, str):
            return []
        message, is_malformed = self._rules.chat.parse(ids, prefix.tolist(), self._row.get("tools") or ())
        self._messages.append(message)
        if not self.has_tools or len(self._turns) > self._rules.max_iterations:
            return []
        calls = calls_of(deepcopy(message), is_malformed and not turn.is_truncated)  # A tool may change its arguments.
        return [call._replace(seed=derive_seed(self._seed, "call", at)) for at, call in enumerate(calls, self._calls)]

    def add_results(self, results: Sequence[ToolResult]) -> bool:
        """Add the results of the last turn's calls, and return whether the episode goes on.

        As in TRL, results that do not fit into the episode's tokens are left out, and the episode ends before them.
        """
        results, contents = zip(*map(self._with_content, results), strict=True)
        self._calls += len(results)
        self._failures += sum(result.has_failed for result in results)
        assert not isinstance(self._shown, str)
        transcript = self._transcript = self._transcript or Transcript(self._rules.chat, self._shown, self._row)
        named = [(result.name, content) for result, content in zip(results, contents, strict=True)]
        added = transcript.advance(self._messages[-1], self._ids[self._turn_start :], named, self._rules.may_rewrite)
        if added is None:
            return False
        context = _followed_by(self._context, added.results) if added.context is None else added.context
        if self._room(context, len(added.results)) < 1:
            return False
        if added.context is not None:
            self._earlier.append(self._context)
        self._context = context
        self._ids += added.results.ids.tolist()
        self._messages += [{"role": "tool", "name": result.name, "content": result.content} for result in results]
        return True

    def result(self) -> tuple[Completion, Episode]:
        """Return the sampled tokens of all turns, and all else that rewards and the loss need."""
        sequences = (replace(sequence, columns=None) for sequence in (*self._earlier, self._context))
        messages = self._messages or None
        prompt, ids = self.prompt, np.array(self._ids, np.int32)
        episode = Episode(prompt.text, len(prompt.ids), ids, tuple(sequences), messages, self._calls, self._failures)
        return Completion.joined(self._turns), episode

    def _room(self, context: TokenSequence, new_tokens: int) -> int:
        used = max(len(self._ids) + new_tokens, len(context) - len(self.prompt.ids))
        return min(self._rules.max_tokens - used, self._rules.max_positions - len(context))

    def _with_content(self, result: ToolResult) -> tuple[ToolResult, Content]:
        with suppress(BadRowError):
            return result, self._rules.chat.content(result.content)
        return self._with_content(ToolResult.failure(result.name, "The result has an image that cannot be shown."))


def _followed_by(first: TokenSequence, second: TokenSequence) -> TokenSequence:
    images = (ImageSpan(start + len(first), stop + len(first), image) for start, stop, image in second.images)
    ids, mask = np.concatenate([first.ids, second.ids]), np.concatenate([first.loss_mask, second.loss_mask])
    return TokenSequence(ids, mask, (*first.images, *images), first.columns)


def play(
    episodes: Sequence[EpisodeState], turns: Turns, ranks: RankGroup, on_step: Callable[[bool], None],
    start_calls: Callable[[Sequence[ToolCall], EpisodeTools], Future[Any]],
) -> None:  # fmt: skip
    """Play the episodes to their ends. An episode's tools run while the others decode.

    If the sampler's rounding depends on its batch, results wait until no turn is left to decode, so that timing cannot
    change a token. The `ranks` decode together, and only the first of them calls tools. `on_step` is told before each
    step whether that is only a wait.
    """
    calling: dict[int, Future[list[ToolResult]]] = {}

    def end_turn(index: Any, turn: Completion, mask: NDArray[np.bool_] | None = None) -> None:
        episode = episodes[index]
        if not (calls := episode.end_turn(turn, mask)):
            turns.release(index)
        else:
            calling[index] = start_calls([] if ranks.rank else calls, episode.tools)

    try:
        for index, episode in enumerate(episodes):
            if episode.first_turn is None:
                turns.submit(index, episode.request)
            else:
                end_turn(index, *episode.first_turn)
        while calling or not turns.is_idle:
            on_step(turns.is_idle)
            if not turns.is_idle:
                for key, turn in turns.step():
                    end_turn(key, turn)
            else:
                wait(calling.values(), _POLL_SECONDS, ALL_COMPLETED if turns.needs_fixed_batches else FIRST_COMPLETED)
            done = sorted(index for index, future in calling.items() if future.done())
            if turns.needs_fixed_batches and not (turns.is_idle and len(done) == len(calling)):
                continue
            results = [calling.pop(index).result() for index in done]
            for index, replies in zip(done, ranks.all_gather_object(results)[0], strict=True):
                if episodes[index].add_results(replies):
                    turns.submit(index, episodes[index].request)
                else:
                    turns.release(index)
    finally:
        for future in calling.values():
            future.cancel()
