"""The architectures that an L1 penalty makes sparse. Their products are dense."""

import torch
from torch import Tensor, nn

from burnish.core.method import Term, logged
from burnish.parallel.world import everyone
from burnish.sae.learner import Learner, Pass

_STEERING_RATE = 0.02


class Standard(Learner):
    """Bricken et al., 2023: a ReLU and an L1 penalty."""

    activation = "relu"
    penalty: Tensor

    def start_at(self, level: Tensor) -> None:
        self.bias.fill_(-level)  # so that L0 starts near k, and the penalty need not kill latents to get there
        self.register_buffer("penalty", 2 * level)

    def code(self, inputs: Tensor, wanted: Tensor) -> Pass:
        latents = (self._product(inputs, self.encoder.T) + self.bias).relu()
        firings = (latents > 0).sum(0)
        return Pass(self._product(latents, self.decoder), firings, self._sparsity(latents, firings))

    def by_latent(self) -> dict[str, Tensor]:
        return {"b_enc": self.bias}

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.to(self.dtype) @ right.to(self.dtype)).float()

    def _sparsity(self, latents: Tensor, firings: Tensor) -> dict[str, Term]:
        """Unless the coefficient is given, it is steered towards an L0 of k, by the error and by its integral."""
        if self.args.l1_coefficient is None:
            excess = (everyone().sum(firings.sum()) / (self.step_tokens * self.spec.k)).log().clamp(-1, 1)
            coefficient = self.penalty.mul_((_STEERING_RATE * excess).exp()) * excess.exp()
        else:
            coefficient = latents.new_tensor(self.args.l1_coefficient)
        return {
            "l1_loss": Term(coefficient * latents.sum(), per="tokens"),
            "l1_coefficient": logged(coefficient, per="steps"),
        }


class Gated(Standard):
    """Rajamanoharan et al., 2024: one path decides which latents fire and bears the penalty, another how much."""

    activation = "gated"

    def start_at(self, level: Tensor) -> None:
        super().start_at(level)
        self.magnitude_bias, self.log_gain = (nn.Parameter(torch.zeros_like(self.bias)) for _ in range(2))

    def code(self, inputs: Tensor, wanted: Tensor) -> Pass:
        products = self._product(inputs, self.encoder.T)
        gates = (products + self.bias).relu()
        latents = (products * self.log_gain.exp() + self.magnitude_bias).relu() * (gates > 0)
        firings = (latents > 0).sum(0)
        gate_loss = Term((wanted - self._product(gates, self.decoder)).square().sum(), per="tokens")
        return Pass(
            self._product(latents, self.decoder), firings, self._sparsity(gates, firings) | {"gate_loss": gate_loss}
        )

    def by_latent(self) -> dict[str, Tensor]:
        return {"b_gate": self.bias, "b_mag": self.magnitude_bias, "r_mag": self.log_gain}
