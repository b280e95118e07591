"""An SAE in training: what all architectures share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.config.sae import SAEConfig
from burnish.distributed.world import world_group
from burnish.kernels.sparse import decoded, encoded, top_of_rows
from burnish.sae.model import SAE, SAEFormat
from burnish.utils.modules import GradientBuffers
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Term, metric

_FITTING_ROWS = 1024


@dataclass(frozen=True)
class SAESpec:
    """One SAE of a run."""

    name: str  # empty if it is the only one
    hook: str
    hook_out: str | None
    d_sae: int
    k: int


class Pass(NamedTuple):
    output: Tensor  # without the decoder's bias and the skip
    firings: Tensor  # of each latent
    terms: dict[str, Term]  # an architecture's own


class TrainingSAE(nn.Module, ABC):
    """Works on centred inputs of unit variance. A latent is a row of both `encoder` and `decoder`."""

    activation: ClassVar[Any]  # of the saved form
    mean_in: Tensor
    mean_out: Tensor
    scale_in: Tensor
    scale_out: Tensor
    silence: Tensor  # tokens since each latent fired

    def __init__(
        self,
        spec: SAESpec,
        args: SAEConfig,
        inputs: Tensor,
        targets: Tensor,
        dtype: torch.dtype,
        gradient_buffers: GradientBuffers,
    ) -> None:
        """`inputs` and `targets` are a sample of the data; `dtype` is that of the dense products."""
        super().__init__()
        self.spec, self.args, self.dtype = spec, args, dtype
        self.gradient_buffers = gradient_buffers
        for side, sample in (("in", inputs), ("out", targets)):
            sharded = (sample - sample.mean(0)).square().mean().sqrt()
            is_scaled = args.normalize_activations != "none" and sharded > 0
            self.register_buffer(f"mean_{side}", sample.mean(0))
            self.register_buffer(f"scale_{side}", 1 / sharded if is_scaled else torch.ones(()))
        self.register_buffer("silence", torch.zeros(spec.d_sae, dtype=torch.long))
        inputs, targets = self.normalised(inputs, targets)
        self.encoder, self.decoder = map(nn.Parameter, self._first_directions(inputs, targets))
        self.bias, self.offset = nn.Parameter(torch.zeros(spec.d_sae)), nn.Parameter(torch.zeros(targets.shape[1]))
        self.skip = nn.Parameter(torch.zeros(targets.shape[1], inputs.shape[1])) if args.skip_connection else None
        with torch.no_grad():
            self._fit_scale(inputs[-_FITTING_ROWS:], targets[-_FITTING_ROWS:])

    @abstractmethod
    def code(self, inputs: Tensor, wanted: Tensor) -> Pass:
        """Encode and decode. `wanted` is what the decoded latents should be."""

    @abstractmethod
    def start_at(self, level: Tensor) -> None:
        """Set up the architecture's own state, given the pre-activation above which k latents lie."""

    @abstractmethod
    def by_latent(self) -> dict[str, Tensor]:
        """The saved form's biases and thresholds, for normalised inputs."""

    def normalised(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scaled = (inputs - self.mean_in) * self.scale_in
        return scaled, scaled if self.spec.hook_out is None else (targets - self.mean_out) * self.scale_out

    @property
    def step_tokens(self) -> int:
        """Over all ranks, each of which has a share of them."""
        return self.args.train_batch_size_tokens

    @property
    def shift(self) -> Tensor | None:
        """What is taken off the input: the decoder's bias, unless that lies in another space."""
        return self.offset if self.spec.hook_out is None else None

    def terms(self, inputs: Tensor, targets: Tensor) -> dict[str, Term]:
        inputs, targets = self.normalised(inputs, targets)
        wanted = targets - self.offset
        if self.skip is not None:
            wanted = wanted - (inputs.to(self.dtype) @ self.skip.to(self.dtype).T).float()
        inputs = inputs if self.shift is None else wanted
        output, firings, terms = self.code(inputs, wanted)
        errors = wanted - output
        revival = self.auxk_loss(inputs, errors.detach())
        self.silence.add_(self.step_tokens).masked_fill_(world_group().all_sum(firings) > 0, 0)
        mean = world_group().all_sum(targets.sum(0)) / self.step_tokens
        return terms | {
            "mse_loss": Term(errors.square().sum(), per="tokens"),
            "aux_loss": Term(revival, per="tokens", weight=self.args.aux_loss_coefficient),
            "variance": metric((targets - mean).square(), per="tokens"),
            "l0": metric(firings, per="tokens"),
            "dead_latents": metric(self.silence >= self.args.tokens_until_dead, per="steps"),
        }

    def auxk_loss(self, inputs: Tensor, errors: Tensor) -> Tensor:
        """How far the strongest dead latents are from making up the errors. The decoder's bias has no part in it."""
        dead = (self.silence >= self.args.tokens_until_dead).nonzero()[:, 0]
        if not len(dead) or not self.args.aux_loss_coefficient:
            return errors.new_zeros(())
        with torch.no_grad():
            among = top_of_rows(inputs, self.encoder[dead], self.bias[dead], min(self.spec.k, len(dead)), self.dtype)
        selection = replace(among, latents=dead[among.latents], shape=(len(inputs), self.spec.d_sae))
        values = encoded(inputs, None, self.encoder, self.bias, selection, self.gradient_buffers.get(self.encoder))
        return (
            (errors - decoded(values, self.decoder, selection, self.gradient_buffers.get(self.decoder))).square().sum()
        )

    @torch.no_grad()
    def remove_parallel_gradient(self, gradient: Tensor) -> None:
        """Take from the decoder's gradient what would only change the rows' lengths."""
        for part, rows in zip(gradient.split(512), self.decoder.split(512), strict=True):
            part.addcmul_(rows, (part * rows).sum(1, keepdim=True), value=-1)

    @torch.no_grad()
    def normalize_decoder(self) -> None:
        self.decoder.div_(self.decoder.norm(dim=1, keepdim=True))

    @torch.no_grad()
    def to_sae(self, metadata: dict[str, Any]) -> SAE:
        """The same function of raw activations, with unit decoder rows and latents in the output's units."""
        gain, is_transcoder = self.scale_in / self.scale_out, self.spec.hook_out is not None
        tensors = {name: each if name == "r_mag" else each / self.scale_out for name, each in self.by_latent().items()}
        tensors |= {
            "W_enc": self.encoder.T * gain,
            "W_dec": self.decoder,
            "b_dec": self.mean_out + self.offset / self.scale_out,
        }
        if is_transcoder:
            tensors["b_enc"] = tensors["b_enc"] - self.mean_in @ tensors["W_enc"]
        if self.skip is not None:
            tensors["W_skip"] = self.skip * gain
            tensors["b_dec"] = tensors["b_dec"] - tensors["W_skip"] @ self.mean_in
        hooks = {"hook_name": self.spec.hook} | ({"hook_name_out": self.spec.hook_out} if is_transcoder else {})
        activation: Any = "jumprelu" if "threshold" in tensors else self.activation
        form = SAEFormat(
            activation,
            self.spec.k if activation == "topk" else None,
            not is_transcoder,
            is_transcoder,
            metadata | hooks,
        )
        return SAE(form, {name: each.clone() for name, each in tensors.items()})

    def _first_directions(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Between a data point and a random direction: near enough to fire, and unlike each other."""
        generator = torch.Generator().manual_seed(derive_seed(self.args.seed, "sae"))
        picks = torch.arange(self.spec.d_sae) % max(len(inputs) - _FITTING_ROWS, len(inputs) // 2, 1)

        def near(sample: Tensor) -> Tensor:
            noise = torch.randn(len(picks), sample.shape[1], generator=generator)
            return F.normalize(F.normalize(sample[picks]) + F.normalize(noise))

        encoder = near(inputs)
        return encoder, encoder.clone() if self.spec.hook_out is None else near(targets)

    def _fit_scale(self, inputs: Tensor, targets: Tensor) -> None:
        """Scale the encoder so that the first reconstructions are as good as these directions allow."""
        selection = top_of_rows(inputs, self.encoder, self.bias, self.spec.k, torch.float32)
        output = decoded(selection.values.relu(), self.decoder, selection)
        gain = ((output * targets).sum() / output.square().sum()).nan_to_num(1.0).clamp(min=1e-3)
        self.encoder.mul_(gain)
        level = gain * selection.values.view(len(inputs), -1).amin(1).median()
        self.start_at((0.999 * level).clamp(min=1e-6))  # not exactly at an activation, where rounding would decide
