"""A trained SAE, with SAELens's tensors and outputs."""

from os import PathLike
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from burnish.core.errors import InputError
from burnish.sae.formats import Form, read_sae


class SAE(nn.Module):
    """Takes raw activations of any leading shape: scaling is folded into the weights."""

    W_enc: Tensor  # [d_in, d_sae]
    W_dec: Tensor  # [d_sae, d_out]
    b_dec: Tensor
    b_enc: Tensor
    threshold: Tensor  # JumpReLU
    b_gate: Tensor  # these three stand for b_enc in a gated SAE
    b_mag: Tensor
    r_mag: Tensor
    W_skip: Tensor  # [d_out, d_in]; a skip transcoder

    def __init__(self, form: Form, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.form = form
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor.detach().float().contiguous(), requires_grad=False))
        self.d_in, self.d_sae = self.W_enc.shape
        self.d_out = len(self.b_dec)

    @classmethod
    def from_pretrained(cls, folder: str | PathLike[str], device: str | torch.device = "cpu") -> Self:
        """Open a folder written by burnish, SAELens or sparsify."""
        return cls(*read_sae(Path(folder))).to(device)

    @property
    def hook_name(self) -> str | None:
        return self.form.metadata.get("hook_name")

    def encode(self, activations: Tensor) -> Tensor:
        if activations.shape[-1] != self.d_in:
            raise InputError(f"The SAE takes activations of width {self.d_in}, not {activations.shape[-1]}.")
        form, inputs = self.form, activations.to(self.W_enc.dtype)
        products = (inputs - self.b_dec if form.subtracts_b_dec else inputs) @ self.W_enc
        if form.activation == "gated":
            return (products * self.r_mag.exp() + self.b_mag).relu() * (products + self.b_gate > 0)
        before = products + self.b_enc
        if form.activation == "topk":
            values, latents = before.topk(form.k or 0, sorted=False)
            return torch.zeros_like(before).scatter(-1, latents, values.relu())
        return before.relu() * (before > self.threshold) if form.activation == "jumprelu" else before.relu()

    def decode(self, latents: Tensor) -> Tensor:
        return latents @ self.W_dec + self.b_dec

    def skip(self, activations: Tensor) -> Tensor | float:
        """What a skip transcoder adds to the decoded latents."""
        return activations.to(self.W_skip.dtype) @ self.W_skip.T if hasattr(self, "W_skip") else 0.0

    def forward(self, activations: Tensor) -> Tensor:
        return self.decode(self.encode(activations)) + self.skip(activations)
