"""The folders of SAEs: SAELens's, which burnish also writes, sparsify's and Gemma Scope's."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.sae import gemma_scope
from burnish.utils import InputError, first_line, logger, suggest
from burnish.utils.text import LFS_POINTER, check_format, read_json_file

Activation = Literal["relu", "topk", "jumprelu", "gated"]
JsonObject = dict[str, Any]
FORMAT = 1
LAYOUTS = {  # The first of these files that a folder has tells its layout. One of the others goes with it.
    "cfg.json": ("sae_weights.safetensors", "sae.safetensors"),
    "params.npz": (),
    "params.safetensors": ("config.json",),
}
HOOK_KEYS = ("hook_name", "hook_name_out")
_MAX_CONFIG_MEGABYTES = 10
_SAE_LENS_VERSION = "6.0.0"  # SAELens drops the metadata of a folder from an earlier version.
_ACTIVATIONS: dict[str, Activation] = {  # by SAELens's name of the architecture
    "standard": "relu", "transcoder": "relu", "skip_transcoder": "relu", "topk": "topk", "gated": "gated",
    "jumprelu": "jumprelu", "jumprelu_transcoder": "jumprelu", "jumprelu_skip_transcoder": "jumprelu",
}  # fmt: skip
_LATENT_TENSORS = {"gated": ("b_gate", "b_mag", "r_mag"), "jumprelu": ("b_enc", "threshold")}
_OLD_METADATA = ("hook_name", "model_name", "context_size", "prepend_bos")
_AVERAGE_NORM = (True, "expected_average_only_in")  # the values of normalize_activations that scale by a constant


@dataclass(frozen=True)
class SAEFormat:
    """The configuration of a saved SAE, apart from what the shapes of its tensors say."""

    activation: Activation
    k: int | None = None
    subtracts_b_dec: bool = True  # from the input
    is_transcoder: bool = False
    metadata: JsonObject = field(default_factory=dict)  # hook_name, model_name, context_size, ...


def write_sae(folder: Path, form: SAEFormat, tensors: dict[str, Tensor]) -> None:
    """Write an SAE to `folder` in SAELens's format."""
    d_in, d_sae = tensors["W_enc"].shape
    architecture: str = "standard" if form.activation == "relu" else form.activation
    config: JsonObject = {"d_in": d_in, "d_sae": d_sae, "dtype": "float32", "device": "cpu"}
    if form.is_transcoder:
        architecture = f"{architecture}_{'skip_' if 'W_skip' in tensors else ''}transcoder"
        config["d_out"] = len(tensors["b_dec"])
    if form.activation == "topk":
        config |= {"k": form.k, "rescale_acts_by_decoder_norm": False}
    config |= {"architecture": architecture, "apply_b_dec_to_input": form.subtracts_b_dec}
    metadata = _for_sae_lens(form.metadata)
    has_heads = str(metadata.get("hook_name")).endswith(".attn.hook_z")
    config |= {"normalize_activations": "none", "reshape_activations": "hook_z" if has_heads else "none"}
    config["metadata"] = metadata | {"sae_lens_version": _SAE_LENS_VERSION, "burnish_format": FORMAT}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cfg.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    save_file({name: value.cpu().contiguous() for name, value in tensors.items()}, folder / "sae_weights.safetensors")


def _for_sae_lens(metadata: JsonObject) -> JsonObject:
    """SAELens reads only modules' outputs from a transformers model, and TransformerLens's names only from its own."""
    hooks, metadata = {key: metadata[key] for key in HOOK_KEYS if key in metadata}, dict(metadata)
    spellings = metadata.pop("hooks_by_model_class", None)
    if spellings is None and "model_class_name" in metadata:  # An older cache has not recorded them.
        spellings = {"TransformerBridge": {name: name for name in hooks.values() if name.startswith("blocks.")}}
    for model_class, names in (spellings or {}).items():
        if all(name in names for name in hooks.values()):
            renamed = {key: names[name] for key, name in hooks.items()}
            return metadata | renamed | {"model_class_name": model_class, "burnish_hooks": hooks}
    return metadata


