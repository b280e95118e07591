"""A transformers model as the methods see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from burnish.config.training import LanguageModelConfig
from burnish.data.images import ImageTokenizer
from burnish.data.sequence import TokenSequence
from burnish.distributed.sharding import ShardedModel
from burnish.kernels import plain
from burnish.kernels.divergence import divergence
from burnish.kernels.head import LMHead
from burnish.kernels.lm_head import TokenScores, score_tokens
from burnish.models.batch import TokenBatch, TokenBudget, split_across_ranks, split_into_micro_batches
from burnish.models.hooks import HookPoint
from burnish.models.layers import CompiledLayers, FusedLayers
from burnish.models.probes import probe_images, probe_lm_head, probe_packing
from burnish.models.runner import ModelRunner
from burnish.models.vision import VisionTower
from burnish.utils.errors import InputError
from burnish.utils.logging import get_logger
from burnish.utils.modules import GradientBuffers, cast_temporarily

logger = get_logger(__name__)


class ModelWrapper(ABC):
    """Hides attention and the cut into micro-batches."""

    uses_kernels = False

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        args: LanguageModelConfig | None = None,
        sharded: ShardedModel | None = None,
        image_tokenizer: ImageTokenizer | None = None,
    ) -> None:
        self.runner = runner = ModelRunner(model, sharded)
        self.gradient_buffers = GradientBuffers()
        self.mesh = runner.sharded.mesh
        self._disabled = () if args is None else args.disabled_fast_paths
        self.budget = TokenBudget(1024, 1024)
        is_on_cpu = (runner.sharded.device if sharded else runner.device).type == "cpu"
        if (
            is_on_cpu
            and "fused_layers" not in self._disabled
            and self.mesh.tensor.size == 1
            and not (args and args.compiles)
        ):
            runner.fused = FusedLayers(runner.layers)
        if self.runner.device.type == "meta":  # there is nothing to check
            return
        if image_tokenizer is not None:
            if getattr(runner.base_model.config, "image_token_id", None) is None:
                raise InputError(
                    f"{type(runner.base_model).__name__} takes no images. Give a tokenizer, not a processor."
                )
            if runner.base_model.config.model_type == "paligemma":
                raise InputError("PaliGemma reads its prompt in both directions, which burnish does not support.")
            recomputes = args is None or args.checkpoints_activations is not False
            runner.vision = VisionTower(model, image_tokenizer, runner.device, recomputes)
        # Weights in mixed precisions, such as a new head on a bf16 base, run only once they are cast.
        is_mixed = len({each.dtype for each in model.parameters()}) > 1
        with cast_temporarily(model.parameters() if is_mixed else (), dtype):
            if (last := self._probe_head()) is not None and "packing" not in self._disabled:
                probe_packing(runner, last)
                probe_images(runner, last)
        runner.can_share_prefixes = runner.can_pack and "shared_prefixes" not in self._disabled
        if self.mesh.context.size > 1 and not runner.can_pack:
            raise InputError("cp_size splits packed rows, but this model runs on separate ones. Use fsdp or tp_size.")
        runner.context = self.mesh.context
        if args is not None and args.compiles:
            runner.compiled = CompiledLayers(runner.layers, args.torch_compile_backend, args.torch_compile_mode)

    @abstractmethod
    def _probe_head(self) -> HookPoint | None:
        """Find where the model ends and our head takes over. None if only its own forward pass will do."""

    @abstractmethod
    def read(self, batch: TokenBatch, *others: HookPoint) -> list[Tensor]:
        """What a method needs of the model, then the values at the other taps."""

    def make_micro_batches(self, groups: Sequence[Sequence[TokenSequence]]) -> list[tuple[slice, TokenBatch]]:
        """Micro-batches, each with the run of groups that it holds."""
        share, device = self.runner.can_share_prefixes, self.runner.device
        return [
            (run, TokenBatch.of([each for group in groups[run] for each in group], device, share))
            for run in split_into_micro_batches(groups, self.budget, share)
        ]

    def local_micro_batches(self, groups: Sequence[Sequence[TokenSequence]]) -> list[tuple[slice, TokenBatch]]:
        """This rank's micro-batches of groups that all ranks have. Ranks that share weights get equally many."""
        ranks = self.mesh.data
        if ranks.size == 1 or not groups:
            return self.make_micro_batches(groups)
        shares = split_across_ranks(groups, ranks.size, self.runner.can_share_prefixes)
        first = shares[ranks.rank].start
        parts = [
            (slice(first + run.start, first + run.stop), each)
            for run, each in self.make_micro_batches(groups[shares[ranks.rank]])
        ]
        if self.mesh.shards.size > 1:
            least = min(range(len(groups)), key=lambda index: sum(map(len, groups[index])))
            for _ in range(
                len(parts),
                max(
                    len(split_into_micro_batches(groups[each], self.budget, self.runner.can_share_prefixes))
                    for each in shares
                ),
            ):
                parts.append(
                    (slice(least, least + 1), replace(self.make_micro_batches([groups[least]])[0][1], is_dummy=True))
                )
        return parts

    def gather_values(
        self, parts: Sequence[tuple[slice, TokenBatch]], values: Callable[[TokenBatch], Tensor]
    ) -> Tensor:
        """The values of all ranks' dealt micro-batches, in order, on the host."""
        found = [(batch, values(batch)) for _, batch in parts]
        by_rank = self.mesh.data.all_gather_object([each.cpu() for batch, each in found if not batch.is_dummy])
        return torch.cat([each for own in by_rank for each in own])


