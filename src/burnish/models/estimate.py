"""`MemoryEstimator` estimates what a run on a transformers model needs, assuming Llama-like layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from burnish.config.language_model import LanguageModelConfig
from burnish.distributed import to_local, world_group
from burnish.kernels.paged import PAGE_SIZE
from burnish.memory.plan import AcceleratorNeeds, MemoryNeeds
from burnish.models.experts import adapted_weights, fused_experts
from burnish.models.placement import can_cast, is_quantized
from burnish.models.sizes import LayerWidths, hidden_size
from burnish.utils.hardware import shares_host_memory, total_memory

if TYPE_CHECKING:
    from burnish.models.causal_lm import ModelWrapper

_CPU_ALLOCATOR, _ACCELERATOR_ALLOCATOR = 1.34, 1.06  # An allocator holds this much more than is in use.
_TILE_LOGITS = 1 << 27  # the LM head's tile on an accelerator
_SAMPLED_LOGIT_BYTES = 14  # in the compute dtype and in fp32, with its probability and one temporary
_DITHER_BYTES = 1 << 27  # the table for rounding to bf16, and one chunk of its sums


def process_bytes(device: torch.device) -> int:
    """Return what a process needs on the device before it holds any model."""
    if device.type == "cpu":  # Python, its libraries and the data
        return 750_000_000
    # The context and the libraries' workspaces grow with the card's number of cores, and so with its memory.
    communication = 1_000_000_000 if world_group().size > 1 else 0
    return 350_000_000 + total_memory(device) // 200 + communication


@dataclass(frozen=True)
class Workload:
    """The numbers of tokens that a method and its data put through the model."""

    row_tokens: int  # the longest input that cannot be split, such as a preference pair
    step_tokens: int
    group_tokens: int = 0  # completions that share a prompt, which are split only if they must be
    min_cache_tokens: int = 0  # in the sampler's KV cache, for one sequence
    max_cache_tokens: int = 0  # likewise, for all prompts of a round
    padded_tokens: int = 0  # if set, micro-batches have this size, cannot be split, and form full logits
    sequences: int = 0  # that the built-in sampler draws in a round
    samplers: int = 0  # that each draw so many beside the update, and not in turn with it
    image_tokens: int = 0  # of the largest image
    prefers_one_batch: bool = False  # A step of several micro-batches needs one more forward pass.

    def with_sampler(self, prompt_tokens: int, new_tokens: int, group_size: int, prompts: int) -> Self:
        """Add the built-in sampler, which draws `group_size` completions for each of so many prompts."""
        # A prompt and each of its completions may end in a page that is nearly empty.
        least = prompt_tokens + new_tokens + 2 * PAGE_SIZE
        most = (prompt_tokens + group_size * new_tokens + (1 + group_size) * PAGE_SIZE) * prompts
        return replace(self, min_cache_tokens=least, max_cache_tokens=most, sequences=group_size * prompts)


@dataclass(frozen=True)
class MemoryEstimator:
    """Counts the bytes of a run from its model's shapes. It reads no weights."""

    model: "ModelWrapper"
    device: torch.device
    dtype: torch.dtype
    args: LanguageModelConfig
    workload: Workload
    other_weights: Sequence[Tensor]

    def needs(self, preferred_tokens: int) -> MemoryNeeds:
        """Return the sizes of a run whose micro-batches have about `preferred_tokens`, if those fit."""
        runner, mesh, work, itemsize = self.model.runner, self.model.mesh, self.workload, self.dtype.itemsize
        is_cpu = self.device.type == "cpu"
        width = hidden_size(runner.config)
        layers = LayerWidths.of(runner.config, runner.layers)
        saved, working = self._cpu_layer_bytes() if is_cpu else self._accelerator_layer_bytes()
        parts = 1 if work.padded_tokens else mesh.context.size  # Context parallelism splits only packed rows.
        # Any of the layers that are kept may have a mixer, which runs on the whole row.
        mixers = runner.mixer_traits
        saved += mixers.saved_bytes * parts
        working += mixers.saved_bytes * parts
        scale = self._allocator_overhead / parts
        adapted = max((sum(map(Tensor.numel, adapted_weights(layer))) for layer in runner.layers), default=0)
        typical = min(max(preferred_tokens + work.row_tokens // 2, work.group_tokens), work.step_tokens)
        sizes: dict[str, Any] = {
            "fixed": self._fixed_bytes(),
            "layers": len(layers),
            "saved_bytes": int(scale * saved),
            "working_bytes": int(scale * saved) + int(scale * (working - saved)),
            "hidden_bytes": int(scale * itemsize * max(width, self._widest.queries)),
            "cache_bytes": max(2 * sum(layer.keys for layer in layers) * itemsize // mesh.tensor.size, 1),
            "row_tokens": work.padded_tokens or work.row_tokens,
            "typical_tokens": work.padded_tokens or typical,
            "min_cache_tokens": work.min_cache_tokens,
            "max_cache_tokens": work.max_cache_tokens,
            "tower_bytes": self._tower_bytes()[1],
            "is_padded": work.padded_tokens > 0,
            "adapted_weights": adapted * itemsize,
        }
        if work.sequences:
            sizes |= {
                "sequences": work.sequences,
                "samplers": work.samplers,
                # Beside those in its slot, a sequence has states while it is paused or prefilled.
                "sequence_bytes": _SAMPLED_LOGIT_BYTES * runner.config.vocab_size + 2 * mixers.state_bytes,
                "copied_bytes": self._copied_bytes(),
            }
        if is_cpu:
            return MemoryNeeds(**sizes)
        # The last norm's input and output, the trained positions, and their gradient in fp32 with one tile's part.
        sizes["head_bytes"] = int(scale * width * (4 * itemsize + (4 if self._is_fused else 8)))
        sizes["tile_tokens"] = max(_TILE_LOGITS // runner.config.vocab_size, 1)
        return AcceleratorNeeds(**sizes, logit_bytes=self._logit_bytes())

    @cached_property
    def _widest(self) -> LayerWidths:
        """Any of the layers may be those that are kept."""
        runner = self.model.runner
        return LayerWidths(*map(max, zip(*LayerWidths.of(runner.config, runner.layers), strict=True)))

    @property
    def _allocator_overhead(self) -> float:
        return _CPU_ALLOCATOR if self.device.type == "cpu" else _ACCELERATOR_ALLOCATOR

    @property
    def _is_fused(self) -> bool:
        return (fused := self.model.runner.fused) is not None and fused.covers_norms_and_mlps

    def _layer_bytes(self, fp32_norms: int, mlp_tensors: int) -> int:
        """A layer holds its norms' inputs and outputs, attention's inputs and output, a gated MLP and dropout masks."""
        model, width = self.model.runner.model, hidden_size(self.model.runner.config)
        queries, keys, inner = self._widest
        split = (2 * queries + 2 * keys + mlp_tensors * inner) // self.model.mesh.tensor.size
        has_dropout = isinstance(model, PeftModel) and vars(model.active_peft_config).get("lora_dropout")
        dropout = 6 * width + inner if has_dropout else 0
        return 4 * fp32_norms * width + self.dtype.itemsize * (4 * width + split + dropout)

    def _cpu_layer_bytes(self) -> tuple[int, int]:
        """Return what a layer saves of one token, and what it holds during backward."""
        working = self._layer_bytes(fp32_norms=2, mlp_tensors=4)
        fused = self._layer_bytes(fp32_norms=0, mlp_tensors=3 if isinstance(self.model.runner.model, PeftModel) else 2)
        if self._is_fused and getattr(self.model.runner.fused, "covers_all_mlps", False):
            # The kernels in C add only gradients, and a plan counts this size twice.
            gradients = 3 * (self._widest.inner + hidden_size(self.model.runner.config)) * self.dtype.itemsize
            working = max(fused, (fused + gradients) // 2)
        return fused if self._is_fused else working, working

    def _accelerator_layer_bytes(self) -> tuple[int, int]:
        """Return the same two sizes. They count each tensor, because a large model leaves little room for a margin."""
        runner, itemsize, is_fused = self.model.runner, self.dtype.itemsize, self._is_fused
        width, (queries, keys, inner) = hidden_size(runner.config), self._widest
        modules = [module for layer in runner.layers for module in layer.modules()]
        is_peft = isinstance(runner.model, PeftModel)
        adapts_mlp = any(isinstance(m, BaseTunerLayer) and getattr(m, "in_features", inner) >= inner for m in modules)
        # The input of the MLP's last layer is saved for that layer's own gradient, unless it is computed again.
        saves_product = adapts_mlp or not (is_peft or is_fused)
        saved_in_mlp = (2 if is_fused else 3) + (1 if saves_product else 0)
        saved = self._layer_bytes(fp32_norms=0 if is_fused else 2, mlp_tensors=saved_in_mlp)
        if is_peft and not is_fused:  # A frozen norm does not save its output before the scaling.
            saved -= 2 * width * itemsize
        norms = (m.weight for m in modules if type(m).__name__.endswith("Norm") and hasattr(m, "weight"))
        normed = sum(width if getattr(w, "shape", None) == (width,) else (queries + keys) // 2 for w in norms)
        further_norms = max(normed // max(len(runner.layers), 1) - 2 * width, 0)
        saved += further_norms * (itemsize if is_fused else 4 + itemsize)
        # Backward makes three gradients in the MLP. It frees a saved product first, and may compute one again.
        recomputes_product = is_fused and not is_peft
        mlp_tensors = (2 if saves_product else 3) + (1 if recomputes_product else 0)
        gradients = mlp_tensors * inner // self.model.mesh.tensor.size + 2 * width
        return saved, saved + gradients * itemsize

    def _copied_bytes(self) -> tuple[int, ...]:
        """Return the sizes of the sampler's copies: of the layers' matrices, and on a CPU of the head's as well."""
        runner, itemsize = self.model.runner, self.dtype.itemsize
        if runner.sharded.is_sharded:
            return ()
        linears = (module for layer in runner.layers for module in layer.modules() if type(module) is nn.Linear)
        layers = sum(module.weight.numel() for module in linears) * itemsize
        head = runner.config.vocab_size * hidden_size(runner.config) * itemsize
        return (layers, layers + head) if self.device.type == "cpu" else (layers,)

    def _logit_bytes(self) -> int:
        """Return the bytes of one token's logits with their gradient, and with a teacher's."""
        runner = self.model.runner
        if runner.base_model.get_output_embeddings() is None or self.workload.padded_tokens:
            return 0
        tensors = 3 if hasattr(self.args, "teacher_model_name_or_path") else 2
        is_fp32 = runner.has_fp32_head or self.device.type != "cuda"  # Only Triton's kernels read 16-bit logits.
        return runner.config.vocab_size * tensors * (4 if is_fp32 else self.dtype.itemsize)

    def _workspace_bytes(self) -> int:
        """Return the bytes of the temporary tensors on an accelerator whose size follows the weights'."""
        runner, itemsize = self.model.runner, self.dtype.itemsize
        trained = [to_local(weight).numel() for weight in runner.model.parameters() if weight.requires_grad]
        # A gradient exists in the compute dtype before it is added, and a quantized weight is unpacked for a matmul.
        largest = max(trained, default=0) * itemsize
        if self._quantization or getattr(runner.base_model, "is_quantized", False):
            largest += hidden_size(runner.config) * max(self._widest) * itemsize
        return largest + (_DITHER_BYTES if self.dtype == torch.bfloat16 else 0)

    def _original_bytes(self, trained: bool) -> int:
        """Return the bytes of the weights that stay on the device beside their copies in the compute dtype."""
        weights = (weight for weight in self.model.runner.model.parameters() if weight.requires_grad == trained)
        if trained:  # One in fp32 is its own master.
            return sum(weight.nbytes for weight in weights if weight.dtype not in (self.dtype, torch.float32))
        is_lossless = self.dtype == torch.float32
        return sum(w.nbytes for w in weights if can_cast(w) and w.dtype != self.dtype and not is_lossless)

    def _tower_bytes(self) -> tuple[int, int]:
        """Return what the vision tower needs for the one image that it works on, and what it keeps of a token."""
        vision, work = self.model.runner.vision, self.workload
        if vision is None or not work.image_tokens:
            return 0, 0
        width, inner, layers, patches, norms = vision.sizes
        saved = 8 * width * max(norms - 1, 1) + self.dtype.itemsize * (8 * width + 3 * inner)
        kept = 0 if vision.is_frozen else layers * (self.dtype.itemsize * width if vision.recomputes else saved)
        scale = self._allocator_overhead
        return int(scale * patches * work.image_tokens * 2 * saved), int(scale * patches * kept)

    @property
    def _quantization(self) -> dict[str, object]:
        quantization = (self.args.model_init_kwargs or {}).get("quantization_config") or {}
        return quantization if isinstance(quantization, dict) else quantization.to_dict()

    def _fixed_bytes(self) -> dict[str, int]:
        runner, mesh, itemsize = self.model.runner, self.model.mesh, self.dtype.itemsize
        runner.sharded.reshard()
        options = self._quantization
        quantized_bytes = 1.125 if options.get("load_in_8bit") else 0.5625
        in_layers = {id(weight) for layer in runner.layers for weight in layer.parameters()}

        def weight_bytes(weight: Tensor) -> float:
            # A quantized weight also has a share of its block's scale. Meta weights are not quantized.
            if is_quantized(weight):
                return 1.125 * weight.nbytes
            is_frozen_matrix = id(weight) in in_layers and weight.dim() == 2 and not weight.requires_grad
            will_be_quantized = weight.is_meta and options and is_frozen_matrix
            return to_local(weight).numel() * (quantized_bytes if will_be_quantized else itemsize)

        def gathered_bytes(module: nn.Module) -> int:
            # A trained weight also has a gradient, which FSDP reduces in fp32.
            return sum(p.numel() * (2 * itemsize + 4 if p.requires_grad else itemsize) for p in module.parameters())

        trained = sum(to_local(weight).numel() for weight in runner.model.parameters() if weight.requires_grad)
        master = 0 if self.dtype == torch.float32 else 4
        if runner.sharded.is_sharded:  # the master is always a copy, and a micro-batch's gradient waits to be added
            master = 4 + itemsize
        fixed = {
            "process": process_bytes(self.device),
            "weights": int(sum(map(weight_bytes, runner.model.parameters()))),
            "optimizer": trained * (master + 4 + self.args.moment_bytes),  # with the fp32 gradient
            "other models": sum(weight.nbytes for weight in self.other_weights),
        }
        if options or getattr(runner.base_model, "is_quantized", False):
            experts = int(sum(weight_bytes(p) for p in fused_experts(runner.model).values() if not is_quantized(p)))
            if experts:
                fixed["weights"] -= experts
                fixed["unquantized experts"] = experts
        if tower := self._tower_bytes()[0]:
            fixed["vision tower"] = tower
        if self.device.type != "cpu":
            fixed["workspace"] = self._workspace_bytes()
            if not runner.sharded.is_sharded:
                fixed["weights"] += self._original_bytes(trained=False)
                fixed["optimizer"] += self._original_bytes(trained=True)
        if mesh.offloads and not shares_host_memory(self.device):
            fixed |= {"weights": 0, "optimizer": 0, "other models": 0}
        if mesh.shards.size > 1:  # FSDP gathers everything outside the layers, and two layers at a time
            layers = list(map(gathered_bytes, runner.layers))
            fixed["gathered weights"] = gathered_bytes(runner.model) - sum(layers) + 2 * max(layers) // mesh.tensor.size
            if not mesh.reshards:
                in_bytes = sum(p.numel() * itemsize for layer in runner.layers for p in layer.parameters())
                fixed["gathered weights"] += in_bytes // mesh.tensor.size
        if runner.has_fp32_head and self.workload.sequences and self.dtype != torch.float32:
            fixed["fp32 head"] = 4 * runner.config.vocab_size * hidden_size(runner.config)  # the sampler's copy
        if wrapped := [layer for layer in runner.model.modules() if isinstance(layer, TrainableTokensWrapper)]:
            # peft puts the trained rows into a copy of the table, whose gradient is summed in fp32 and then cast.
            fixed["token rows"] = wrapped[0].original_module.weight.numel() * (2 * itemsize + 4)
        if self.workload.padded_tokens and runner.base_model.get_output_embeddings() is not None:
            fixed["logits"] = self.workload.padded_tokens * runner.config.vocab_size * 8  # in fp32, with their gradient
        return fixed