def read_sae(folder: Path) -> tuple[SAEFormat, dict[str, Tensor]]:
    """Return the configuration and the tensors of the SAE in `folder`."""
    if not (first := next((name for name in LAYOUTS if (folder / name).is_file()), None)):
        subfolders = sorted({path.parent.name for name in LAYOUTS for path in folder.glob(f"*/{name}")})
        hint = f" These do: {', '.join(subfolders)}." if subfolders else ""
        raise InputError(f"{folder} holds no SAE: it lacks cfg.json, and Gemma Scope's params.{hint}")
    path = folder / ("cfg.json" if first == "cfg.json" else "config.json")
    config = read_json_file(path, _MAX_CONFIG_MEGABYTES) if path.exists() else {}
    try:
        if first != "cfg.json":
            form, tensors = _from_gemma_scope(folder / first, config)
        else:
            is_sparsify = (folder / "sae.safetensors").exists()
            form, tensors = (_from_sparsify if is_sparsify else _from_sae_lens)(folder, config)
        return form, _check_tensors(form, tensors)
    except KeyError as error:
        raise InputError(f"Cannot open the SAE in {folder}: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot open the SAE in {folder}: {first_line(error)}") from None


def _from_sae_lens(folder: Path, config: JsonObject) -> tuple[SAEFormat, dict[str, Tensor]]:
    config = {"hook_name" if name == "hook_point" else name: value for name, value in config.items()}
    metadata = config.get("metadata") or {name: config[name] for name in _OLD_METADATA if name in config}
    if not isinstance(metadata, dict):
        raise ValueError("its metadata must be an object.")
    check_format(metadata.get("burnish_format", FORMAT), FORMAT, Path("cfg.json"))
    metadata |= metadata.pop("burnish_hooks", {})
    options = metadata.get("model_from_pretrained_kwargs") or config.get("model_from_pretrained_kwargs")
    if isinstance(options, dict) and options.get("center_writing_weights"):
        problem = f"The SAE in {folder} was trained on a residual stream that TransformerLens had centered"
        logger.warning(f"{problem}. Its results on a transformers model's own are approximate.")
    architecture, k = config.get("architecture", "standard"), config.get("k")
    old_activation = config.get("activation_fn_str", config.get("activation_fn", "relu"))  # before SAELens 6
    if old_activation == "topk":
        is_signed = config["activation_fn_kwargs"].get("signed")
        architecture, k = "abstopk" if is_signed else "topk", config["activation_fn_kwargs"]["k"]
    elif old_activation != "relu":
        architecture = old_activation
    architecture = str(architecture).lower()
    if architecture not in _ACTIVATIONS:
        raise ValueError(f"its architecture {architecture!r} is unknown.{suggest(architecture, _ACTIVATIONS)}")
    if k is not None and _ACTIVATIONS[architecture] == "relu":
        raise ValueError(f"it has a k, which the architecture {architecture!r} would ignore.")
    if config.get("normalize_activations") not in (None, False, "none", *_AVERAGE_NORM):
        raise ValueError(f"normalize_activations={config['normalize_activations']!r} is not supported.")

    tensors = _load_tensors(folder / "sae_weights.safetensors")
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in tensors:
            tensors["W_dec"] = tensors["W_dec"] * tensors.pop(name)[:, None]
    if architecture == "topk" and _flag(config, "rescale_acts_by_decoder_norm", False):
        norms = tensors["W_dec"].norm(dim=1)
        tensors["W_enc"], tensors["b_enc"] = tensors["W_enc"] * norms, tensors["b_enc"] * norms
        tensors["W_dec"] = tensors["W_dec"] / norms[:, None]
    if "skip" in architecture and "W_skip" not in tensors:
        raise KeyError("W_skip")
    is_transcoder = architecture.endswith("transcoder")
    if config.get("normalize_activations") in _AVERAGE_NORM:
        _fold_norm_scaling(folder, config.get("norm_scaling_factor"), tensors, is_transcoder)
    subtracts_b_dec = _flag(config, "apply_b_dec_to_input", True) and not is_transcoder
    return SAEFormat(_ACTIVATIONS[architecture], k, subtracts_b_dec, is_transcoder, metadata), tensors


