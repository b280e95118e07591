"""`AnswersMixin`, with which a method that trains on fixed rows also samples and scores answers when it evaluates."""

import re
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from torch import Tensor

from burnish.config.inference import EvalConfig
from burnish.config.language_model import AnswersConfig
from burnish.data.evaluation import EvalPreprocessor
from burnish.data.prompts import Prompt, PromptPreprocessor
from burnish.data.stats import DatasetStats
from burnish.models import Workload, position_limit
from burnish.rollout.generator import RolloutGenerator
from burnish.rollout.logs import print_completions, write_completions
from burnish.rollout.reward_models import resolve_reward_funcs
from burnish.rollout.rewards import RewardFunctions
from burnish.rollout.sampler import LocalSampler
from burnish.trainers.base import Dataset, Example
from burnish.trainers.model_trainer import ModelTrainer, Scores
from burnish.trainers.scope import scoped
from burnish.utils import InputError, is_main_process, logger
from burnish.utils.seeds import preserve_rng_state
from burnish.utils.terms import Round

Config = TypeVar("Config", bound=AnswersConfig)
_ROWS_PER_PROMPT = 100  # So many rows are searched, since not every row need have a prompt.
# SFT logs an entropy of its own, and the others say little about a few answers.
_UNLOGGED_METRICS = re.compile(r"entropy|frac_reward_zero_std|completions/(min|max|mean_terminated).*")


class AnswersMixin(ModelTrainer[Config, Example, Scores]):
    """Samples and scores answers at each evaluation, if there are `reward_funcs` or `log_completions` is set.

    Training stays exactly what it would be without.
    """

    _answer_rewards: RewardFunctions | None = None

    def __init__(self, *args: Any, reward_funcs: object = None, **kwargs: Any) -> None:
        self._answer_reward_sources, self._prompts_of_sets = reward_funcs, list[tuple[object, list[Prompt]]]()
        super().__init__(*args, **kwargs)

    @property
    def _samples_answers(self) -> bool:
        return bool(self.args.log_completions or self._answer_reward_sources)

    @scoped
    def setup_models(self, meta: bool = False) -> None:
        if self._samples_answers:
            if not self.eval_examples:
                problem = "log_completions and reward_funcs apply to the answers to evaluation rows"
                raise InputError(f"{problem}. Give an eval_dataset or an eval_fraction.")
            if self.args.eval_strategy == "no":
                logger.info("Answers are sampled at each evaluation. To see them during training, set eval_strategy.")
            for examples in self.eval_examples.values():
                self._prompts_of(examples)
        if functions := resolve_reward_funcs(self._answer_reward_sources, None, self._policy_setup, meta):
            self._answer_rewards = self._reward_functions_of(functions)
        super().setup_models(meta)

    def _other_weights(self) -> list[Tensor]:
        return (self._answer_rewards.model_weights if self._answer_rewards else []) + super()._other_weights()

    def _workload(self, largest: int, longest: int) -> Workload:
        workload, args = super()._workload(largest, longest), self.args
        if lengths := [len(prompt.ids) for _, prompts in self._prompts_of_sets for prompt in prompts]:
            return workload.with_sampler(max(lengths), args.eval_max_new_tokens, 1, args.eval_num_prompts)
        return workload

    def _metrics_of_set(
        self, examples: Sequence[Example], prefix: str, loader: str, dataset: Dataset
    ) -> dict[str, float]:
        metrics = super()._metrics_of_set(examples, prefix, loader, dataset)
        if not self._samples_answers:
            return metrics
        policy, step, limit = copy(self._policy), self.state.global_step, position_limit(self.model)
        policy.args = self._eval_settings().sampling_args()
        prompts = [prompt for prompt in self._prompts_of(examples) if limit is None or len(prompt.ids) < limit]
        if not prompts:
            raise InputError(f"No evaluation prompt leaves room for an answer in the model's {limit:,} positions.")
        with preserve_rng_state(policy.device), self._weights.compute_precision():
            generator = RolloutGenerator(policy, self._answer_sampler, self._answer_rewards, self.state, prompts)
            groups, sampled = generator.generate(prompts, Round(0, training=False), 1)  # The same seeds at every step.
        self.model_wrapper.runner.sharded.reshard()
        if is_main_process():
            records = generator.records(groups, step)
            write_completions(Path(self.args.output_dir), f"step-{step:06}-{quote(prefix, safe='')}", records)
            print_completions(records, None if self.args.log_completions else 0)
        kept = {name: value for name, value in sampled.items() if not _UNLOGGED_METRICS.fullmatch(name)}
        return metrics | {f"{prefix}_{name}": value for name, value in kept.items()}

    @cached_property
    def _answer_sampler(self) -> LocalSampler:
        return LocalSampler(self.model_wrapper)

    def _eval_settings(self) -> EvalConfig:
        args, names = self.args, ("columns", "seed", "fetch_image_urls", "dataset_text_field")
        shared = {name: getattr(args, name) for name in names if hasattr(args, name)}
        shared |= {"temperature": args.eval_temperature, "max_completion_length": args.eval_max_new_tokens}
        return EvalConfig(skip_bad_rows=True, **shared)

    def _prompts_of(self, examples: Sequence[Example]) -> list[Prompt]:
        """Return the first prompts of an evaluation set, whose rows are read again for their other columns."""
        for known, prompts in self._prompts_of_sets:
            if known is examples:
                return prompts
        role, loaded = next(
            (role, each)
            for role, each in self.loaded_datasets.items()
            if examples is each.items or examples is each.held_out
        )
        settings, count = self._eval_settings(), self.args.eval_num_prompts
        asking = PromptPreprocessor(self.processing_class, settings.sampling_args())
        preprocessor = EvalPreprocessor(self.processing_class, settings, asking, needs_prompts=True)
        rows = islice(loaded.eval_rows(), _ROWS_PER_PROMPT * count)
        found = islice(preprocessor.entries(rows, DatasetStats(role), False), count)
        if not (prompts := [example.prompt for example in found if example.prompt is not None]):
            problem = f"log_completions and reward_funcs need prompts, but none is found in {role}"
            raise InputError(f"{problem}. Plain text has none, and a generator can be read only once.")
        self._prompts_of_sets = [*self._prompts_of_sets[-len(self.eval_examples) :], (examples, prompts)]
        return prompts
