"""The SAE architectures: the TopK family, which runs on the sparse kernels, and the dense ones with an L1 penalty."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from burnish.distributed import world_group
from burnish.kernels.sparse import Selection, batch_topk, topk
from burnish.sae.training_sae import Reconstruction, TrainingSAE
from burnish.utils import InputError
from burnish.utils.terms import Term, metric
from burnish.utils.transfers import to_device

_THRESHOLD_RATE = 0.2  # the weight of one step in the moving average of the threshold
_THRESHOLD_TOKENS = 256  # A TopK transcoder estimates its threshold from this many tokens of a step.
_BANDWIDTH = 0.2  # JumpReLU's gradient reaches this fraction of the active entries on either side of the threshold.
_L1_RATE = 0.02  # how fast the L1 coefficient adapts
_FIRST_L0, _L1_WARMUP = 6, 0.7  # L0 starts at most at this many times k, and reaches k after this share of the run.


class TopKSAE(TrainingSAE):
    """Gao et al., 2024: every token keeps its k largest pre-activations."""

    activation = "topk"
    level: Tensor  # the moving average of the threshold that k latents exceed; the name is a checkpoint key

    def init_state(self, threshold: Tensor) -> None:
        self.register_buffer("level", threshold)

    def reconstruct(self, inputs: Tensor, targets: Tensor) -> Reconstruction:
        selection = self._select(inputs)
        return self._decode_selection(self._encode(inputs, self.input_bias, selection).relu(), selection, targets)

    def latent_tensors(self) -> dict[str, Tensor]:
        stays_topk = type(self) is TopKSAE and self.spec.hook_out is None
        return {"b_enc": self.bias} | ({} if stays_topk else {"threshold": self.level.expand_as(self.bias)})

    def _select(self, inputs: Tensor) -> Selection:
        if self.spec.hook_out is not None:  # SAELens has no TopK transcoder, so it is saved with a threshold.
            sample = world_group().all_gather(inputs[:_THRESHOLD_TOKENS].detach())[:_THRESHOLD_TOKENS]
            top = batch_topk(sample, self.encoder, self.bias, self.spec.k * len(sample), self.dtype)
            self._update_threshold(top.values.min())
        return topk(inputs, self.encoder, self.bias, self.spec.k, self.dtype)

    def _decode_selection(self, values: Tensor, selection: Selection, targets: Tensor) -> Reconstruction:
        return Reconstruction(self._decode(values, selection), self._fire_counts(values, selection), {})

    def _global_topk(self, inputs: Tensor, weight: Tensor, bias: Tensor, count: int) -> tuple[Selection, Tensor]:
        """Return this rank's entries among the `count` largest pre-activations of all ranks, and all those values."""
        ranks = world_group()
        local = batch_topk(inputs, weight, bias, min(count, len(inputs) * len(weight)), self.dtype)
        if ranks.size == 1:
            return local, local.values
        values = ranks.all_gather(local.values)
        start = sum(ranks.all_gather_object(len(local.values))[: ranks.rank])
        largest = values.topk(count, sorted=False)
        keep = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, largest.indices, True)
        keep = keep[start : start + len(local.values)]
        return Selection(local.rows[keep], local.latents[keep], local.values[keep], local.shape), largest.values

    def _fire_counts(self, values: Tensor, selection: Selection) -> Tensor:
        return torch.zeros_like(self.silence).index_add_(0, selection.latents, (values > 0).long())

    def _update_threshold(self, threshold: Tensor) -> None:
        self.level.lerp_(threshold.clamp(min=0), _THRESHOLD_RATE)


class BatchTopKSAE(TopKSAE):
    """Bussmann et al., 2024: a step keeps the k x tokens largest of all its pre-activations."""

    def _select(self, inputs: Tensor) -> Selection:
        selection, values = self._global_topk(inputs, self.encoder, self.bias, self.spec.k * self.step_tokens)
        self._update_threshold(values.min())
        return selection


