"""`RolloutGenerator`, which turns prompts into groups of scored completions."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerState

from burnish.config.online import SamplingConfig
from burnish.data.prompts import Prompt
from burnish.distributed import world_group
from burnish.models import AnyPolicy, embedding_rows, position_limit
from burnish.models.tokenizer import eos_token_ids
from burnish.models.vision import media_token_ids
from burnish.rollout.completion_text import CompletionDecoder
from burnish.rollout.groups import CompletionGroup, ScoredGroups
from burnish.rollout.logs import completion_metrics, print_completions, reward_metrics, write_completions
from burnish.rollout.requests import Sampler, SamplingParams, SamplingRequest, StopStrings
from burnish.rollout.rewards import RewardFunctions
from burnish.utils import InputError, is_main_process, logger, plural
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Round

Prompts = Sequence[Prompt]
_TIED_ROUNDS_TO_WARN = 5


class RolloutGenerator:
    """Samples and scores completions for the online methods. All ranks call it together and get the same groups."""

    def __init__(
        self,
        policy: AnyPolicy,
        sampler: Sampler,
        rewards: RewardFunctions | None,
        state: TrainerState,
        prompts: Prompts,
    ) -> None:
        """`prompts` are those of training, whose columns every reward function gets."""
        assert isinstance(policy.args, SamplingConfig)
        self._args, self._state, self._reward_functions = policy.args, state, rewards
        self.sampler, self.sampling = sampler, _sampling_params(self._args, policy)
        self._decoder = CompletionDecoder(policy.tokenizer)
        self._max_positions = position_limit(policy.model) or sys.maxsize
        self._columns = dict.fromkeys(name for prompt in prompts for name in prompt.row.values)
        self._num_rounds = self._tied_rounds_in_a_row = 0

    def generate(self, prompts: Sequence[Prompt], round: Round, size: int, attempt: int = 0) -> ScoredGroups:
        """Return a group of `size` scored completions for each prompt, and their metrics."""
        purpose = "sample" if round.training else "evaluation sample"
        requests, groups = [], []
        for row, prompt in enumerate(prompts):
            seeds = [derive_seed(self._args.seed, purpose, round.index, attempt, row, index) for index in range(size)]
            max_tokens = min(self._args.max_completion_length, self._max_positions - len(prompt.ids))
            requests.append(SamplingRequest(prompt.ids, seeds, max_tokens, prompt.images, prompt))
        for prompt, completions in zip(prompts, self.sampler.sample(requests, self.sampling), strict=True):
            prefill = self._decoder.prefill(prompt)
            texts = [prefill + self._decoder.decode(sample.ids.tolist()) for sample in completions]
            groups.append(CompletionGroup(prompt, completions, texts))
        if self._reward_functions is None:
            return groups, completion_metrics(groups)
        # A rank takes whole groups, in case a function compares the completions of a prompt.
        return self._score(groups[world_group().local_slice(len(groups))], prompts)

    def _score(self, local: list[CompletionGroup], prompts: Prompts) -> ScoredGroups:
        assert self._reward_functions is not None
        columns = self._columns | dict.fromkeys(name for prompt in prompts for name in prompt.row.values)
        groups, logged = self._reward_functions.score(local, prompts, list(columns))
        return groups, reward_metrics(groups, self._reward_functions.names) | logged | completion_metrics(groups)

    def resample_tied_groups(self, groups: list[CompletionGroup], round: Round, attempts: int, spare: Prompts) -> int:
        """Replace tied groups in place with those of `spare` prompts (DAPO's dynamic sampling). Return how many."""
        num_replaced = 0
        for attempt in range(1, attempts + 1):
            tied = [index for index, group in enumerate(groups) if group.is_tied]
            if not tied:
                break
            draws = [derive_seed(self._args.seed, "spare", round.index, attempt, index) for index in tied]
            prompts = [spare[draw % len(spare)] for draw in draws]
            replacements, _ = self.generate(prompts, round, len(groups[0].completions), attempt)
            for index, replacement in zip(tied, replacements, strict=True):
                if not replacement.is_tied:
                    groups[index] = replacement
                    num_replaced += 1
        return num_replaced

    def report(self, groups: Sequence[CompletionGroup], round: Round, steps: int = 1) -> None:
        """Log the groups that the next `steps` optimizer steps train on, and warn if they keep giving no signal."""
        if round.training and self._args.log_completions and is_main_process():
            self._log_completions(groups, steps)
        if round.training and self._reward_functions is not None:
            self._warn_if_not_learning(groups, steps)

    def _log_completions(self, groups: Sequence[CompletionGroup], steps: int) -> None:
        args, state = self._args, self._state
        records = self.records(groups, state.global_step + 1)
        # Each round has a file of its own, so that a resumed run overwrites the rounds that it repeats.
        write_completions(Path(args.output_dir), f"step-{state.global_step + 1:06}", records)
        last_step = state.global_step + steps
        if last_step // state.logging_steps > state.global_step // state.logging_steps or last_step >= state.max_steps:
            printed = records[:: len(groups[0].completions) if args.log_unique_prompts else 1]
            print_completions(printed, args.num_completions_to_print)

    def records(self, groups: Sequence[CompletionGroup], step: int) -> list[dict]:
        """Return a line of a log for each completion."""
        records = []
        for group in groups:
            for index in range(len(group.completions)):
                record = group.record(index) | {"step": step}
                if (functions := self._reward_functions) is not None:
                    record |= {"reward": group.reward_of(index)} | group.scores_of(index, functions.names)
                records.append(record)
        return records

    def _warn_if_not_learning(self, groups: Sequence[CompletionGroup], steps: int) -> None:
        all_masked = getattr(self._args, "mask_truncated_completions", False) and _all_truncated(groups)
        streak = self._tied_rounds_in_a_row + 1 if all_masked or all(group.is_tied for group in groups) else 0
        self._tied_rounds_in_a_row = streak
        self._num_rounds += 1
        is_last = self._state.global_step + steps >= self._state.max_steps
        if streak == _TIED_ROUNDS_TO_WARN or (is_last and self._num_rounds == streak < _TIED_ROUNDS_TO_WARN):
            cause = "every sample was truncated and masked" if all_masked else "the rewards in every group tied"
            rounds = plural(streak, "round")
            logger.warning(f"The run is learning nothing: in {rounds} in a row, {cause}. {_advice_on_ties(groups)}")


def _sampling_params(args: SamplingConfig, policy: AnyPolicy) -> SamplingParams:
    vocab_size = embedding_rows(policy.model)
    for name in ("suppress_tokens", "eos_token_id"):
        if (largest := max(getattr(args, name) or [0])) >= vocab_size:
            raise InputError(f"{name} holds {largest}, but the model's last token is {vocab_size - 1}.")
    if len(set(args.suppress_tokens or ())) == vocab_size:
        raise InputError("suppress_tokens leaves no token to sample.")
    placeholders = {token for token in media_token_ids(policy.model) if token < vocab_size}
    eos_ids = eos_token_ids(policy.model, policy.tokenizer) if args.eos_token_id is None else args.eos_token_id
    suppressed = tuple(sorted({*(args.suppress_tokens or ()), *placeholders}))
    filters: dict[str, Any] = {
        name: getattr(args, name) or 0 for name in ("top_k", "top_p", "min_p", "repetition_penalty")
    }
    stop = StopStrings(tuple(args.stop_strings), policy.tokenizer.decode) if args.stop_strings else None
    return SamplingParams(tuple(eos_ids), args.temperature, suppressed, stop=stop, **filters)


def _all_truncated(groups: Sequence[CompletionGroup]) -> bool:
    return all(completion.is_truncated for group in groups for completion in group.completions)


def _advice_on_ties(groups: Sequence[CompletionGroup]) -> str:
    rewards = {reward for group in groups for reward in group.rewards if not math.isnan(reward)}
    if not rewards:
        return "Every reward function returned None; check the columns that they read."
    if all(len(set(group.texts)) == 1 for group in groups):
        return "A prompt's samples are all the same; raise temperature, top_k or top_p."
    prefix = f"Every reward is {rewards.pop():g}. " if len(rewards) == 1 else ""
    if _all_truncated(groups):
        return f"{prefix}No sample ends within max_completion_length; raise it, or use a finer reward."
    return f"{prefix}The rewards do not tell these samples apart; use a finer reward, or log_completions to see them."
