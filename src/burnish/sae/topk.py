"""The architectures that select their latents, so that only the encoder's product is dense."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from burnish.core.errors import InputError
from burnish.core.method import Term
from burnish.kernels.sparse import Selection, decoded, encoded, top_of_batch, top_of_rows
from burnish.parallel.world import everyone
from burnish.sae.learner import Learner, Pass

_LEVEL_RATE = 0.2
_LEVEL_ROWS = 256
_JUMP_BAND = 0.2  # of the active entries, on each side of the threshold


class TopK(Learner):
    """Gao et al., 2024: each token keeps its k largest."""

    activation = "topk"
    level: Tensor  # the running threshold at which k latents fire on average

    def start_at(self, level: Tensor) -> None:
        self.register_buffer("level", level)

    def select(self, inputs: Tensor) -> Selection:
        if self.spec.hook_out is not None:  # SAELens has no TopK transcoder, so it is saved with a threshold
            some = everyone().gather(inputs[:_LEVEL_ROWS].detach())[:_LEVEL_ROWS]
            self._follow(top_of_batch(some, self.encoder, self.bias, self.spec.k * len(some), self.dtype).values.min())
        return top_of_rows(inputs, self.encoder, self.bias, self.spec.k, self.dtype)

    def code(self, inputs: Tensor, wanted: Tensor) -> Pass:
        selection = self.select(inputs)
        values = encoded(inputs, self.shift, self.encoder, self.bias, selection).relu()
        return self.decode(values, selection, wanted)

    def decode(self, values: Tensor, selection: Selection, wanted: Tensor) -> Pass:
        return Pass(decoded(values, self.decoder, selection), self._firings(values, selection), {})

    def by_latent(self) -> dict[str, Tensor]:
        is_exact = type(self) is TopK and self.spec.hook_out is None
        return {"b_enc": self.bias} | ({} if is_exact else {"threshold": self.level.expand_as(self.bias)})

    def _top_of_step(self, inputs: Tensor, weight: Tensor, bias: Tensor, count: int) -> tuple[Selection, Tensor]:
        """This rank's entries among the `count` largest of all ranks', and the values of all those."""
        own, ranks = top_of_batch(inputs, weight, bias, min(count, len(inputs) * len(weight)), self.dtype), everyone()
        if ranks.size == 1:
            return own, own.values
        values, first = ranks.gather(own.values), sum(ranks.objects(len(own.values))[: ranks.rank])
        largest = values.topk(count, sorted=False)
        kept = torch.zeros_like(values, dtype=torch.bool).index_fill_(0, largest.indices, True)[first:][
            : len(own.values)
        ]
        return Selection(own.rows[kept], own.latents[kept], own.values[kept], own.shape), largest.values

    def _firings(self, values: Tensor, selection: Selection) -> Tensor:
        return torch.zeros_like(self.silence).index_add_(0, selection.latents, (values > 0).long())

    def _follow(self, level: Tensor) -> None:
        self.level.lerp_(level.clamp(min=0), _LEVEL_RATE)


class BatchTopK(TopK):
    """Bussmann et al., 2024: a step keeps the largest k x tokens of all its pre-activations."""

    def select(self, inputs: Tensor) -> Selection:
        selection, values = self._top_of_step(inputs, self.encoder, self.bias, self.spec.k * self.step_tokens)
        self._follow(values.min())
        return selection


class Matryoshka(BatchTopK):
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
        for index, band in enumerate(decoded(values, self.decoder, banded).unflatten(0, (-1, count)).unbind(1)):
            output = output + band
            inner = inner + (wanted - output).square().sum() if index < count - 1 else inner
        return Pass(output, self._firings(values, selection), {"inner_mse_loss": Term(inner, per="tokens")})


class JumpReLU(TopK):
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
        slopes = slopes - is_near * everyone().sum(slopes.sum()) / everyone().sum(is_near.sum())
        gates = (ranked.values >= level) + (slopes - slopes.detach())
        values = encoded(inputs, self.shift, self.encoder, self.bias, selection).relu() * gates
        return self.decode(values, selection, wanted)

    def by_latent(self) -> dict[str, Tensor]:
        return {"b_enc": self.bias, "threshold": self.level * self.log_threshold.exp()}