class MatryoshkaSAE(BatchTopKSAE):
    """Bussmann et al., 2025: each of several nested prefixes of the latents must reconstruct the input by itself."""

    def init_state(self, threshold: Tensor) -> None:
        super().init_state(threshold)
        d_sae = self.spec.d_sae
        self.widths = sorted({*(self.args.matryoshka_widths or (d_sae // 16, d_sae // 4)), d_sae} - {0})
        if self.widths[-1] > d_sae:
            raise InputError(f"matryoshka_widths holds {self.widths[-1]}, which is more than d_sae={d_sae}.")

    def _decode_selection(self, values: Tensor, selection: Selection, targets: Tensor) -> Reconstruction:
        # The latents between two widths are a band. Every band of a token is decoded once, as a row of its own.
        count = len(self.widths)
        bands = torch.bucketize(selection.latents, to_device(torch.tensor(self.widths), values.device), right=True)
        by_band = replace(selection, rows=selection.rows * count + bands, shape=(len(targets) * count, self.spec.d_sae))
        output, *outer_bands = self._decode(values, by_band).unflatten(0, (-1, count)).unbind(1)
        inner_loss = targets.new_zeros(())
        for band in outer_bands:
            inner_loss = inner_loss + (targets - output).square().sum()
            output = output + band
        terms = {"inner_mse_loss": Term(inner_loss, per="tokens")}
        return Reconstruction(output, self._fire_counts(values, selection), terms)


class JumpReLUSAE(TopKSAE):
    """Rajamanoharan et al., 2024: every latent learns a threshold through a straight-through estimator.

    L0 is a constraint here, not a penalty. The thresholds share a factor, which is set so that the step's L0 is k, and
    their gradient loses its mean, which is what the constraint's Lagrange multiplier would subtract.
    """

    def init_state(self, threshold: Tensor) -> None:
        super().init_state(threshold)
        self.log_threshold = nn.Parameter(torch.zeros_like(self.bias))  # relative to the shared factor

    def reconstruct(self, inputs: Tensor, targets: Tensor) -> Reconstruction:
        num_active = self.spec.k * self.step_tokens
        count = min(round(num_active * (1 + _BANDWIDTH)), self.step_tokens * self.spec.d_sae)
        with torch.no_grad():
            scales = self.log_threshold.exp()
            scaled, top_values = self._global_topk(inputs, self.encoder / scales[:, None], self.bias / scales, count)
            selection = replace(scaled, values=scaled.values * scales[scaled.latents])
            factor = top_values.kthvalue(count - num_active + 1).values
            half_band = (factor - top_values.min()).clamp(min=1e-12)
            in_band = (scaled.values <= factor + half_band).float()
            slope = (factor.clamp(min=0) / (2 * half_band)).clamp(max=100)
            self._update_threshold(factor)
        surrogate = -self.log_threshold[selection.latents] * slope * in_band
        surrogate = surrogate - in_band * world_group().all_sum(surrogate.sum()) / world_group().all_sum(in_band.sum())
        gates = (scaled.values >= factor) + (surrogate - surrogate.detach())
        values = self._encode(inputs, self.input_bias, selection).relu() * gates
        return self._decode_selection(values, selection, targets)

    def latent_tensors(self) -> dict[str, Tensor]:
        return {"b_enc": self.bias, "threshold": self.level * self.log_threshold.exp()}


class StandardSAE(TrainingSAE):
    """Bricken et al., 2023: a ReLU and an L1 penalty."""

    penalty: Tensor  # the adaptive L1 coefficient; the name is a checkpoint key

    def init_state(self, threshold: Tensor) -> None:
        self.bias.fill_(-threshold)  # L0 then starts near k, so the penalty need not kill latents to get there.
        self.register_buffer("penalty", 2 * threshold)

    def reconstruct(self, inputs: Tensor, targets: Tensor) -> Reconstruction:
        latents = (self._matmul(inputs, self.encoder.T) + self.bias).relu()
        fire_counts = (latents > 0).sum(0)
        return Reconstruction(self._matmul(latents, self.decoder), fire_counts, self._l1_terms(latents, fire_counts))

    @property
    def _target(self) -> float:
        """L0 falls to k slowly, since the penalty's full weight would at first kill the latents of rare features."""
        room = max(self.spec.d_sae / 4 / self.spec.k, 1)  # At most a quarter of the latents are active at first.
        most = min(math.log(_FIRST_L0), _L1_RATE * self.args.steps / 8, math.log(room))
        return self.spec.k * math.exp(most * max(1 - self.progress / _L1_WARMUP, 0))

    def _l1_terms(self, latents: Tensor, fire_counts: Tensor) -> dict[str, Term]:
        if self.args.l1_coefficient is None:  # A proportional-integral controller steers L0 towards k.
            excess = (world_group().all_sum(fire_counts.sum()) / (self.step_tokens * self._target)).log().clamp(-1, 1)
            coefficient = self.penalty.mul_((_L1_RATE * excess).exp()) * excess.exp()
        else:
            coefficient = latents.new_full((), self.args.l1_coefficient)
        l1_loss = Term(coefficient * latents.sum(), per="tokens")
        return {"l1_loss": l1_loss, "l1_coefficient": metric(coefficient, per="steps")}


class GatedSAE(StandardSAE):
    """Rajamanoharan et al., 2024: a gate with the L1 penalty decides which latents fire, and a second path how much."""

    activation = "gated"

    def init_state(self, threshold: Tensor) -> None:
        super().init_state(threshold)
        self.magnitude_bias = nn.Parameter(torch.zeros_like(self.bias))
        self.log_gain = nn.Parameter(torch.zeros_like(self.bias))

    def reconstruct(self, inputs: Tensor, targets: Tensor) -> Reconstruction:
        projections = self._matmul(inputs, self.encoder.T)
        gates = (projections + self.bias).relu()
        latents = (projections * self.log_gain.exp() + self.magnitude_bias).relu() * (gates > 0)
        fire_counts = (latents > 0).sum(0)
        gate_loss = Term((targets - self._matmul(gates, self.decoder)).square().sum(), per="tokens")
        output = self._matmul(latents, self.decoder)
        return Reconstruction(output, fire_counts, self._l1_terms(gates, fire_counts) | {"gate_loss": gate_loss})

    def latent_tensors(self) -> dict[str, Tensor]:
        return {"b_gate": self.bias, "b_mag": self.magnitude_bias, "r_mag": self.log_gain}


ARCHITECTURES: dict[str, type[TrainingSAE]] = {
    "topk": TopKSAE,
    "batchtopk": BatchTopKSAE,
    "matryoshka_batchtopk": MatryoshkaSAE,
    "jumprelu": JumpReLUSAE,
    "gated": GatedSAE,
    "standard": StandardSAE,
}
