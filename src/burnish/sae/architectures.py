"""The architectures that select their latents, so that only the encoder's product is dense."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from burnish.distributed.world import world_group
from burnish.kernels.sparse import Selection, decoded, encoded, top_of_batch, top_of_rows
from burnish.sae.training_sae import Pass, TrainingSAE
from burnish.utils.errors import InputError
from burnish.utils.terms import Term, metric

_LEVEL_RATE = 0.2
_LEVEL_ROWS = 256
_JUMP_BAND = 0.2  # of the active entries, on each side of the threshold


class TopKSAE(TrainingSAE):
    """Gao et al., 2024: each token keeps its k largest."""

    activation = "topk"
    level: Tensor  # the running threshold at which k latents fire on average

    def start_at(self, level: Tensor) -> None:
        self.register_buffer("level", level)

    def select(self, inputs: Tensor) -> Selection:
        if self.spec.hook_out is not None:  # SAELens has no TopK transcoder, so it is saved with a threshold
            some = world_group().all_gather(inputs[:_LEVEL_ROWS].detach())[:_LEVEL_ROWS]
            self._follow(top_of_batch(some, self.encoder, self.bias, self.spec.k * len(some), self.dtype).values.min())
        return top_of_rows(inputs, self.encoder, self.bias, self.spec.k, self.dtype)

    def code(self, inputs: Tensor, wanted: Tensor) -> Pass:
        selection = self.select(inputs)
        values = encoded(
            inputs, self.shift, self.encoder, self.bias, selection, self.gradient_buffers.get(self.encoder)
        ).relu()
        return self.decode(values, selection, wanted)

    def decode(self, values: Tensor, selection: Selection, wanted: Tensor) -> Pass:
        return Pass(
            decoded(values, self.decoder, selection, self.gradient_buffers.get(self.decoder)),
            self._firings(values, selection),
            {},
        )

    def by_latent(self) -> dict[str, Tensor]:
        is_exact = type(self) is TopKSAE and self.spec.hook_out is None
        return {"b_enc": self.bias} | ({} if is_exact else {"threshold": self.level.expand_as(self.bias)})

    def _top_of_step(self, inputs: Tensor, weight: Tensor, bias: Tensor, count: int) -> tuple[Selection, Tensor]:
        """This rank's entries among the `count` largest of all ranks', and the values of all those."""
        own, ranks = (
            top_of_batch(inputs, weight, bias, min(count, len(inputs) * len(weight)), self.dtype),
            world_group(),
        )
        if ranks.size == 1:
            return own, own.values
        values, first = ranks.all_gather(own.values), sum(ranks.all_gather_object(len(own.values))[: ranks.rank])
        largest = values.topk(count, sorted=False)
        kept = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, largest.indices, True)[first:][
            : len(own.values)
        ]
        return Selection(own.rows[kept], own.latents[kept], own.values[kept], own.shape), largest.values

    def _firings(self, values: Tensor, selection: Selection) -> Tensor:
        return torch.zeros_like(self.silence).index_add_(0, selection.latents, (values > 0).long())

    def _follow(self, level: Tensor) -> None:
        self.level.lerp_(level.clamp(min=0), _LEVEL_RATE)


class BatchTopKSAE(TopKSAE):
    """Bussmann et al., 2024: a step keeps the largest k x tokens of all its pre-activations."""

    def select(self, inputs: Tensor) -> Selection:
        selection, values = self._top_of_step(inputs, self.encoder, self.bias, self.spec.k * self.step_tokens)
        self._follow(values.min())
        return selection


class MatryoshkaSAE(BatchTopKSAE):
    """Bussmann et al., 2025: each of several nested widths must reconstruct the input by itself."""

    def start_at(self, level: Tensor) -> None:
        super().start_at(level)
        d_sae = self.spec.d_sae
        self.widths = sorted({*(self.args.matryoshka_widths or (d_sae // 16, d_sae // 4)), d_sae} - {0})
        if self.widths[-1] > d_sae:
            raise InputError(f"matryoshka_widths holds {self.widths[-1]}, which is more than d_sae={d_sae}.")

    def decode(self, values: Tensor, selection: Selection, wanted: Tensor) -> Pass:
        # Each band of latents is decoded once, as a row of its own.
        count = len(self.widths)
        bands = torch.bucketize(selection.latents, selection.latents.new_tensor(self.widths), right=True)
        banded = replace(selection, rows=selection.rows * count + bands, shape=(len(wanted) * count, self.spec.d_sae))
        output, inner = torch.zeros_like(wanted), wanted.new_zeros(())
        for index, band in enumerate(
            decoded(values, self.decoder, banded, self.gradient_buffers.get(self.decoder))
            .unflatten(0, (-1, count))
            .unbind(1)
        ):
            output = output + band
            inner = inner + (wanted - output).square().sum() if index < count - 1 else inner
        return Pass(output, self._firings(values, selection), {"inner_mse_loss": Term(inner, per="tokens")})


class JumpReLUSAE(TopKSAE):
    """Rajamanoharan et al., 2024: each latent learns a threshold through a straight-through estimate.

    L0 is a constraint here, not a penalty. The thresholds' common level is whatever makes it k in the step,
    and their gradient loses its mean, which is what the constraint's multiplier would take off.
    """

    def start_at(self, level: Tensor) -> None:
        super().start_at(level)
        self.log_threshold = nn.Parameter(torch.zeros_like(self.bias))  # relative to the level

    def code(self, inputs: Tensor, wanted: Tensor) -> Pass:
        active = self.spec.k * self.step_tokens
        count = min(round(active * (1 + _JUMP_BAND)), self.step_tokens * self.spec.d_sae)
        with torch.no_grad():
            relative = self.log_threshold.exp()
            ranked, every = self._top_of_step(inputs, self.encoder / relative[:, None], self.bias / relative, count)
            selection = replace(ranked, values=ranked.values * relative[ranked.latents])
            level = every.kthvalue(count - active + 1).values
            half_band = (level - every.min()).clamp(min=1e-12)
            is_near = (ranked.values <= level + half_band).float()
            self._follow(level)
        slopes = (
            -self.log_threshold[selection.latents] * (level.clamp(min=0) / (2 * half_band)).clamp(max=100) * is_near
        )
        slopes = slopes - is_near * world_group().all_sum(slopes.sum()) / world_group().all_sum(is_near.sum())
        gates = (ranked.values >= level) + (slopes - slopes.detach())
        values = (
            encoded(
                inputs, self.shift, self.encoder, self.bias, selection, self.gradient_buffers.get(self.encoder)
            ).relu()
            * gates
        )
        return self.decode(values, selection, wanted)

    def by_latent(self) -> dict[str, Tensor]:
        return {"b_enc": self.bias, "threshold": self.level * self.log_threshold.exp()}


_STEERING_RATE = 0.02


class StandardSAE(TrainingSAE):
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
            excess = (world_group().all_sum(firings.sum()) / (self.step_tokens * self.spec.k)).log().clamp(-1, 1)
            coefficient = self.penalty.mul_((_STEERING_RATE * excess).exp()) * excess.exp()
        else:
            coefficient = latents.new_tensor(self.args.l1_coefficient)
        return {
            "l1_loss": Term(coefficient * latents.sum(), per="tokens"),
            "l1_coefficient": metric(coefficient, per="steps"),
        }


class GatedSAE(StandardSAE):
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
