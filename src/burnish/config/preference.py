"""Settings of the methods that learn from fixed preferences."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from burnish.config import trl_fields
from burnish.config.settings import Count, NonNegative, Positive, Share, as_list, option
from burnish.config.training import LanguageModelConfig
from burnish.utils.errors import InputError

DPOLoss = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "robust",
    "udpo",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
]
SMOOTHED_LOSSES = {"robust", "udpo", "exo_pair"}
_LOSSES_OF_LOG_RATIOS = {"nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"}


@dataclass(kw_only=True)
class PairConfig(LanguageModelConfig):
    learning_rate: NonNegative = option(1e-6, "Peak learning rate.")
    max_length: Count | None = option(1024, "Longest prompt and answer in tokens; none keeps every token.")
    disable_dropout: bool = option(True, "Train with dropout off.")


@dataclass(kw_only=True)
class ReferenceConfig(PairConfig):
    trl_only_fields = trl_fields.TRAINING | trl_fields.PREFERENCE

    beta: Positive = option(0.1, "How firmly the model is held to the reference.")
    precompute_ref_log_probs: bool = option(False, "Score every row first, and hold no reference while training.")


@dataclass(kw_only=True)
class DPOConfig(ReferenceConfig):
    """Settings of direct preference optimization."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.PREFERENCE | trl_fields.DPO

    truncation_mode: Literal["keep_start", "keep_end"] = option("keep_start", "Which end of a long row stays.")
    loss_type: Annotated[list[DPOLoss], BeforeValidator(as_list), Field(min_length=1)] = option(
        ["sigmoid"], "The loss, or several to add up."
    )
    loss_weights: Annotated[list[float], BeforeValidator(as_list)] | None = option(None, "A weight for each loss.")
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = option(
        0.0, "The share of wrong labels, for robust, udpo and exo_pair."
    )
    ld_alpha: Share | None = option(None, "Weight of the tokens by which one answer is longer (LD-DPO).")
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = option(
        "reverse_kl", "The divergence from the reference that is penalised."
    )
    f_alpha_divergence_coef: float = option(0.5, "The alpha of alpha_divergence.")
    discopop_tau: Positive = option(0.05, "The temperature at which discopop blends its two losses.")

    def check(self) -> None:
        super().check()
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise InputError(
                f"loss_weights has {len(self.loss_weights)} values, but loss_type has {len(self.loss_type)}."
            )
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise InputError("The exo_pair loss needs label_smoothing above 0; its paper uses 0.001.")
        if self.f_divergence_type != "reverse_kl" and (fixed := _LOSSES_OF_LOG_RATIOS & set(self.loss_type)):
            raise InputError(f"The {min(fixed)} loss is defined for f_divergence_type='reverse_kl' only.")


@dataclass(kw_only=True)
class KTOConfig(ReferenceConfig):
    """Settings of Kahneman-Tversky optimization."""

    train_sampling_strategy: Literal["random", "sequential"] = option(
        "sequential", "Order of the rows, after one shuffle by the seed."
    )
    loss_type: Literal["kto", "apo_zero_unpaired"] = option("kto", "apo_zero_unpaired needs no KL estimate.")
    desirable_weight: NonNegative = option(1.0, "Weight of the rows labelled true.")
    undesirable_weight: NonNegative = option(1.0, "Weight of the rows labelled false.")

    def check(self) -> None:
        super().check()
        if self.loss_type == "kto" and self.examples_per_step < 2:
            raise InputError("KTO estimates its KL term from the other rows of a step. Use a batch size of 2 or more.")


@dataclass(kw_only=True)
class ORPOConfig(PairConfig):
    """Settings of odds ratio preference optimization."""

    trl_only_fields = trl_fields.TRAINING | trl_fields.harmless(padding_value=None, max_completion_length=None)
    trl_only_fields |= trl_fields.refused("Sample in a callback's on_evaluate.", generate_during_eval=False)
    trl_only_fields |= trl_fields.refused("Use a causal model.", is_encoder_decoder=None)

    beta: NonNegative = option(0.1, "Weight of the odds ratio.")


@dataclass(kw_only=True)
class RewardConfig(PairConfig):
    """Settings of reward modelling."""

    learning_rate: NonNegative = option(1e-4, "Peak learning rate.")
    max_length: Count | None = option(1024, "Pairs with a longer text are dropped; none keeps them all.")
    center_rewards_coefficient: NonNegative | None = option(None, "Weight of a term that centres rewards on 0.")
    router_aux_loss_coef: NonNegative | None = option(0.0, "Weight of the experts' balancing loss.")
