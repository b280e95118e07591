"""The settings of the methods that learn from a fixed dataset of preferences."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from burnish.config import trl_fields
from burnish.config.language_model import AnswersConfig, LanguageModelConfig, Truncation
from burnish.config.settings import Count, Floats, NonNegative, OneOrMore, Positive, Ratio, option
from burnish.config.training import Order
from burnish.utils import InputError

DPOLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "udpo", "exo_pair", "nca_pair", "bco_pair", "sppo_hard",
    "apo_zero", "apo_down", "discopop", "aot", "aot_unpaired", "sft",
]  # fmt: skip
DPOLosses = Annotated[list[DPOLoss], OneOrMore, Field(min_length=1)]
Smoothing = Annotated[float, Field(ge=0, lt=0.5)]
Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
SORTED_LOSSES = {"aot", "aot_unpaired"}
SMOOTHED_LOSSES = {"robust", "udpo", "exo_pair", *SORTED_LOSSES}
_REVERSE_KL_LOSSES = {"nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", *SORTED_LOSSES}


@dataclass(kw_only=True)
class PairConfig(LanguageModelConfig):
    """The settings of every method that trains on fixed rows of preferences."""

    learning_rate: NonNegative = option(1e-6, "The peak learning rate.")
    max_length: Count | None = option(1024, "Truncate prompt plus completion to this many tokens; none keeps all.")
    disable_dropout: bool = option(True, "Turn dropout off during training.")


@dataclass(kw_only=True)
class SyncConfig(LanguageModelConfig):
    """The settings of a reference model that follows the policy. GRPO and RLOO have them too."""

    sync_ref_model: bool = option(False, "Move the reference model toward the policy at intervals (TR-DPO).")
    ref_model_sync_steps: Count = option(512, "The number of steps between two moves of sync_ref_model.")
    ref_model_mixup_alpha: Ratio = option(0.6, "The policy's share in the new reference model.")


@dataclass(kw_only=True)
class ReferenceConfig(PairConfig, SyncConfig, AnswersConfig):
    """The settings that DPO and KTO share."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.PREFERENCE
    beta: Positive = option(0.1, "Higher values keep the policy closer to the reference model.")
    precompute_ref_log_probs: bool = option(False, "Run the reference model before training, then free its memory.")

    def check(self) -> None:
        super().check()
        if self.sync_ref_model and self.precompute_ref_log_probs:
            raise InputError(
                "sync_ref_model changes the reference, so precompute_ref_log_probs cannot be used with it."
            )


@dataclass(kw_only=True)
class DPOConfig(ReferenceConfig):
    """The settings of direct preference optimization."""

    truncation_mode: Truncation = option("keep_start", "Which end of a sequence to keep when it is truncated.")
    loss_type: DPOLosses = option(["sigmoid"], "The loss, or several losses to add up.")
    loss_weights: Floats | None = option(None, "The weight of each loss in loss_type. Defaults to 1 for all.")
    label_smoothing: Smoothing = option(0.0, "The fraction of flipped labels, for robust, udpo, exo_pair and aot.")
    ld_alpha: Ratio | None = option(
        None, "LD-DPO's weight for the tokens of the longer completion that lie beyond the length of the shorter one."
    )
    f_divergence_type: Divergence = option("reverse_kl", "The divergence from the reference model that is penalized.")
    f_alpha_divergence_coef: float = option(0.5, "The alpha of f_divergence_type=alpha_divergence.")
    discopop_tau: Positive = option(0.05, "The temperature at which the discopop loss blends its two terms.")
    use_weighting: bool = option(False, "Weight each pair by how likely the policy is to give its answers (WPO).")

    def check(self) -> None:
        super().check()
        if (weights := self.loss_weights) is not None and len(weights) != len(self.loss_type):
            raise InputError(f"loss_weights has {len(weights)} values, but loss_type has {len(self.loss_type)}.")
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise InputError("The exo_pair loss needs label_smoothing above 0; its paper uses 0.001.")
        if self.use_weighting and (losses := SORTED_LOSSES & set(self.loss_type)):
            raise InputError(f"use_weighting weights pairs, which the {min(losses)} loss takes apart. Leave one out.")
        if self.f_divergence_type != "reverse_kl" and (losses := _REVERSE_KL_LOSSES & set(self.loss_type)):
            raise InputError(f"The {min(losses)} loss is defined for f_divergence_type='reverse_kl' only.")


@dataclass(kw_only=True)
class KTOConfig(ReferenceConfig):
    """The settings of Kahneman-Tversky optimization."""

    train_sampling_strategy: Order = option("sequential", "The order of the examples, after one seeded shuffle.")
    loss_type: Literal["kto", "apo_zero_unpaired"] = option("kto", "The loss; only kto estimates a KL term.")
    desirable_weight: NonNegative = option(1.0, "The loss weight of examples whose label is true.")
    undesirable_weight: NonNegative = option(1.0, "The loss weight of examples whose label is false.")

    def check(self) -> None:
        super().check()
        if self.loss_type == "kto" and self.examples_per_step < 2:
            raise InputError("KTO estimates its KL term from the other rows of a step. Use a batch size of 2 or more.")


@dataclass(kw_only=True)
class ORPOConfig(PairConfig, AnswersConfig):
    """The settings of odds ratio preference optimization."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.ORPO
    beta: NonNegative = option(0.1, "The weight of the odds ratio term, which the paper calls lambda.")


@dataclass(kw_only=True)
class RewardConfig(PairConfig):
    """The settings of reward model training."""

    learning_rate: NonNegative = option(1e-4, "The peak learning rate.")
    max_length: Count | None = option(1024, "Drop pairs with a sequence of more tokens than this; none keeps all.")
    center_rewards_coefficient: NonNegative | None = option(None, "The weight of a loss that centers rewards on 0.")
    router_aux_loss_coef: NonNegative | None = option(0.0, "The weight of the MoE load-balancing loss.")
