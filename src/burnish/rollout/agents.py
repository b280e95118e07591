"""`EpisodeGenerator` makes groups of episodes: with tools, in environments, or from the user's `rollout_func`."""

import inspect
import math
import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from transformers import TrainerState

from burnish.config.online import GroupConfig
from burnish.data.messages import Text
from burnish.data.prompts import Prompt
from burnish.data.response_templates import was_added
from burnish.data.rows import BadRowError
from burnish.data.tokenization import TextTokenizer
from burnish.data.transcript import ToolChat, Transcript, append_content, is_multipart
from burnish.models import AnyPolicy, Policy
from burnish.rollout.custom import take_first_turns
from burnish.rollout.environments import GROUP_SEED, Environment, Toolbox
from burnish.rollout.episode import EpisodeRules, EpisodeState, play
from burnish.rollout.generator import Prompts, RolloutGenerator
from burnish.rollout.groups import CompletionGroup, ScoredGroups
from burnish.rollout.requests import Sampler
from burnish.rollout.rewards import RewardFunctions, column_copy
from burnish.rollout.tool_calls import EpisodeTools, ToolCall, ToolResult, ToolRunner
from burnish.rollout.turns import WholeTurns
from burnish.utils import BurnishError, RunError
from burnish.utils.own_random import own_random
from burnish.utils.seeds import derive_seed, preserve_rng_state, seed_everything
from burnish.utils.terms import Round
from burnish.utils.threads import run_coroutine


@dataclass(frozen=True)
class Agent:
    """What a trainer was given beyond prompts and rewards."""

    toolbox: Toolbox
    text: TextTokenizer
    rollout_func: Callable[[list[Text]], Mapping[str, Any]] | None = None
    may_rewrite: Callable[[], bool] = lambda: True


GeneratorArguments = tuple[Policy, Sampler, RewardFunctions, TrainerState, Prompts, Agent]


@dataclass
class Rollout:
    """The episodes of some prompts. This rank plays those of `local`, `size` for each."""

    prompts: Prompts
    local: Prompts
    size: int
    episodes: list[EpisodeState] = field(default_factory=list)
    columns: dict[str, list[object]] = field(default_factory=dict)  # further arguments of the reward functions