def _fold_norm_scaling(folder: Path, factor: object, tensors: dict[str, Tensor], is_transcoder: bool) -> None:
    """Make an SAE that was trained on activations times `factor` take raw ones. SAELens does not save the factor."""
    if factor is None:
        problem = f"The SAE in {folder} was trained on scaled activations, so its results on raw ones are wrong"
        advice = "Add its norm_scaling_factor to cfg.json: sqrt(d_in) divided by the activations' mean norm."
        logger.warning(f"{problem}." if is_transcoder else f"{problem}. {advice}")
        return
    if is_transcoder:
        raise ValueError("norm_scaling_factor does not say how a transcoder's output was scaled.")
    if isinstance(factor, bool) or not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise ValueError(f"its norm_scaling_factor must be a positive number, not {factor!r}.")
    tensors["W_enc"] = tensors["W_enc"] * factor
    tensors["W_dec"], tensors["b_dec"] = tensors["W_dec"] / factor, tensors["b_dec"] / factor


def _from_sparsify(folder: Path, config: JsonObject) -> tuple[SAEFormat, dict[str, Tensor]]:
    if config.get("activation", "topk") != "topk":
        raise ValueError(f"its activation {config['activation']!r} is not supported.")
    tensors = _load_tensors(folder / "sae.safetensors")
    tensors |= {"W_enc": tensors.pop("encoder.weight").T, "b_enc": tensors.pop("encoder.bias")}
    is_transcoder = _flag(config, "transcode", False)
    hook = folder.resolve().name  # sparsify names a folder after its module.
    metadata = {"hook_name": f"{hook}:input", "hook_name_out": hook} if is_transcoder else {"hook_name": hook}
    return SAEFormat("topk", config["k"], not is_transcoder, is_transcoder, metadata), tensors


def _from_gemma_scope(file: Path, config: JsonObject) -> tuple[SAEFormat, dict[str, Tensor]]:
    tensors = {re.sub("^w_", "W_", name): value for name, value in _load_tensors(file).items()}
    if "affine_skip_connection" in tensors:
        tensors["W_skip"] = tensors.pop("affine_skip_connection").T
    metadata = gemma_scope.describe(file.absolute().parent, config)
    if metadata.get("hook_name") == gemma_scope.EMBEDDINGS:  # It was trained on them before Gemma scales them.
        _fold_norm_scaling(file.parent, len(tensors["W_enc"]) ** -0.5, tensors, False)
    return SAEFormat("jumprelu", None, False, "hook_name_out" in metadata or "W_skip" in tensors, metadata), tensors


def _flag(config: JsonObject, name: str, default: bool) -> bool:
    """Return a switch. Python would take the text "false" for true."""
    if (value := config.get(name, default)) not in (True, False, None):
        raise ValueError(f"its {name} must be true or false, not {value!r}.")
    return bool(value)


def _load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                tensors = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
        else:
            tensors = {name: value.float() for name, value in load_file(path).items()}
    except (SafetensorError, BadZipFile, EOFError, ValueError):
        with path.open("rb") as file:
            is_pointer = file.read(len(LFS_POINTER)) == LFS_POINTER
        problem = "is a Git LFS pointer. Run `git lfs pull`" if is_pointer else "is damaged or cut short"
        raise ValueError(f"{path.name} {problem}.") from None
    for name, value in tensors.items():
        if value.isnan().any() or (name != "threshold" and value.isinf().any()):  # Infinity turns a latent off.
            raise ValueError(f"{name} holds values that are not finite.")
    return tensors


def _check_tensors(form: SAEFormat, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if tensors["W_enc"].dim() != 2:
        raise ValueError(f"W_enc has the shape {list(tensors['W_enc'].shape)}, not [d_in, d_sae].")
    d_in, d_sae = tensors["W_enc"].shape
    d_out = len(tensors["b_dec"]) if form.is_transcoder else d_in
    shapes: dict[str, tuple[int, ...]] = {"W_enc": (d_in, d_sae), "W_dec": (d_sae, d_out), "b_dec": (d_out,)}
    shapes |= dict.fromkeys(_LATENT_TENSORS.get(form.activation, ("b_enc",)), (d_sae,))
    shapes |= {"W_skip": (d_out, d_in)} if "W_skip" in tensors else {}
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ValueError(f"{name} has the shape {list(tensors[name].shape)}, not {list(shape)}.")
    if unused := tensors.keys() - shapes.keys() - {"b_enc"}:
        raise ValueError(f"it holds {min(unused)}, which its architecture would ignore.")
    if form.activation == "topk" and not (type(form.k) is int and 0 < form.k <= d_sae):
        raise ValueError(f"its k must lie between 1 and {d_sae}, not {form.k!r}.")
    return {name: tensors[name] for name in shapes}
