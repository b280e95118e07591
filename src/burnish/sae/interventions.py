"""`Ablate`, `Steer` and `Watch`, which act on a direction in a model's activations, and how settings spell them."""

import inspect
import json
import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from burnish.config.settings import as_list, user_path
from burnish.sae.model import SAE
from burnish.utils import InputError, first_line, suggest
from burnish.utils.fingerprint import fingerprint
from burnish.utils.text import read_text_file

Latents = int | Sequence[int] | Tensor
_DECODER = ("W_dec", "b_dec", "W_skip")
_ENCODED_TOKENS, _MAX_JSON_MEGABYTES = 1024, 100


class Intervention:
    """The base of `Ablate`, `Steer` and `Watch`: some directions, and the hook at which they apply."""

    def __init__(self, vector: Any, latents: Latents | None = None, *, hook_name: str | None = None) -> None:
        if isinstance(vector, tuple) and len(vector) == 2 and isinstance(vector[0], SAE | str | PathLike):
            vector, latents = vector
        self.latents: list[int] = []
        sae = None
        if latents is not None or isinstance(vector, SAE):
            if not isinstance(vector, SAE | str | PathLike):
                raise InputError("Only a burnish.SAE has latents. For a vector, give hook_name by its keyword.")
            sae = vector if isinstance(vector, SAE) else SAE.from_pretrained(vector)
            self.latents = _check_latents(latents, sae.d_sae)
            vector, hook_name = sae.W_dec[self.latents], hook_name or self._hook_of(sae)
        self.vectors = _as_rows(vector)  # [rows, width]
        if not isinstance(hook_name, str) or not hook_name:
            raise InputError(f"{type(self).__name__} needs a hook_name, such as blocks.6.hook_resid_post.")
        self.hook_name, self.width = hook_name, self.vectors.shape[1]
        self._copies: dict[torch.device, Tensor] = {}
        if not (isinstance(self, Steer) or self.vectors.any(1).all()):
            raise InputError(f"{type(self).__name__} needs a direction, but its vector is zero.")
        if sae is not None:
            self._keep_from(sae)

    def __repr__(self) -> str:
        """Checkpoints store it."""
        return f"{type(self).__name__}({fingerprint(self.vectors.numpy())}, hook_name={self.hook_name!r})"

    def apply(self, activations: Tensor) -> Tensor:
        """Return what becomes of `activations` [..., width]."""
        return activations

    def _hook_of(self, sae: SAE) -> str | None:
        return sae.form.metadata.get("hook_name_out" if sae.form.is_transcoder else "hook_name")

    def _keep_from(self, sae: SAE) -> None:
        """Keep what is needed beyond the decoder's rows."""

    def _directions(self) -> Tensor:
        raise NotImplementedError

    def _on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            with torch.inference_mode(False):  # The sampler may come first, and autograd cannot use its tensors.
                self._copies[device] = self._directions().to(device)
        return self._copies[device]


class Ablate(Intervention):
    """Projects a direction out of a module's output. Of several, it projects out all that they span.

    `vector` is a tensor, a list of numbers or a file of one, and may have several rows. `hook_name` says where it
    applies. With `latents`, `vector` is an SAE or the name of one, whose decoder gives the rows and which knows its
    `hook_name`. The pair `(sae, latents)` means the same.
    """

    def apply(self, activations: Tensor) -> Tensor:
        values = activations.float()
        for direction in self._on(values.device):  # Unlike a matmul, this rounds a row alike in any batch.
            values = values - (values * direction).sum(-1, keepdim=True) * direction
        return values.to(activations.dtype)

    def _directions(self) -> Tensor:
        _, sizes, axes = torch.linalg.svd(_unit(self.vectors), full_matrices=False)
        return axes[sizes > 1e-6 * sizes[0]].float()


class Steer(Intervention):
    """Adds `strength` times a vector to a module's output. Of several, it adds their sum.

    The other arguments are as for `Ablate`.
    """

    def __init__(
        self, vector: Any, latents: Latents | None = None, *, hook_name: str | None = None, strength: float = 1.0
    ) -> None:
        super().__init__(vector, latents, hook_name=hook_name)
        if isinstance(strength, bool) or not isinstance(strength, Real | Tensor) or not math.isfinite(strength):
            raise InputError(f"strength must be a finite number, not {strength!r}.")
        self.strength: float = float(strength)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, strength={self.strength})"

    def apply(self, activations: Tensor) -> Tensor:
        return (activations + self.strength * self._on(activations.device)).to(activations.dtype)

    def _directions(self) -> Tensor:
        return self.vectors.sum(0)


