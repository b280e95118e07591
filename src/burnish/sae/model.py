"""The trained SAE."""

from contextlib import suppress
from os import PathLike
from typing import Self

import torch
from torch import Tensor, nn

from burnish.sae.files import SAEFormat, read_sae
from burnish.sae.hub import find_folder
from burnish.utils import InputError


class SAE(nn.Module):
    """A trained sparse autoencoder or transcoder. Get one from `from_pretrained`, or from an `SAETrainer`.

    It takes raw activations, because normalization is folded into the weights. Those have SAELens's names, such as
    `W_enc` [d_in, d_sae] and `W_dec` [d_sae, d_out].
    """

    W_enc: Tensor  # [d_in, d_sae]
    W_dec: Tensor  # [d_sae, d_out]
    b_dec: Tensor
    b_enc: Tensor
    threshold: Tensor  # only in a JumpReLU SAE
    b_gate: Tensor  # A gated SAE has these three instead of b_enc.
    b_mag: Tensor
    r_mag: Tensor
    W_skip: Tensor  # [d_out, d_in], only in a skip transcoder

    def __init__(self, form: SAEFormat, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.form = form
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor.detach().float().contiguous(), requires_grad=False))
        self.d_in, self.d_sae = self.W_enc.shape
        self.d_out = len(self.b_dec)

    @classmethod
    def from_pretrained(
        cls, folder: str | PathLike[str], sae_id: str | torch.device | None = None,
        device: str | torch.device | None = None, *, revision: str | None = None, token: str | None = None,
    ) -> Self:  # fmt: skip
        """Open an SAE in the layout of burnish, SAELens, sparsify or Gemma Scope.

        `folder` is a local one or a repository on the Hub, and `sae_id` is the path in it. The two may also be joined
        with a slash, and a device may then come second.
        """
        with suppress(RuntimeError):
            if device is None and sae_id is not None:
                device, sae_id = torch.device(sae_id), None
        return cls(*read_sae(find_folder(folder, str(sae_id or ""), revision, token))).to(device or "cpu")

    @property
    def hook_name(self) -> str | None:
        """Return the hook whose activations the SAE takes, if it was recorded."""
        return self.form.metadata.get("hook_name")

    def encode(self, activations: Tensor) -> Tensor:
        """Return the latents [..., d_sae] of `activations` [..., d_in]."""
        if activations.shape[-1] != self.d_in:
            raise InputError(f"The SAE takes activations of width {self.d_in}, not {activations.shape[-1]}.")
        inputs = activations.to(self.W_enc.dtype)
        projections = (inputs - self.b_dec if self.form.subtracts_b_dec else inputs) @ self.W_enc
        if self.form.activation == "gated":
            return (projections * self.r_mag.exp() + self.b_mag).relu() * (projections + self.b_gate > 0)
        pre_acts = projections + self.b_enc
        if self.form.activation == "topk":
            values, latents = pre_acts.topk(self.form.k or 0, sorted=False)
            return torch.zeros_like(pre_acts).scatter(-1, latents, values.relu())
        return pre_acts.relu() * (pre_acts > self.threshold) if self.form.activation == "jumprelu" else pre_acts.relu()

    def decode(self, latents: Tensor) -> Tensor:
        """Return the reconstruction [..., d_out] from `latents` [..., d_sae]."""
        return latents.to(self.W_dec.dtype) @ self.W_dec + self.b_dec

    def skip(self, activations: Tensor) -> Tensor | float:
        """Return what a skip transcoder adds to the decoded latents, and 0 for any other SAE."""
        return activations.to(self.W_skip.dtype) @ self.W_skip.T if hasattr(self, "W_skip") else 0.0

    def forward(self, activations: Tensor) -> Tensor:
        """Return the reconstruction [..., d_out] of `activations` [..., d_in]."""
        return self.decode(self.encode(activations)) + self.skip(activations)
