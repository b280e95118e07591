"""`optim="muon"`: torch's Muon for the hidden matrices, and AdamW for all else, as one optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from burnish.config.training import TrainingConfig

# Muon is not meant for the weights that have a row or a column for each token, nor for an output layer.
_OUTER_NAMES = ("lm_head.", "score.", "lora_embedding_", "trainable_tokens_")


class MuonWithAdamW(Optimizer):
    """Muon for the hidden matrices, and AdamW for all other weights. Checkpoints store this class's name."""

    def __init__(self, groups: list[dict[str, Any]], model: nn.Module, args: TrainingConfig) -> None:
        hidden, lr = _hidden_matrices(model), args.peak_learning_rate
        for_muon, for_adamw = (_select(groups, hidden, is_hidden) for is_hidden in (True, False))
        # Scaled like AdamW's, Muon's updates take the same learning rate and weight decay (Liu et al., 2025).
        options: Mapping[str, Any] = {"adjust_lr_fn": "match_rms_adamw"} | args.optimizer_options
        betas = (args.adam_beta1, args.adam_beta2)
        self._parts: list[Optimizer] = []
        if for_muon:
            self._parts.append(torch.optim.Muon(for_muon, lr, **options))
        if for_adamw:
            self._parts.append(torch.optim.AdamW(for_adamw, lr, betas, args.adam_epsilon))
        super().__init__([group for part in self._parts for group in part.param_groups], {"lr": lr})

    def step(self) -> None:  # type: ignore[override]
        """Take a step with both optimizers."""
        groups = iter(self.param_groups)
        for part in self._parts:  # Loading a state replaces both attributes.
            part.state, part.param_groups = self.state, [next(groups) for _ in part.param_groups]
            part.step()


def _select(groups: list[dict[str, Any]], hidden: set[int], is_hidden: bool) -> list[dict[str, Any]]:
    selected = (group | {"params": [p for p in group["params"] if (id(p) in hidden) == is_hidden]} for group in groups)
    return [group for group in selected if group["params"]]


def _hidden_matrices(model: nn.Module) -> set[int]:
    outer = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    outer += filter(None, [getattr(model, "get_output_embeddings", lambda: None)()])
    matrices = ((name, weight) for name, weight in model.named_parameters() if weight.ndim == 2)
    inner = {id(weight) for name, weight in matrices if not any(map(name.__contains__, _OUTER_NAMES))}
    return inner - {id(weight) for module in outer for weight in module.parameters()}
