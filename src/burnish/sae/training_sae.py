"""The base class of SAEs in training: normalization, initialization, the shared losses and the export."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.config.sae import SAEConfig
from burnish.distributed import world_group
from burnish.kernels.sparse import Selection, SparseDecode, SparseEncode, topk
from burnish.kernels.sparse_rows import select_backend
from burnish.sae.files import Activation, JsonObject, SAEFormat
from burnish.sae.model import SAE
from burnish.utils.modules import GradientBuffers
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Term, metric
from burnish.utils.transfers import HostCopy, to_device

Activations = dict[str, Tensor]  # [tokens, width] by hook name
_CALIBRATION_TOKENS = 1024
_DATA_SHARE = 0.5  # With more of a data point in a first row, more latents die. With less, a short run explains less.


@dataclass(frozen=True)
class SAESpec:
    """What sets one SAE apart from the others of its run."""

    name: str  # It is empty if the run has only one SAE.
    hook: str
    hook_out: str | None  # the hook that a transcoder predicts
    d_sae: int
    k: int
    matmul_dtype: torch.dtype


class Reconstruction(NamedTuple):
    """What an architecture makes of one batch."""

    output: Tensor  # [tokens, d_out], without the decoder's bias and the skip connection
    fire_counts: Tensor  # [d_sae], the number of tokens on which every latent fired
    terms: dict[str, Term]  # the architecture's extra losses and metrics


class TrainingSAE(nn.Module, ABC):
    """An SAE on centered inputs of unit variance. A latent is one row of both `encoder` and `decoder`.

    The names of parameters and buffers, in subclasses too, are checkpoint keys and cannot change. That is why SAELens's
    `b_enc` and `b_dec` are `bias` and `offset` here, and its count of tokens since a latent fired is `silence`.
    """

    activation: ClassVar[Activation] = "relu"  # that of the saved SAE, unless it is saved with a threshold
    mean_in: Tensor
    mean_out: Tensor
    scale_in: Tensor
    scale_out: Tensor
    silence: Tensor
    progress = 1.0  # the share of the run that is done, if the trainer sets it
    _dead: tuple[int, HostCopy] | None = None  # a version of `silence`, and which latents it calls dead

    def __init__(self, spec: SAESpec, args: SAEConfig, sample: Activations, gradient_buffers: GradientBuffers) -> None:
        """Initialize from a sample of raw activations."""
        super().__init__()
        self.spec, self.args, self.dtype, self.gradient_buffers = spec, args, spec.matmul_dtype, gradient_buffers
        self.step_tokens = args.train_batch_size_tokens  # over all ranks
        for side, values in (("in", sample[spec.hook]), ("out", sample[spec.hook_out or spec.hook])):
            std = (values - values.mean(0)).square().mean().sqrt()
            is_scaled = args.normalize_activations != "none" and std > 0
            self.register_buffer(f"mean_{side}", values.mean(0))
            self.register_buffer(f"scale_{side}", 1 / std if is_scaled else torch.ones(()))
        self.register_buffer("silence", torch.zeros(spec.d_sae, dtype=torch.long))
        inputs, targets = self.normalize(sample)
        self.encoder, self.decoder = map(nn.Parameter, self._initial_directions(inputs, targets))
        self.bias = nn.Parameter(torch.zeros(spec.d_sae))
        self.offset = nn.Parameter(torch.zeros(targets.shape[1]))
        self.skip = nn.Parameter(torch.zeros(targets.shape[1], inputs.shape[1])) if args.skip_connection else None
        self._calibrate(inputs[-_CALIBRATION_TOKENS:], targets[-_CALIBRATION_TOKENS:])

    @abstractmethod
    def reconstruct(self, inputs: Tensor, targets: Tensor) -> Reconstruction:
        """Encode and decode `inputs` [tokens, d_in]. `targets` [tokens, d_out] is what the result should be."""

    @abstractmethod
    def init_state(self, threshold: Tensor) -> None:
        """Create the architecture's own state, given the pre-activation that k latents typically exceed."""

    def latent_tensors(self) -> dict[str, Tensor]:
        """Return the saved SAE's tensors of [d_sae] by their SAELens names, for normalized inputs."""
        return {"b_enc": self.bias}

    def normalize(self, raw: Activations) -> tuple[Tensor, Tensor]:
        """Return the centered and scaled inputs and targets, which differ only for a transcoder."""
        inputs, hook_out = (raw[self.spec.hook] - self.mean_in) * self.scale_in, self.spec.hook_out
        return inputs, inputs if hook_out is None else (raw[hook_out] - self.mean_out) * self.scale_out

    @property
    def input_bias(self) -> Tensor | None:
        """Return what is subtracted from the input: the decoder's bias, except in a transcoder."""
        return self.offset if self.spec.hook_out is None else None

    def terms(self, raw: Activations) -> dict[str, Term]:
        """Return the losses and metrics of this rank's part of a step."""
        inputs, targets = self.normalize(raw)
        residual = targets - self.offset
        if self.skip is not None:
            residual = residual - self._matmul(inputs, self.skip.T)
        inputs = inputs if self.input_bias is None else residual
        output, fire_counts, terms = self.reconstruct(inputs, residual)
        errors = residual - output
        aux_loss = self.auxk_loss(inputs, errors.detach())
        self.silence.add_(self.step_tokens).masked_fill_(world_group().all_sum(fire_counts) > 0, 0)
        is_dead = self.silence >= self.args.tokens_until_dead
        self._dead = self.silence._version, HostCopy(is_dead)
        mean = world_group().all_sum(targets.sum(0)) / self.step_tokens
        return terms | {
            "mse_loss": Term(errors.square().sum(), per="tokens"),
            "aux_loss": Term(aux_loss, per="tokens", weight=self.args.aux_loss_coefficient),
            "variance": metric((targets - mean).square(), per="tokens"),
            "l0": metric(fire_counts, per="tokens"),
            "dead_latents": metric(is_dead, per="steps"),
        }

    def auxk_loss(self, inputs: Tensor, errors: Tensor) -> Tensor:
        """Return the squared error with which every token's top k dead latents fit `errors` (Gao et al., 2024)."""
        dead = self._dead_latents()
        if not len(dead) or not self.args.aux_loss_coefficient:
            return errors.new_zeros(())
        with torch.no_grad():
            top_dead = topk(inputs, self.encoder[dead], self.bias[dead], min(self.spec.k, len(dead)), self.dtype)
        selection = replace(top_dead, latents=dead[top_dead.latents], shape=(len(inputs), self.spec.d_sae))
        values = self._encode(inputs, None, selection)  # The decoder's bias gets no gradient from this loss.
        return (errors - self._decode(values, selection)).square().sum()

    @torch.no_grad()
    def remove_parallel_gradient(self, gradient: Tensor) -> None:
        """Remove from the decoder's `gradient` [d_sae, d_out] the part that would only change the rows' norms."""
        select_backend(gradient.device).remove_parallel(gradient, self.decoder)

    @torch.no_grad()
    def normalize_decoder(self) -> None:
        """Scale the decoder's rows back to unit norm."""
        select_backend(self.decoder.device).normalize(self.decoder)

    @torch.no_grad()
    def to_sae(self, metadata: JsonObject) -> SAE:
        """Return the same function on raw activations, with unit decoder rows and latents in the output's units."""
        gain = self.scale_in / self.scale_out
        is_transcoder = self.spec.hook_out is not None
        tensors = {name: x if name == "r_mag" else x / self.scale_out for name, x in self.latent_tensors().items()}
        tensors["W_enc"], tensors["W_dec"] = self.encoder.T * gain, self.decoder
        tensors["b_dec"] = self.mean_out + self.offset / self.scale_out
        metadata = metadata | {"hook_name": self.spec.hook}
        if is_transcoder:
            tensors["b_enc"] = tensors["b_enc"] - self.mean_in @ tensors["W_enc"]
            metadata["hook_name_out"] = self.spec.hook_out
        if self.skip is not None:
            tensors["W_skip"] = self.skip * gain
            tensors["b_dec"] = tensors["b_dec"] - tensors["W_skip"] @ self.mean_in
        activation: Activation = "jumprelu" if "threshold" in tensors else self.activation
        k = self.spec.k if activation == "topk" else None
        form = SAEFormat(activation, k, not is_transcoder, is_transcoder, metadata)
        return SAE(form, {name: tensor.clone() for name, tensor in tensors.items()})

    def _dead_latents(self) -> Tensor:
        """Return their indices. The last step has sent them to the host, unless a checkpoint has been loaded since."""
        if self._dead is None or self._dead[0] != self.silence._version:
            return (self.silence >= self.args.tokens_until_dead).nonzero()[:, 0]
        return to_device(self._dead[1].read().nonzero()[:, 0], self.silence.device)

    def _encode(self, inputs: Tensor, shift: Tensor | None, selection: Selection) -> Tensor:
        buffer = self.gradient_buffers.get(self.encoder)
        return SparseEncode.apply(inputs.detach(), shift, self.encoder, self.bias, selection, buffer)

    def _decode(self, values: Tensor, selection: Selection) -> Tensor:
        return SparseDecode.apply(values, self.decoder, selection, self.gradient_buffers.get(self.decoder))

    def _matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.to(self.dtype) @ right.to(self.dtype)).float()

    def _initial_directions(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return random rows that lean toward a data point, so that latents fire and yet differ."""
        generator = torch.Generator().manual_seed(derive_seed(self.args.seed, "sae"))
        indices = torch.arange(self.spec.d_sae) % max(len(inputs) - _CALIBRATION_TOKENS, len(inputs) // 2, 1)

        def near(sample: Tensor) -> Tensor:
            noise = torch.randn(len(indices), sample.shape[1], generator=generator)
            return F.normalize(_DATA_SHARE * F.normalize(sample[indices]) + F.normalize(noise))

        encoder = near(inputs)
        return encoder, encoder.clone() if self.spec.hook_out is None else near(targets)

    @torch.no_grad()
    def _calibrate(self, inputs: Tensor, targets: Tensor) -> None:
        """Scale the encoder so that the first reconstructions are as good as these directions allow."""
        selection = topk(inputs, self.encoder, self.bias, self.spec.k, torch.float32)
        output = self._decode(selection.values.relu(), selection)
        gain = ((output * targets).sum() / output.square().sum()).nan_to_num(1.0).clamp(min=1e-3)
        self.encoder.mul_(gain)
        threshold = gain * selection.values.view(len(inputs), -1).amin(1).median()
        self.init_state((0.999 * threshold).clamp(min=1e-6))  # Exactly at an activation, rounding would decide.