class CausalLM(ModelWrapper):
    """A causal model, whose output head runs in tiles and on trained positions alone."""

    def _probe_head(self) -> HookPoint:
        runner, self.uses_kernels = self.runner, "kernels" not in self._disabled
        layer = runner.base_model.get_output_embeddings()
        self._linear: nn.Linear | None = layer if type(layer) is nn.Linear and self.uses_kernels else None
        if self.uses_kernels and (self._linear is None or not probe_lm_head(runner, self._linear, lambda: self.head)):
            self._linear = None
            logger.info(f"{type(runner.base_model).__name__} keeps its own output head, which takes more memory.")
        return self.hook_point

    @property
    def head(self) -> LMHead:
        if self._linear is None:
            return LMHead()
        config = self.runner.config
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        softcap = getattr(config, "final_logit_softcapping", None)
        weight = self._linear.weight
        return LMHead(weight, self._linear.bias, scale, softcap, weight_grad=self.gradient_buffers.get(weight))

    @property
    def hook_point(self) -> HookPoint:
        """Where the model ends and `head` takes over."""
        if self._linear is None:
            return HookPoint(self.runner.base_model, "output", lambda output: output.logits)
        return HookPoint(self._linear, "input")

    def read(self, batch: TokenBatch, *others: HookPoint) -> list[Tensor]:
        """The input of `head` at each position that predicts a target, then the values at the other taps."""
        hidden, *rest = self.runner.read(batch, [self.hook_point, *others])
        return [hidden.index_select(0, batch.logit_indices), *rest]

    def score(self, batch: TokenBatch, **head_options: Any) -> TokenScores:
        """Log-probabilities of the batch's targets."""
        return self.score_hidden(batch, *self.read(batch), **head_options)

    def score_hidden(self, batch: TokenBatch, hidden: Tensor, **head_options: Any) -> TokenScores:
        score: Any = score_tokens if self.uses_kernels else plain.score_tokens
        head = replace(self.head, **head_options)
        return TokenScores(*self._by_position(lambda *inputs: score(*inputs, head), hidden, batch.targets))

    def divergence(
        self, hidden: Tensor, teacher_hidden: Tensor, teacher: LMHead, beta: float, **head_options: Any
    ) -> tuple[Tensor, Tensor]:
        """From a teacher at each position, and this model's entropy there."""
        head, teacher = (replace(each, **head_options) for each in (self.head, teacher))
        compare: Any = divergence if self.uses_kernels else plain.divergence
        total, entropy = self._by_position(
            lambda own, its: compare(own, head, its, teacher, beta), hidden, teacher_hidden
        )
        return total, entropy

    def _by_position(
        self, function: Callable[[Tensor, Tensor], Sequence[Tensor]], first: Tensor, second: Tensor
    ) -> Sequence[Tensor]:
        """Ranks that split a row also split the work of its head."""
        if (ranks := self.runner.context).size == 1:
            return function(first, second)
        own = ranks.local_slice(len(first))
        return ranks.all_gather(torch.stack(list(function(first[own], second[own])), dim=1), len(first)).unbind(1)
