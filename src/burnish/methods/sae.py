"""Sparse autoencoders: a round captures and shuffles a buffer of activations, and each batch of it is a step."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burnish.config.sae import SAEConfig, check_sparsity
from burnish.config.settings import as_list
from burnish.distributed.world import world_group
from burnish.sae.activations import ActivationSource, ActivationStream
from burnish.sae.architectures import BatchTopKSAE, GatedSAE, JumpReLUSAE, MatryoshkaSAE, StandardSAE, TopKSAE
from burnish.sae.evaluation import evaluate_saes
from burnish.sae.model import SAE, write_sae
from burnish.sae.training_sae import SAESpec, TrainingSAE
from burnish.utils.errors import InputError
from burnish.utils.modules import GradientBuffers
from burnish.utils.seeds import permutation
from burnish.utils.terms import BatchSchedule, Method, Round, Step, Term

Activations = dict[str, Tensor]  # by hook
ARCHITECTURES: dict[str, type[TrainingSAE]] = {
    "topk": TopKSAE,
    "batchtopk": BatchTopKSAE,
    "matryoshka_batchtopk": MatryoshkaSAE,
    "jumprelu": JumpReLUSAE,
    "gated": GatedSAE,
    "standard": StandardSAE,
}
_BUFFER_BYTES = 2e9
_SAMPLE_TOKENS = 1 << 14  # from which the mean, the scale and the first directions are taken


class Autoencoding(Method[int, Activations]):
    dtype = torch.float32  # of the weights; each learner casts for its dense products

    def __init__(
        self,
        args: SAEConfig,
        source: ActivationSource,
        hooks: Sequence[str],
        device: torch.device,
        dtype: torch.dtype,
        metadata: dict[str, Any],
    ) -> None:
        self.args, self._source, self._device, self._products, self._metadata = args, source, device, dtype, metadata
        self._stream = ActivationStream(source, args.order_seed, args.shuffles)
        first = self._stream.read(0, min(len(source), _SAMPLE_TOKENS))
        order = permutation(len(first[hooks[0]]), args.seed, "sample")
        sample = {hook: values.cpu().float()[order] for hook, values in first.items()}
        kind, widths = ARCHITECTURES[args.architecture], {hook: values.shape[1] for hook, values in sample.items()}
        self.gradient_buffers = GradientBuffers()
        self.training_saes = [
            kind(each, args, sample[each.hook], sample[each.hook_out or each.hook], dtype, self.gradient_buffers)
            for each in _specs(args, hooks, widths)
        ]
        if args.max_grad_norm and len(self.training_saes) > 1:
            raise InputError(
                "max_grad_norm would tie the SAEs of a run to each other. Leave it out, or train them apart."
            )
        self.module = nn.ModuleList(self.training_saes).to(device)
        for tensor in self.module.state_dict().values():
            tensor.copy_(world_group().broadcast(tensor.contiguous()))
        if (size := args.train_batch_size_tokens) < world_group().size:
            raise InputError(f"train_batch_size_tokens={size} is less than one token for each process.")
        fitting = max(int(_BUFFER_BYTES / (4 * size * sum(widths.values()))), 1)
        batches = 1 if source.is_mixed else min(args.n_batches_in_buffer, fitting)
        self.batch_schedule = BatchSchedule(batches * size, batches, is_endless=True)

    def prepare(self, rows: Sequence[int], round: Round) -> Iterator[Step[Activations]]:
        buffer = self._stream.read(rows[0], rows[-1] + 1)
        order = torch.from_numpy(permutation(len(rows), self.args.order_seed, "buffer", round.index))
        for part in order.split(self.args.train_batch_size_tokens):
            own = world_group().local_slice(len(part))
            batch = {
                hook: each[own if self.batch_schedule.steps == 1 else part[own].to(each.device)]
                for hook, each in buffer.items()
            }
            yield Step(
                [{hook: each.to(self._device, torch.float32) for hook, each in batch.items()}],
                {"tokens": len(part), "steps": world_group().size},
            )

    def loss(self, batch: Activations) -> dict[str, Term]:
        terms: dict[str, Term] = {}
        for training_sae in self.training_saes:
            spec = training_sae.spec
            terms |= _prefixed(spec.name, training_sae.terms(batch[spec.hook], batch[spec.hook_out or spec.hook]))
        return terms

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        for prefix in [name.removesuffix("variance") for name in means if name.endswith("variance")]:
            variance = means.pop(f"{prefix}variance")
            means[f"{prefix}explained_variance"] = 1 - means[f"{prefix}mse_loss"] / variance if variance else 0.0
        return means

    def before_update(self, gradients: dict[str, Tensor]) -> None:
        for index, training_sae in enumerate(self.training_saes):
            training_sae.remove_parallel_gradient(gradients[f"{index}.decoder"])

    def after_update(self) -> None:
        for training_sae in self.training_saes:
            training_sae.normalize_decoder()

    def measure(self, rows: Any) -> dict[str, float]:
        found = evaluate_saes(self.saes(), rows)
        metrics = {"loss": sum(1 - each["explained_variance"] for each in found.values()) / len(found)}
        return metrics | {key: value for name, each in found.items() for key, value in _prefixed(name, each).items()}

    def saes(self) -> dict[str, SAE]:
        return {each.spec.name: each.to_sae(self._metadata) for each in self.training_saes}

    def export(self, folder: Path, exact: bool = False) -> None:
        for training_sae in self.training_saes:
            sae = training_sae.to_sae(self._metadata)
            write_sae(folder / training_sae.spec.name, sae.form, sae.state_dict())

    def state(self) -> dict[str, Tensor]:
        return dict(self.module.named_buffers())

    def identity(self) -> dict[str, str]:
        specs = "; ".join(f"{each.spec.hook} with {each.spec.d_sae} latents" for each in self.training_saes)
        return {
            "data": f"{len(self._source):,} tokens with the digest {self._source.digest()}",
            "SAEs": f"{self.args.architecture}, scaled by {self.args.normalize_activations}: {specs}",
        }

    def layout(self) -> dict[str, int]:
        return {"bits in products": 8 * self._products.itemsize}


def _prefixed(name: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{name}/{key}" if name else key: value for key, value in values.items()}


def _specs(args: SAEConfig, hooks: Sequence[str], widths: dict[str, int]) -> list[SAESpec]:
    """Each is named by what tells it from the others."""
    sizes, ks = (list(dict.fromkeys(as_list(each))) for each in (args.d_sae or args.expansion_factor or 16, args.k))
    sites = dict(zip(hooks, as_list(args.hook_name_out or [None] * len(hooks)), strict=True))
    specs = []
    for (hook, hook_out), size, k in product(sites.items(), sizes, ks):
        if args.d_in not in (None, widths[hook]):
            raise InputError(f"d_in={args.d_in} does not fit {hook}, whose width is {widths[hook]}.")
        d_sae = size if args.d_sae else size * widths[hook]
        check_sparsity(k, d_sae)
        parts = ((hook.replace(":", ".").replace("/", "."), sites), (f"d{d_sae}", sizes), (f"k{k}", ks))
        specs.append(SAESpec("-".join(part for part, among in parts if len(among) > 1), hook, hook_out, d_sae, k))
    return specs
