"""The model and the hooks of a Gemma Scope SAE, which its first release gives only in the names of its folders."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

EMBEDDINGS = "blocks.0.hook_resid_pre"
_BY_REPOSITORY = {
    "res": ["hook_resid_post"],
    "mlp": ["hook_mlp_out"],
    "att": ["attn.hook_z"],
    "transcoders": ["ln2.hook_normalized", "hook_mlp_out"],
}
_BY_FOLDER = {
    "resid_post": ["hook_resid_post"],
    "mlp_out": ["hook_mlp_out"],
    "attn_out": ["attn.hook_z"],
    "transcoder": ["mlp.hook_in", "hook_mlp_out"],
}
_BY_MODULE = {  # A name of a block also fits the models that have a vision tower, unlike the module's path.
    "output": "hook_resid_post",
    "self_attn.o_proj.input": "attn.hook_z",
    "pre_feedforward_layernorm.output": "mlp.hook_in",
    "post_feedforward_layernorm.output": "hook_mlp_out",
}


def describe(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata, as far as the folder's path and the config.json of Gemma Scope 2 tell it."""
    path, model, hooks = folder.as_posix(), config.get("model_name"), []
    if first := re.search(rf"gemma-scope-(\d+b)-(pt|it)-({'|'.join(_BY_REPOSITORY)})", path):
        model, hooks = f"gemma-2-{first[1]}" + ("-it" if first[2] == "it" else ""), _BY_REPOSITORY[first[3]]
    elif second := re.search(rf"gemma-scope-2-(\w+-(?:pt|it))\b.*/({'|'.join(_BY_FOLDER)})", path):
        model, hooks = model or f"gemma-3-{second[1]}", _BY_FOLDER[second[2]]
    hooks = [f"blocks.{layer}.{hook}" for layer in re.findall(r"\blayer_(\d+)", path)[-1:] for hook in hooks]
    if first and "embedding" in folder.parts[-3:]:
        hooks = [EMBEDDINGS]
    stated = [_hook_name(config[key]) for key in ("hf_hook_point_in", "hf_hook_point_out") if config.get(key)]
    metadata: dict[str, Any] = dict(zip(("hook_name", "hook_name_out"), stated or hooks, strict=False))
    if model:
        name = model.removeprefix("google/").replace("-v3", "-3").replace("270m-pt", "270m")
        metadata["model_name"] = name if "/" in name else f"google/{name}"
    return metadata | {"context_size": 1024, "prepend_bos": True}


def _hook_name(point: str) -> str:
    if (match := re.fullmatch(r".*layers\.(\d+)\.(.+)", point)) and match[2] in _BY_MODULE:
        return f"blocks.{match[1]}.{_BY_MODULE[match[2]]}"
    return re.sub(r"\.input$", ":input", point.removesuffix(".output"))
