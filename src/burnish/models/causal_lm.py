"""The wrappers through which burnish uses a transformers model: `CausalLM`, `RewardModel` and their base class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from burnish.config.language_model import LanguageModelConfig
from burnish.data.images import ImageTokenizer
from burnish.data.sequence import TokenSequence
from burnish.distributed import ShardedModel
from burnish.kernels import plain
from burnish.kernels.devices import has_triton
from burnish.kernels.head import LMHead
from burnish.kernels.lm_head import TokenScores, divergence, score_tokens
from burnish.kernels.native import layers as native_layers
from burnish.kernels.native import library
from burnish.models.adapters import weight_and_bias
from burnish.models.batch import Groups, TokenBatch, TokenBudget, split_across_ranks, split_into_micro_batches
from burnish.models.hooks import HookPoint, patch_hooks
from burnish.models.kernel_layers import KernelLayers, Kernels
from burnish.models.layers import CompiledLayers, CPULayers, FusedLayers, TrainedLinears
from burnish.models.mixer_probes import measure_mixers, probe_mixers
from burnish.models.parts import Model, learns_prompt, split_model
from burnish.models.planner import MemoryPlan
from burnish.models.probes import probe_images, probe_lm_head, probe_packing, probe_separate_rows, probe_virtual_tokens
from burnish.models.runner import ModelRunner, pad_rows
from burnish.models.virtual_tokens import VirtualTokens
from burnish.models.vision import VisionTower
from burnish.utils import InputError, logger
from burnish.utils.modules import cast_temporarily, eval_mode, has_mixed_dtypes
from burnish.utils.transfers import to_device


class ModelWrapper(ABC):
    """Probes a model, makes its `ModelRunner`, and splits sequences into micro-batches for it."""

    uses_kernels = False

    def __init__(
        self, model: Model, dtype: torch.dtype, args: LanguageModelConfig | None = None,
        sharded: ShardedModel | None = None, image_tokenizer: ImageTokenizer | None = None,
        budget: TokenBudget | None = None,
    ) -> None:  # fmt: skip
        self.runner = ModelRunner(model, sharded, has_fp32_head=getattr(args, "cast_lm_head_to_fp32", False))
        self.mesh = self.runner.sharded.mesh
        self.gradient_buffers = self.runner.gradient_buffers
        self.budget = budget or TokenBudget(1024, 1024)
        self._disabled = () if args is None else args.disabled_fast_paths
        if self.mesh.tensor.size == 1 and "fused_layers" not in self._disabled and not (args and args.compiles):
            self.runner = replace(self.runner, fused=self._fuse_layers(dtype))
        if self.runner.device.type == "meta":  # there are no weights to probe
            self.runner = replace(self.runner, mixer_traits=measure_mixers(self.runner))
            return
        recomputes = args is None or args.checkpoints_activations is not False
        vision = VisionTower(model, image_tokenizer, self.runner.device, recomputes) if image_tokenizer else None
        self.runner = replace(self.runner, vision=vision)
        # Weights in mixed precisions can run only once they are cast. And whether a compiled kernel fits the card
        # depends on the precision in which it will run.
        needs_cast = has_mixed_dtypes(model) or has_triton(self.runner.device)
        with cast_temporarily(model.parameters() if needs_cast else (), dtype):
            if (last := self._probe_head()) is not None:
                is_noisy = args is not None and args.neftune_noise_alpha  # Each sequence gets noise of its own.
                self._probe_layers(last, share_prefixes="shared_prefixes" not in self._disabled and not is_noisy)
            if learns_prompt(model):
                self.runner = replace(self.runner, virtual_tokens=VirtualTokens(model))
                if last is not None:
                    self.runner = replace(self.runner, capabilities=probe_virtual_tokens(self.runner, last))
        if self.mesh.context.size > 1 and not self.runner.can_pack:
            raise InputError("cp_size splits packed rows, but this model runs on separate ones. Use fsdp or tp_size.")
        if args is not None and args.compiles:
            compiled = CompiledLayers(self.runner.layers, args.torch_compile_backend, args.torch_compile_mode)
            self.runner = replace(self.runner, compiled=compiled)

    def _probe_layers(self, last: HookPoint, share_prefixes: bool) -> None:
        """Give the runner the fast paths with which the model has its own values at `last`."""
        if self.runner.mixers:
            self.runner = replace(self.runner, mixer_traits=probe_mixers(self.runner, last))
        if "packing" not in self._disabled:
            self.runner = replace(self.runner, capabilities=probe_packing(self.runner, last, share_prefixes))
        if not self.runner.can_pack:
            self.runner = replace(self.runner, capabilities=probe_separate_rows(self.runner, last))
        elif self.runner.vision is not None and not learns_prompt(self.runner.model):
            self.runner = replace(self.runner, vision=probe_images(self.runner, self.runner.vision, last))

    def _fuse_layers(self, dtype: torch.dtype) -> FusedLayers | None:
        runner, device = self.runner, self.runner.sharded.device
        decoder, buffers = split_model(runner.model).decoder, runner.gradient_buffers
        if has_triton(device):
            from burnish.kernels.triton import layers as triton_layers

            kernels = Kernels(triton_layers, runner.device, dtype, buffers)
            return KernelLayers(decoder, runner.layers, kernels, TrainedLinears(runner.layers, buffers))
        if device.type == "cuda":
            logger.info("Triton is not installed, so layers and attention are not fused, which is slower.")
        if device.type != "cpu":
            return None
        plain_forms = CPULayers(runner.layers, buffers)
        kernels = Kernels(native_layers, runner.device, dtype, buffers, is_native=True)
        return KernelLayers(decoder, runner.layers, kernels, plain_forms) if library.macros() else plain_forms

    @abstractmethod
    def _probe_head(self) -> HookPoint | None:
        """Return where burnish's head takes over from the model, or None if the model must run to its end."""

    @abstractmethod
    def read(self, batch: TokenBatch, *hook_points: HookPoint) -> list[Tensor]:
        """Return the output that a loss needs, followed by the activations [tokens, width] at `hook_points`."""

    def apply_memory_plan(self, plan: MemoryPlan) -> None:
        """Follow `plan` from now on. This replaces `runner` and `budget`, so read them at each use."""
        self.runner = replace(self.runner, plan=plan)
        self.budget = plan.token_budget

    def make_micro_batches(
        self, groups: Groups, local: slice = slice(0, None), joins: bool = False
    ) -> list[TokenBatch]:
        """Split `groups[local]` into micro-batches that fit the token budget. With `joins`, a group is an episode."""
        share, device = self.runner.can_share_prefixes, self.runner.device
        parts = split_into_micro_batches(groups[local], self.budget, share)
        shifted = (slice(local.start + part.start, local.start + part.stop) for part in parts)
        pack = TokenBatch.from_branches if joins else TokenBatch.from_groups
        return [pack(groups, part, device, share) for part in shifted]

    def local_micro_batches(self, groups: Groups, joins: bool = False) -> list[TokenBatch]:
        """Return this rank's micro-batches of groups that all ranks have. Under FSDP, dummies even out their number."""
        ranks, share = self.mesh.data, self.runner.can_share_prefixes
        if ranks.size == 1 or not groups:
            return self.make_micro_batches(groups, joins=joins)
        by_rank = split_across_ranks(groups, ranks.size, share)
        batches = self.make_micro_batches(groups, by_rank[ranks.rank], joins)
        if self.mesh.shards.size > 1:
            count = max(len(split_into_micro_batches(groups[part], self.budget, share)) for part in by_rank)
            shortest = min(range(len(groups)), key=lambda index: sum(map(len, groups[index])))
            while len(batches) < count:
                (dummy,) = self.make_micro_batches(groups, slice(shortest, shortest + 1), joins)
                batches.append(replace(dummy, is_dummy=True))
        return batches