class Watch(Intervention):
    """Logs the mean activation on trained tokens as `watch/NAME`: that of latents, or along a unit vector.

    In `reward_funcs` it is a reward, the mean over a completion's tokens. `name` defaults to the latents or the hook,
    and the other arguments are as for `Ablate`.
    """

    _encoder: SAE | None = None

    def __init__(
        self, vector: Any, latents: Latents | None = None, *, hook_name: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(vector, latents, hook_name=hook_name)
        self.name = self.__name__ = str(name or "_".join(map(str, self.latents)) or self.hook_name)

    def __call__(self, watch: Sequence[Mapping[str, float]], **columns: object) -> list[float]:
        return [means[self.name] for means in watch]

    @torch.no_grad()
    def measure(self, activations: Tensor) -> Tensor:
        """Return the value [...] at each token of `activations` [..., width]."""
        values, device = activations.float(), activations.device
        if (encoder := self._encoder) is None:
            return (values * self._on(device)).sum(-1)
        kept = self.latents if encoder.form.activation == "topk" else slice(None)
        parts = values.reshape(-1, self.width).split(_ENCODED_TOKENS)
        return torch.cat([encoder.to(device).encode(part)[:, kept].mean(1) for part in parts]).view(values.shape[:-1])

    def _keep_from(self, sae: SAE) -> None:
        """In TopK a latent depends on all others. The SAE of a diff cannot read one model's activations."""
        if sae.form.metadata.get("input") != "difference":
            kept = slice(None) if sae.form.activation == "topk" else self.latents
            tensors = {name: each[..., kept] for name, each in sae.state_dict().items() if name not in _DECODER}
            self._encoder, self.width = SAE(sae.form, tensors | {"b_dec": sae.b_dec}), sae.d_in

    def _hook_of(self, sae: SAE) -> str | None:
        return sae.hook_name

    def _directions(self) -> Tensor:
        return _unit(self.vectors).mean(0).float()


_TYPES: dict[str, type[Intervention]] = {"ablate": Ablate, "steer": Steer, "watch": Watch}


def as_interventions(entries: Any) -> list[Intervention]:
    """Return one intervention or several. As in YAML, each may be a dict of its `type` and its arguments."""
    found = [entry if isinstance(entry, Intervention) else _from_settings(entry) for entry in as_list(entries)]
    names = [each.name for each in found if isinstance(each, Watch)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two of the interventions are logged as watch/{twice[0]}. Give each Watch its own name.")
    return found


def _from_settings(entry: object) -> Intervention:
    if not isinstance(entry, Mapping):
        raise InputError(f"An intervention is an Ablate, a Steer, a Watch or a dict, not {type(entry).__name__}.")
    settings = dict(entry)
    if (kind := str(settings.pop("type", None)).lower()) not in _TYPES:
        raise InputError(f"An intervention's type is ablate, steer or watch, not {entry.get('type')!r}.")
    known = {*inspect.signature(_TYPES[kind]).parameters, "sae"}
    if unknown := sorted(map(str, settings.keys() - known)):
        raise InputError(f"The intervention {kind} has no setting {unknown[0]!r}.{suggest(unknown[0], known)}")
    if settings.keys() & {"vector", "sae", "latents"} not in ({"vector"}, {"sae", "latents"}):
        raise InputError(f"The intervention {kind} needs either a vector, or an sae with its latents.")
    return _TYPES[kind](settings.pop("sae" if "sae" in settings else "vector"), **settings)


def _check_latents(latents: Any, d_sae: int) -> list[int]:
    latents = latents.tolist() if isinstance(latents, Tensor | np.ndarray) else latents
    latents = latents if isinstance(latents, list | tuple | range | set) else [latents]
    if any(isinstance(each, bool) for each in latents):
        raise InputError("latents are indices, not a mask. Use mask.nonzero().flatten().")
    if not latents or not all(isinstance(each, Integral) and 0 <= int(each) < d_sae for each in latents):
        raise InputError(f"latents must list some of the SAE's, from 0 to {d_sae - 1}, not {latents!r:.80}.")
    return list(dict.fromkeys(map(int, latents)))


def _as_rows(vector: Any) -> Tensor:
    what = f"The vector in {vector}" if isinstance(vector, str | PathLike) else "An intervention's vector"
    try:
        values: Any = _read_vector(Path(user_path(vector, "vector"))) if isinstance(vector, str | PathLike) else vector
        is_stack = isinstance(values, list | tuple) and isinstance(next(iter(values), None), Tensor)
        values = torch.stack(list(values)) if is_stack else torch.as_tensor(values)
        rows = values.detach().to("cpu", torch.float32, copy=True)
    except InputError:
        raise
    except Exception as error:  # Each format's reader has its own.
        raise InputError(f"{what} cannot be read as numbers: {first_line(error)}") from error
    rows = rows.flatten(end_dim=-2) if rows.ndim > 2 and rows.shape[:-2].numel() == 1 else rows
    if rows.ndim not in (1, 2) or not rows.numel():
        raise InputError(f"{what} must be [width] or [rows, width], not {list(rows.shape)}.")
    if not rows.isfinite().all():
        raise InputError(f"{what} holds values that are not finite.")
    return torch.atleast_2d(rows)


def _read_vector(path: Path) -> object:
    if path.is_dir():
        raise InputError(f"{path} is a folder, and no vector. If it holds an SAE, give the latents too.")
    values: Any
    if (suffix := path.suffix.lower()) == ".safetensors":
        values = load_file(path)
    elif suffix in (".pt", ".pth"):
        values = torch.load(path, "cpu", weights_only=True)
    elif suffix == ".npy":
        values = np.load(path)
    elif suffix == ".json":
        values = json.loads(read_text_file(path, _MAX_JSON_MEGABYTES))
    else:
        raise InputError(f"A vector's file is .safetensors, .pt, .npy or .json, unlike {path}. An SAE needs latents.")
    if isinstance(values, Mapping) and len(values) != 1:
        raise InputError(f"{path} holds {len(values)} tensors, but a vector's file has one.")
    return next(iter(values.values())) if isinstance(values, Mapping) else values


def _unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows.double(), eps=1e-300)
