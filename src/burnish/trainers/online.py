"""The base class of the methods that learn from the model's own completions."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from burnish.config.online import RewardedConfig, SamplingConfig
from burnish.data.prompts import Prompt, PromptPreprocessor
from burnish.data.sequence import TokenSequence
from burnish.models import ModelSource, TokenBatch, Workload
from burnish.rollout.generator import RolloutGenerator
from burnish.rollout.requests import Sampler
from burnish.rollout.reward_models import RewardFunction, RewardModelFunction, resolve_reward_funcs
from burnish.rollout.rewards import RewardFunctions, check_reward_weights
from burnish.rollout.sampler import LocalSampler
from burnish.rollout.vllm import VLLMSampler
from burnish.trainers import compat
from burnish.trainers.base import Dataset
from burnish.trainers.collators import CompletionCollator
from burnish.trainers.importance_sampling import WeightsAndMetrics, importance_weights
from burnish.trainers.model_trainer import Scores
from burnish.trainers.scope import scoped
from burnish.trainers.sync import SyncingTrainer
from burnish.utils import InputError, logger

Config = TypeVar("Config", bound=SamplingConfig)
RewardFuncs: TypeAlias = RewardFunction | ModelSource | Sequence[RewardFunction | ModelSource] | None


class OnlineTrainer(SyncingTrainer[Config, Prompt, Scores]):
    """Adds a sampler, reward functions, a reference, and the correction for a sampler whose numerics differ."""

    preprocessor_class = PromptPreprocessor
    collator_class = CompletionCollator
    _is_online = True
    _unsupported_overrides = compat.TRAINER_METHODS + compat.LOADER_METHODS + compat.ONLINE_METHODS
    _group_size = 1  # completions for every prompt
    _reward_funcs: RewardFuncs = None
    _reward_tokenizers: object = None
    _reward_functions: RewardFunctions | None = None
    temperature = compat.setting("temperature", is_fixed=True)
    max_completion_length = compat.setting("max_completion_length", is_fixed=True)

    def create_sampler(self) -> Sampler:
        """Return the sampler that the settings ask for: the built-in one, or a vLLM server's."""
        args, model = self.args, self.model_wrapper
        if not args.server_url and not args.use_vllm and (args.vllm_server_base_url or args.vllm_mode == "server"):
            logger.warning("Without use_vllm, samples come from the built-in sampler and not from the server.")
        if args.use_vllm and args.server_url is None:
            logger.info("use_vllm with vllm_mode='colocate' samples with the built-in sampler; vLLM is not started.")
        return VLLMSampler(self._policy, model, args, self.state) if args.server_url else LocalSampler(model)

    @scoped
    def setup_models(self, meta: bool = False) -> None:
        if self._changes and self.args.server_url is not None:
            raise InputError("A vLLM server cannot ablate or steer, so its samples would not fit. Leave out use_vllm.")
        if isinstance(self.args, RewardedConfig):  # A mistake in the rewards shows before the policy is loaded.
            self._setup_rewards(self.args, meta)
        super().setup_models(meta)

    def _setup_rewards(self, args: RewardedConfig, meta: bool) -> None:
        sources = self._reward_funcs or getattr(args, "reward_model_path", None)
        self.reward_funcs = resolve_reward_funcs(sources, self._reward_tokenizers, self._policy_setup, meta)
        check_reward_weights(args.reward_weights, len(self.reward_funcs))
        self.reward_funcs += self._further_rewards()
        self._reward_functions = functions = self._reward_functions_of(self.reward_funcs, args.reward_weights)
        if self._is_stream_unread:
            functions.expect_late_columns()
        # Scripts read these, as they do in TRL.
        self.reward_func_names, self.reward_weights = list(functions.names), torch.tensor(functions.weights.tolist())
        self.reward_processing_classes = [
            each.processing_class if isinstance(each, RewardModelFunction) else None for each in self.reward_funcs
        ]

    @scoped
    def setup_training(self, sampler: Sampler | None = None) -> None:
        """Also make the rollout generator, with `sampler` in place of `create_sampler()` if one is given."""
        self._make_generator(sampler or self.create_sampler())
        is_wanted = self.args.vllm_importance_sampling_correction
        self._corrects_sampler = is_wanted and self._samples_from_other_policy
        if is_wanted and self.args.server_url is not None and not self._corrects_sampler:
            cause = "With top_k, top_p, min_p or repetition_penalty, the server's log-probs are not the policy's"
            logger.warning(f"{cause}, so there is no importance correction.")
        super().setup_training()

    @property
    def _samples_from_other_policy(self) -> bool:
        """Whether the sampler's log-probs tell of a policy that is not quite the trainer's."""
        return self.args.server_url is not None and not self._generator.sampling.truncates_distribution

    def count_items(self, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        counts = super().count_items(sequences)
        return counts | {"computed_tokens": counts["trained_tokens"]}  # GRPO computes fewer than it trains.

    def checkpoint_identity(self) -> dict[str, str]:
        reference = {} if self._reference is None else {"reference": self._reference.fingerprint}
        return super().checkpoint_identity() | reference

    @torch.no_grad()
    def _server_weights(self, batch: TokenBatch, hidden: Tensor, **head_options: object) -> WeightsAndMetrics:
        """Return `importance_weights` for a loss that does not itself score tokens as the sampler does."""
        if self.args.server_url is None:
            return torch.ones_like(batch.targets, dtype=torch.float32), {}
        scores = self.model_wrapper.score_hidden(batch, hidden, **head_options | self._head_options)
        return importance_weights(batch, scores.logprobs, self.args, self._corrects_sampler)

    @property
    def _head_options(self) -> dict[str, Any]:
        """The temperature and suppressed tokens, which define the policy and so apply to scoring too."""
        return self._generator.sampling.head_options

    def _further_rewards(self) -> list[RewardFunction]:
        """Return the reward functions that come after `reward_funcs`, each with a weight of 1."""
        return []

    def _make_generator(self, sampler: Sampler) -> None:
        rewards = self._reward_functions
        self._generator = RolloutGenerator(self._policy, sampler, rewards, self.state, self.train_examples)

    def _replace_train_dataset(self, dataset: Dataset) -> None:
        super()._replace_train_dataset(dataset)
        self._make_generator(self._generator.sampler)

    def _check_overrides(self) -> None:
        given = {name: getattr(self, name) for name in ("compute_metrics", "preprocess_logits_for_metrics")}
        compat.check_arguments(self, {"data_collator": self._data_collator} | given)
        super()._check_overrides()

    def _other_weights(self) -> list[Tensor]:
        return (self._reward_functions.model_weights if self._reward_functions else []) + super()._other_weights()

    def _workload(self, largest: int, longest: int) -> Workload:
        args, prompts = self.args, self.batch_schedule.examples
        sequence, group = largest + args.max_completion_length, largest + self._group_size * args.max_completion_length
        padded = args.per_device_train_batch_size * sequence * (1 + self.is_paired)
        workload = Workload(group if self.is_paired else sequence, group * prompts, group, padded_tokens=padded)
        if args.server_url:
            return workload
        return workload.with_sampler(largest, args.max_completion_length, self._group_size, prompts)

    def _plan_memory(self) -> None:
        try:
            super()._plan_memory()
        except InputError as error:
            if "use shorter rows" not in str(error) or not len(self.train_examples):
                raise
            longest = max(self.train_examples, key=lambda prompt: len(prompt.ids))
            raise InputError(
                f"{error} The longest prompt is in {longest.row.place}, with {len(longest.ids):,} tokens."
            ) from None
