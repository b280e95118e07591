"""When a run on a card without bf16 computes in fp16, and whether a model's activations fit fp16's range."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from burnish.config.language_model import LanguageModelConfig
from burnish.utils import InputError
from burnish.utils.hardware import prefers_fp16
from burnish.utils.modules import eval_mode

FP16_MAX = torch.finfo(torch.float16).max
_PROBE_TOKENS = 16


def may_default_to_fp16(args: LanguageModelConfig, device: torch.device) -> bool:
    """Return whether the precision is left to the run, and fp16 is the fast one. A resumed run keeps its fp32."""
    return args.bf16 is None and not args.fp16 and prefers_fp16(device) and not _resumes_fp32(args, device)


def largest_activation(model: nn.Module, ids: Tensor | None = None) -> float:
    """Return the largest magnitude that enters or leaves a layer with weights, for `ids` [1, tokens] or any few.

    The largest activations of a language model are at its first token, and depend little on the text.
    """
    peaks: list[Tensor] = []

    def record(module: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        tensors = (value for value in (*inputs[:1], output) if isinstance(value, Tensor) and value.is_floating_point())
        peaks.extend(tensor.abs().amax().float().cpu() for tensor in tensors if tensor.numel())

    with ExitStack() as stack, torch.no_grad(), eval_mode(model):
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(record))
        ids = torch.arange(1, _PROBE_TOKENS)[None] if ids is None else ids
        model(input_ids=ids.to(next(model.parameters()).device))
    return torch.stack(peaks).nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def check_fits_fp16(model: nn.Module) -> None:
    """Refuse a reference, a teacher or a reward model that would give infinite values in fp16."""
    peak = 0.0
    with suppress(Exception):  # The model may run only once it is cast and on its device.
        peak = largest_activation(model)
    if peak > FP16_MAX:
        problem = f"The activations of {model.name_or_path} reach {peak:,.0f}, which overflows fp16"
        raise InputError(f"{problem}. Set bf16=False and leave out fp16, to compute in fp32.")


def _resumes_fp32(args: LanguageModelConfig, device: torch.device) -> bool:
    """`train` may yet be told to resume, so any checkpoint in `output_dir` counts."""
    resume = args.resume_from_checkpoint
    if args.overwrite_output_dir and not resume:
        return False
    folders = [Path(resume)] if resume and not isinstance(resume, bool) else Path(args.output_dir).glob("checkpoint-*")
    for folder in folders:
        with suppress(OSError, ValueError, TypeError, KeyError):  # Resuming reports a damaged one.
            layout = json.loads((folder / "checkpoint.json").read_bytes())["layout"]
            if (layout["device"], layout["precision"]) == (device.type, "float32"):
                return True
    return False