class EpisodeGenerator(RolloutGenerator):
    """Samples completions that may have several turns, with tool calls between them.

    `begin` and `finish` run on the main thread of all ranks. `play` needs neither.
    """

    def __init__(
        self, policy: AnyPolicy, sampler: Sampler, rewards: RewardFunctions | None, state: TrainerState,
        prompts: Prompts, agent: Agent,
    ) -> None:  # fmt: skip
        super().__init__(policy, sampler, rewards, state, prompts)
        args = policy.args
        assert isinstance(args, GroupConfig)
        self._policy, self._agent, self._toolbox, self._runner = policy, agent, agent.toolbox, ToolRunner(args)
        iterations = math.inf if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations
        has_parser = policy.tokenizer.response_template is not None
        parses = has_parser and bool(agent.toolbox.all_tools or agent.rollout_func or was_added(policy.tokenizer))
        if (stop := self.sampling.stop) is not None:
            self.sampling = replace(self.sampling, stop=replace(stop, decode=agent.text.tokenizer.decode))
        chat = ToolChat(agent.text, self.sampling.eos_token_ids)
        self._rules = EpisodeRules(chat, args.max_completion_length, self._max_positions, iterations, parses, True)

    def generate(self, prompts: Prompts, round: Round, size: int, attempt: int = 0) -> ScoredGroups:
        self.sampler.push_weights(self.sampling)
        rollout = self.begin(prompts, round, size, attempt)
        self.play(rollout, self.sampler)
        return self.finish(rollout)

    def begin(self, prompts: Prompts, round: Round, size: int, attempt: int = 0) -> Rollout:
        """Give each of this rank's episodes its environment, and reset those."""
        share, ranks = self.sampler.share(len(prompts)), self.sampler.ranks
        rollout = Rollout(prompts, prompts[share], size)
        places = [(row, index) for row in range(len(prompts))[share] for index in range(size)]
        rows = [prompts[row] for row, _ in places]
        positions = [(round.index, attempt, *place) for place in places]
        purpose = "sample" if round.training else "evaluation sample"
        environments, observations = self._reset([] if ranks.rank else rows, positions, purpose)
        rules = replace(self._rules, may_rewrite=self._agent.may_rewrite())
        observations = ranks.all_gather_object(observations)[0]  # Only the first of the ranks has environments.
        for prompt, position, observation in zip(rows, positions, observations, strict=True):
            seed = derive_seed(self._args.seed, purpose, *position)
            rollout.episodes.append(self._episode(rules, prompt, observation, seed))
        for episode, environment in zip(rollout.episodes, environments, strict=False):
            episode.tools = EpisodeTools(self._toolbox.tools(environment), environment)
        if self._toolbox.has_environments:
            rollout.columns["environments"] = self._toolbox.latest = environments
        if self._agent.rollout_func is not None and rollout.episodes:
            output = self._agent.rollout_func([deepcopy(episode.prompt.text) for episode in rollout.episodes])
            output = ranks.all_gather_object(output)[0]
            rollout.columns |= take_first_turns(output, rollout.episodes, self._policy, self.sampling)
        return rollout

    def play(self, rollout: Rollout, sampler: Sampler, on_step: Callable[[bool], None] = lambda waits: None) -> None:
        """Sample the turns and call the tools."""
        has_tools = bool(self._toolbox.all_tools)
        samples = self._agent.rollout_func is None or has_tools
        requests = [episode.request for episode in rollout.episodes]
        unused = nullcontext(WholeTurns(lambda request: []))
        with sampler.turns(requests, self.sampling, has_tools) if samples else unused as turns:
            play(rollout.episodes, turns, sampler.ranks, on_step, self._start_calls)

    def _start_calls(self, calls: Sequence[ToolCall], tools: EpisodeTools) -> Future[list[ToolResult]]:
        return self._runner.start(calls, tools)

    def finish(self, rollout: Rollout) -> ScoredGroups:
        """Return the scored groups of all ranks with their metrics, and put the environments back."""
        groups = []
        for number, prompt in enumerate([] if self.sampler.ranks.rank else rollout.local):
            part = slice(number * rollout.size, (number + 1) * rollout.size)
            completions, episodes = zip(*(episode.result() for episode in rollout.episodes[part]), strict=True)
            prefills = (self._decoder.prefill(episode.prompt) for episode in rollout.episodes[part])
            texts = [
                start + self._decoder.decode(each.ids.tolist()) for start, each in zip(prefills, episodes, strict=True)
            ]
            columns = {name: values[part] for name, values in rollout.columns.items()}
            groups.append(CompletionGroup(prompt, list(completions), texts, episodes=episodes, columns=columns))
        metrics: dict[str, float] = {}
        if self._reward_functions is not None:
            groups, metrics = self._score(groups, rollout.prompts)
        for episode in rollout.episodes:
            if not episode.tools.is_busy:
                self._toolbox.release(episode.prompt.row, episode.tools.environment)
        if self._toolbox.all_tools:
            episodes = tuple(episode for group in groups for episode in group.episodes)
            calls, failures = sum(each.calls for each in episodes), sum(each.failures for each in episodes)
            metrics |= {
                "tools/call_frequency": calls / len(episodes),
                "tools/failure_frequency": failures / (calls or 1),
            }
        return groups, metrics

    def _reset(self, prompts: Prompts, positions: Sequence[tuple[int, ...]], purpose: str) -> tuple[list, list]:
        """Return an environment and its observation for each prompt.

        Plain resets run one after the other, each with the global generators seeded for it. Async ones overlap.
        """
        if not self._toolbox.has_environments:
            return [None] * len(prompts), [None] * len(prompts)
        seed, device = self._args.seed, self._policy.device
        environments, pending = [], []
        with preserve_rng_state(device):
            for prompt, position in zip(prompts, positions, strict=False):
                environment = self._toolbox.acquire(prompt.row)
                environments.append(environment)
                seed_everything(seed, f"reset for {purpose}", *position, device=device)
                token = GROUP_SEED.set(derive_seed(seed, f"group for {purpose}", *position[:-1]) >> 32)
                generator = random.Random(derive_seed(seed, f"reset for {purpose}", *position))
                start = partial(self._start_reset, environment, prompt, generator)
                try:
                    pending.append(_guarded(start, environment, prompt))
                finally:
                    GROUP_SEED.reset(token)
        return environments, list(map(_guarded, pending, environments, prompts))

    def _start_reset(self, environment: Environment, prompt: Prompt, generator: random.Random) -> Callable[[], object]:
        names = self._columns | dict.fromkeys(prompt.row.values)
        hidden = {"environment"} if self._toolbox.is_routed else set()
        with own_random(generator):
            result = environment.reset(**{name: column_copy(prompt.row, name) for name in names if name not in hidden})

        async def finish() -> object:
            with own_random(generator):
                return await result

        return run_coroutine(finish).result if inspect.isawaitable(result) else lambda: result

    def _episode(self, rules: EpisodeRules, prompt: Prompt, observation: Any, seed: int) -> EpisodeState:
        row, shown = self._toolbox.with_tools(prompt.row), prompt.text
        if observation is not None and not (isinstance(observation, str) or is_multipart(observation)):
            problem = f"reset returned {type(observation).__name__} for {row.place}"
            raise RunError(f"{problem}. It must return text, a list of text and image parts, or None.")
        try:
            if observation is not None:
                content = rules.chat.content(observation)
                row = replace(row, lazy_images=row.lazy_images + content.images)
                text, shown = _with_observation(prompt.text, observation), _with_observation(shown, content.value)
                if isinstance(shown, str):
                    tokens = prompt.sequence.with_completion(rules.chat.control_tokens.encode(str(content.value)))
                else:
                    tokens = Transcript(rules.chat, shown, row).tokens()
                prompt = replace(prompt, text=text, ids=tokens.ids, images=tokens.images)
            if not 0 < len(prompt.ids) < rules.max_positions:
                raise BadRowError(f"after reset its prompt has {len(prompt.ids):,} tokens, which the model cannot take")
        except BadRowError as reason:
            raise row.error(reason) from None
        episode = EpisodeState(rules, prompt, shown, row, seed)
        episode.has_tools = bool(self._toolbox.schemas(prompt.row))
        return episode


def _guarded(call: Callable[[], Any], environment: Environment, prompt: Prompt) -> Any:
    try:
        return call()
    except BurnishError:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"{type(environment).__name__}.reset raised {error!r} on {prompt.row.place}.") from error


def _with_observation(prompt: Text, observation: Any) -> Text:
    if not isinstance(prompt, str):
        return [*prompt[:-1], prompt[-1] | {"content": append_content(prompt[-1]["content"], observation)}]
    if not isinstance(observation, str):
        raise BadRowError("its prompt is plain text, to which reset cannot add a list of parts")
    return prompt + observation