class CausalLM(ModelWrapper):
    """A causal language model whose output head runs in tiles, and only at the positions that have a target."""

    def _probe_head(self) -> HookPoint:
        self.uses_kernels = "kernels" not in self._disabled
        layer = self.runner.base_model.get_output_embeddings()
        is_linear = type(layer.original_module if isinstance(layer, TrainableTokensWrapper) else layer) is nn.Linear
        self._linear: nn.Linear | None = layer if is_linear and self.uses_kernels else None
        if self.uses_kernels and (self._linear is None or not probe_lm_head(self.runner, layer, lambda: self.head)):
            self._linear = None
            logger.info(f"{type(self.runner.base_model).__name__} keeps its own output head, which takes more memory.")
        return self.hook_point

    @property
    def head(self) -> LMHead:
        """Return the head that turns the values at `hook_point` into logits."""
        if self._linear is None:
            return LMHead()
        config, (weight, bias) = self.runner.config, weight_and_bias(self._linear)
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        softcap = getattr(config, "final_logit_softcapping", None)
        return LMHead(weight, bias, scale, softcap, weight_grad=self.gradient_buffers.get(weight))

    @property
    def hook_point(self) -> HookPoint:
        """Return where `head` takes over from the model."""
        return self.runner.logits_hook_point if self._linear is None else HookPoint(self._linear, "input")

    def replica(self, dtype: torch.dtype) -> "CausalLM":
        """Return a copy for another thread to sample with. It has its own modules, which hold the same tensors."""
        runner, replica = self.runner, copy(self)
        views: dict[int, object] = {
            id(weight): nn.Parameter(weight.data, weight.requires_grad) if type(weight) is nn.Parameter else weight
            for weight in runner.model.parameters()
        }
        model = deepcopy(runner.model, views | {id(hook): hook for hook in patch_hooks(runner.model.modules())})
        vision = runner.vision and replace(runner.vision, model=model)
        virtual = None if runner.virtual_tokens is None else VirtualTokens(model)
        replica.runner = ModelRunner(
            model,
            None,
            runner.capabilities,
            runner.plan,
            vision,
            virtual_tokens=virtual,
            has_fp32_head=runner.has_fp32_head,
            mixer_traits=runner.mixer_traits,
        )
        replica._linear = self._linear and replica.runner.base_model.get_output_embeddings()
        replica.gradient_buffers = replica.runner.gradient_buffers
        if "fused_layers" not in self._disabled:  # It is never compiled, since torch.compile is not safe in threads.
            replica.runner = replace(replica.runner, fused=replica._fuse_layers(dtype))
        return replica

    def read(self, batch: TokenBatch, *hook_points: HookPoint) -> list[Tensor]:
        """Return the input of `head` as [targets, width], followed by the activations at `hook_points`."""
        hidden, *activations = self.runner.read(batch, [self.hook_point, *hook_points])
        hidden = hidden.index_select(0, batch.logit_indices)
        return [hidden.float() if self.runner.has_fp32_head else hidden, *activations]

    def score(self, batch: TokenBatch, **head_options: Any) -> TokenScores:
        """Return the scores of the batch's targets, as [targets]. `head_options` replace fields of `head`."""
        return self.score_hidden(batch, *self.read(batch), **head_options)

    def score_hidden(self, batch: TokenBatch, hidden: Tensor, **head_options: Any) -> TokenScores:
        """Return what `score` does, given the `hidden` [targets, width] that `read` returned."""
        head, score = replace(self.head, **head_options), score_tokens if self.uses_kernels else plain.score_tokens
        return TokenScores(*self._split_over_context(partial(score, head=head), hidden, batch.targets))

    def logprobs(self, sequence: TokenSequence, **head_options: Any) -> np.ndarray:
        """Return the log-probabilities [targets] of one sequence's trained tokens, with no dropout and no gradient."""
        with torch.no_grad(), eval_mode(self.runner.model):
            return self.score(*self.make_micro_batches([[sequence]]), **head_options).logprobs.cpu().numpy()

    def divergence(
        self, hidden: Tensor, teacher_hidden: Tensor, teacher: LMHead, beta: float, **head_options: Any
    ) -> Sequence[Tensor]:
        """Return the divergence from the teacher and this model's entropy, both as [targets]."""
        head, teacher = replace(self.head, **head_options), replace(teacher, **head_options)
        compare = divergence if self.uses_kernels else plain.divergence
        return self._split_over_context(lambda a, b: compare(a, head, b, teacher, beta), hidden, teacher_hidden)

    def _split_over_context(self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        """Apply a function of single positions. Under context parallelism, every rank computes a part of them."""
        ranks, length = self.mesh.context, len(inputs[0])
        if ranks.size == 1:
            return function(*inputs)
        outputs = function(*(tensor[ranks.local_slice(length)] for tensor in inputs))
        return ranks.all_gather(torch.stack(list(outputs), dim=1), length).unbind(1)


class RewardModel(ModelWrapper):
    """Scores a sequence as `AutoModelForSequenceClassification` does: for a decoder, at its last unpadded token."""

    def __init__(self, model: Model, dtype: torch.dtype, pad_id: int | None, **options: Any) -> None:
        if model.config.num_labels != 1:
            raise InputError(
                f"This model has {model.config.num_labels} outputs, but reward models require `num_labels=1`."
            )
        model.config.get_text_config().pad_token_id = self._pad_id = pad_id
        super().__init__(model, dtype, **options)

    def _probe_head(self) -> HookPoint | None:
        score = getattr(self.runner.base_model, "score", None)  # only decoders have one
        self._score_hook = None if score is None else HookPoint(score, "output")
        return self._score_hook

    def trim_padding(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        """Cut off a decoder's trailing pad tokens, including an EOS token that is also the pad token."""
        if self._score_hook is None:
            return list(sequences)
        return [tokens[: np.flatnonzero(tokens.ids != self._pad_id).max(initial=0) + 1] for tokens in sequences]

    def read(self, batch: TokenBatch, *hook_points: HookPoint) -> list[Tensor]:
        """Return the rewards as [sequences], followed by the activations at `hook_points`."""
        runner = self.runner
        if self._score_hook is not None:
            scores, *activations = runner.read(batch, [self._score_hook, *hook_points])
            last_tokens = to_device(np.array([segment.stop - 1 for segment in batch.segments]), scores.device)
            return [scores[last_tokens, 0].float(), *activations]
        inputs = pad_rows([segment.sequence(batch.input_ids) for segment in batch.segments], self._pad_id or 0)
        num_tokens = inputs["input_ids"].numel()
        (logits,) = runner.call(runner.default_attention, [runner.logits_hook_point], inputs, num_tokens)
        return [logits[:, 0].float()]
