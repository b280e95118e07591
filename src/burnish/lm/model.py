"""A transformers model as the methods see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from burnish.config.training import LanguageModelConfig
from burnish.core.console import say
from burnish.core.errors import InputError
from burnish.core.pictures import Framing
from burnish.core.precision import computing_in
from burnish.core.tokens import TokenSequence
from burnish.kernels import plain
from burnish.kernels.divergence import divergence
from burnish.kernels.head import Head
from burnish.kernels.scores import TokenScores, score_tokens
from burnish.lm.batch import TokenBatch
from burnish.lm.check import is_own_head, settle_images, settle_packing
from burnish.lm.compiling import CompiledLayers
from burnish.lm.cutting import TokenBudget, cut, divide
from burnish.lm.fusing import FusedLayers
from burnish.lm.taps import Tap
from burnish.lm.trunk import Trunk
from burnish.lm.vision import Vision
from burnish.parallel.spread import Spread


class Backbone(ABC):
    """Hides attention and the cut into micro-batches."""

    uses_kernels = False

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        args: LanguageModelConfig | None = None,
        spread: Spread | None = None,
        framing: Framing | None = None,
    ) -> None:
        self.trunk = trunk = Trunk(model, spread)
        self.mesh = trunk.spread.mesh
        self._disabled = () if args is None else args.disabled_fast_paths
        self.budget = TokenBudget(1024, 1024)
        is_on_cpu = (trunk.spread.device if spread else trunk.device).type == "cpu"
        if (
            is_on_cpu
            and "fused_layers" not in self._disabled
            and self.mesh.tensor.size == 1
            and not (args and args.compiles)
        ):
            trunk.fused = FusedLayers(trunk.layers)
        if self.trunk.device.type == "meta":  # there is nothing to check
            return
        if framing is not None:
            if getattr(trunk.network.config, "image_token_id", None) is None:
                raise InputError(f"{type(trunk.network).__name__} takes no images. Give a tokenizer, not a processor.")
            if trunk.network.config.model_type == "paligemma":
                raise InputError("PaliGemma reads its prompt in both directions, which burnish does not support.")
            recomputes = args is None or args.checkpoints_activations is not False
            trunk.vision = Vision(model, framing, trunk.device, recomputes)
        # Weights in mixed precisions, such as a new head on a bf16 base, run only once they are cast.
        is_mixed = len({each.dtype for each in model.parameters()}) > 1
        with computing_in(model.parameters() if is_mixed else (), dtype):
            if (last := self._settle_head()) is not None and "packing" not in self._disabled:
                settle_packing(trunk, last)
                settle_images(trunk, last)
        trunk.shares = trunk.packs and "shared_prefixes" not in self._disabled
        if self.mesh.context.size > 1 and not trunk.packs:
            raise InputError("cp_size splits packed rows, but this model runs on separate ones. Use fsdp or tp_size.")
        trunk.context = self.mesh.context
        if args is not None and args.compiles:
            trunk.compiled = CompiledLayers(trunk.layers, args.torch_compile_backend, args.torch_compile_mode)

    @abstractmethod
    def _settle_head(self) -> Tap | None:
        """Find where the model ends and our head takes over. None if only its own forward pass will do."""

    @abstractmethod
    def read(self, batch: TokenBatch, *others: Tap) -> list[Tensor]:
        """What a method needs of the model, then the values at the other taps."""

    def cut(self, groups: Sequence[Sequence[TokenSequence]]) -> list[tuple[slice, TokenBatch]]:
        """Micro-batches, each with the run of groups that it holds."""
        share, device = self.trunk.shares, self.trunk.device
        return [
            (run, TokenBatch.of([each for group in groups[run] for each in group], device, share))
            for run in cut(groups, self.budget, share)
        ]

    def deal(self, groups: Sequence[Sequence[TokenSequence]]) -> list[tuple[slice, TokenBatch]]:
        """This rank's micro-batches of groups that all ranks have. Ranks that share weights get equally many."""
        ranks = self.mesh.data
        if ranks.size == 1 or not groups:
            return self.cut(groups)
        shares = divide(groups, ranks.size, self.trunk.shares)
        first = shares[ranks.rank].start
        parts = [
            (slice(first + run.start, first + run.stop), each) for run, each in self.cut(groups[shares[ranks.rank]])
        ]
        if self.mesh.shards.size > 1:
            least = min(range(len(groups)), key=lambda index: sum(map(len, groups[index])))
            for _ in range(len(parts), max(len(cut(groups[each], self.budget, self.trunk.shares)) for each in shares)):
                parts.append((slice(least, least + 1), replace(self.cut([groups[least]])[0][1], is_filler=True)))
        return parts

    def pooled(self, parts: Sequence[tuple[slice, TokenBatch]], values: Callable[[TokenBatch], Tensor]) -> Tensor:
        """The values of all ranks' dealt micro-batches, in order, on the host."""
        found = [(batch, values(batch)) for _, batch in parts]
        by_rank = self.mesh.data.objects([each.cpu() for batch, each in found if not batch.is_filler])
        return torch.cat([each for own in by_rank for each in own])


class LanguageModel(Backbone):
    """A causal model, whose output head runs in tiles and on trained positions alone."""

    def _settle_head(self) -> Tap:
        trunk, self.uses_kernels = self.trunk, "kernels" not in self._disabled
        layer = trunk.network.get_output_embeddings()
        self._linear: nn.Linear | None = layer if type(layer) is nn.Linear and self.uses_kernels else None
        if self.uses_kernels and (self._linear is None or not is_own_head(trunk, self._linear, lambda: self.head)):
            self._linear = None
            say(f"{type(trunk.network).__name__} keeps its own output head, which takes more memory.")
        return self.tap

    @property
    def head(self) -> Head:
        if self._linear is None:
            return Head()
        config = self.trunk.config
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        softcap = getattr(config, "final_logit_softcapping", None)
        return Head(self._linear.weight, self._linear.bias, scale, softcap)

    @property
    def tap(self) -> Tap:
        """Where the model ends and `head` takes over."""
        if self._linear is None:
            return Tap(self.trunk.network, "output", lambda output: output.logits)
        return Tap(self._linear, "input")

    def read(self, batch: TokenBatch, *others: Tap) -> list[Tensor]:
        """The input of `head` at each position that predicts a target, then the values at the other taps."""
        hidden, *rest = self.trunk.read(batch, [self.tap, *others])
        return [hidden.index_select(0, batch.sources), *rest]

    def score(self, batch: TokenBatch, **head_options: Any) -> TokenScores:
        """Log-probabilities of the batch's targets."""
        return self.score_hidden(batch, *self.read(batch), **head_options)

    def score_hidden(self, batch: TokenBatch, hidden: Tensor, **head_options: Any) -> TokenScores:
        score: Any = score_tokens if self.uses_kernels else plain.score_tokens
        head = replace(self.head, **head_options)
        return TokenScores(*self._by_position(lambda *inputs: score(*inputs, head), hidden, batch.targets))

    def divergence(
        self, hidden: Tensor, teacher_hidden: Tensor, teacher: Head, beta: float, **head_options: Any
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
        if (ranks := self.trunk.context).size == 1:
            return function(first, second)
        own = ranks.share(len(first))
        return ranks.gather(torch.stack(list(function(first[own], second[own])), dim=1), len(first)).unbind(1)
