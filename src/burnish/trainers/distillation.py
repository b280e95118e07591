"""Distillation (Agarwal et al., 2024): match a teacher's distribution, on sampled completions or on given ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn

from burnish.config import DistillationConfig
from burnish.data.prompts import Prompt
from burnish.data.tokenization import ProcessingClass
from burnish.kernels.head import LMHead
from burnish.models import CausalLM, ModelSource, Reference, ReferenceModule, TokenBatch
from burnish.trainers import compat
from burnish.trainers.base import Callbacks, Dataset, Optimizers
from burnish.trainers.collators import Unpadded
from burnish.trainers.model_trainer import TermsAndOutputs
from burnish.trainers.online import OnlineTrainer
from burnish.utils import InputError, logger
from burnish.utils.seeds import derive_seed
from burnish.utils.terms import Round, Step, Term, metric
from burnish.utils.transfers import to_device

Scores = tuple[Tensor, Tensor, dict[str, Term]]  # weighted divergences [targets], entropies [targets], and metrics
Teachers: TypeAlias = ModelSource | Mapping[str, ModelSource] | None  # Each row's `teacher_id` picks one of several.


class TeacherOutput(NamedTuple):
    """What one teacher has computed for a micro-batch."""

    places: Tensor | None  # which targets are of the teacher's own rows, or None for the only teacher
    hidden: Tensor  # the input of its head at those targets
    head: LMHead


class DistillationTrainer(OnlineTrainer[DistillationConfig, Scores]):
    """Trains a student model to match the next-token distribution of a teacher.

    A share `lmbda` of the completions is sampled from the student, and the rest come from the rows. `teacher_model` is
    a name or a loaded model. With a dict of several, each row's `teacher_id` picks its teacher. `args` is a
    `DistillationConfig`, and the other arguments are as for `SFTTrainer`.
    """

    method_id = "Distillation"
    config_class = DistillationConfig
    loss_is_scaled_for_ga = True
    _divides_by_num_items = True
    beta = compat.setting("beta")

    def __init__(
        self, model: ModelSource, teacher_model: Teachers = None, args: DistillationConfig | None = None,
        train_dataset: Dataset = None, eval_dataset: Dataset = None, processing_class: ProcessingClass | None = None,
        callbacks: Callbacks = None, optimizers: Optimizers = (None, None), quantization_config: object = None,
        peft_config: PeftConfig | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        teacher = getattr(args, "teacher_model_name_or_path", None) if teacher_model is None else teacher_model
        self._sources: dict[str | None, ModelSource] = {}  # A single teacher has no name.
        if teacher is not None:
            self._sources.update(teacher.items() if isinstance(teacher, Mapping) else [(None, teacher)])
        super().__init__(
            model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, processing_class=processing_class,
            callbacks=callbacks, optimizers=optimizers, quantization_config=quantization_config,
            peft_config=peft_config, **kwargs,
        )  # fmt: skip

    def setup_models(self, meta: bool = False) -> None:
        if not self._sources:
            raise InputError("Distillation needs a teacher_model (--teacher_model_name_or_path).")
        options = self._teacher_options()
        if unknown := options.keys() - self._sources.keys():
            problem = f"teacher_model_init_kwargs takes an entry for each teacher, and there is no {min(unknown)!r}"
            raise InputError(f"{problem}. The teachers are {', '.join(map(repr, self._sources))}.")
        if any(options.get(name) and isinstance(source, nn.Module) for name, source in self._sources.items()):
            logger.warning("teacher_model_init_kwargs has no effect on a teacher that is already loaded.")
        for dataset in self.loaded_datasets.values():  # A wrong teacher_id shows before any model is loaded.
            self._route(dataset.items)
        super().setup_models(meta)

    def prepare_steps(self, examples: Sequence[Prompt], round: Round) -> Iterator[Step[TokenBatch]]:
        to_sample, given, sequences = [], [], []
        for index, prompt in enumerate(examples):
            is_on_policy = derive_seed(self.args.seed, "source", round.index, index) < self.args.lmbda * 2**63
            if is_on_policy or prompt.with_answer is None:
                to_sample.append(prompt)
            else:
                given.append(prompt)
                sequences.append(prompt.with_answer)
        teachers = self._route(given + to_sample)
        sampling_logps = [np.full(tokens.num_loss_tokens, np.nan, np.float32) for tokens in sequences]
        metrics: dict[str, float] = {}
        if to_sample:
            groups, metrics = self._generator.generate(to_sample, round, 1)
            self._generator.report(groups, round)
            sequences += [group.prompt.sequence.with_completion(group.completions[0].ids) for group in groups]
            sampling_logps += [group.completions[0].logprobs for group in groups]
        singles = [[tokens] for tokens in sequences]
        batches = self.make_micro_batches(singles, round, sampling_per_token_logps=sampling_logps)
        counts = self.count_items(sequences)
        by_teacher = np.bincount(teachers, [tokens.num_loss_tokens for tokens in sequences], len(self._sources))
        counts |= {f"teacher/{name}": tokens for name, tokens in zip(self._sources, by_teacher.tolist(), strict=True)}
        for batch in batches:
            batch.extras["teachers"] = torch.tensor(teachers[batch.groups], device="cpu")  # The host routes the rows.
            batch.extras["num_items_in_batch"] = torch.tensor(counts["trained_tokens"])  # TRL's overrides read it.
        yield Step(batches, counts, metrics)

    def packed_terms(self, batch: TokenBatch, **score_options: object) -> dict[str, Term]:
        outputs = []
        for reference, is_own in self._teachers_of(batch):
            own = batch
            if len(self._teachers) > 1:
                sequences = list(compress(batch.sequences, is_own.tolist())) or [min(batch.sequences, key=len)]
                own = TokenBatch.of(sequences, batch.input_ids.device, reference.model.runner.can_share_prefixes)
            with reference.active() as teacher:
                (hidden,), head = teacher.read(own), teacher.head
                # `.data` keeps the values that the head has now, after the block has put the teacher's own back.
                weight, bias = (None if tensor is None else tensor.data for tensor in (head.weight, head.bias))
            outputs.append(TeacherOutput(self._places(batch, is_own), hidden, replace(head, weight=weight, bias=bias)))
        return super().packed_terms(batch, teachers=outputs)

    def padded_terms(self, model: nn.Module, rows: Unpadded, **score_options: object) -> TermsAndOutputs:
        outputs = []
        for reference, is_own in self._teachers_of(rows.batch):
            logits = rows.at_targets(ReferenceModule(reference)(**rows.model_inputs, use_cache=False).logits)
            places = self._places(rows.batch, is_own)
            outputs.append(TeacherOutput(places, logits if places is None else logits[places], LMHead()))
        return super().padded_terms(model, rows, teachers=outputs)

    def compute_scores(self, batch: TokenBatch, hidden: Tensor, **head_options: Any) -> Scores:
        teachers: list[TeacherOutput] = head_options.pop("teachers")
        compare, beta, options = self.model_wrapper.divergence, self.args.beta, head_options | self._head_options
        if len(self._teachers) == 1:
            divergences, entropy = compare(hidden, teachers[0].hidden, teachers[0].head, beta, **options)
        else:
            values = hidden.new_zeros(2, len(hidden), dtype=torch.float32)
            for places, teacher_hidden, head in teachers:
                if places is not None and len(places):
                    own = compare(hidden[places], teacher_hidden, head, beta, **options)
                    values = values.index_copy(1, places, torch.stack(list(own)))
            divergences, entropy = values
        weights, terms = self._server_weights(batch, hidden, **head_options)
        return weights * divergences, entropy, terms

    def loss_terms(self, batch: TokenBatch, scores: Scores) -> dict[str, Term]:
        divergences, entropy, terms = scores
        for index, name in enumerate(() if None in self._sources else self._sources):
            is_own = to_device(self._teacher_indices(batch), entropy.device)[batch.sequence_ids] == index
            terms[f"teacher/{name}/jsd"] = metric(divergences * is_own, per=f"teacher/{name}")
            terms[f"teacher/{name}/token_frac"] = metric(is_own, per="trained_tokens")
        loss = Term(divergences.sum(), per="trained_tokens")
        return terms | {"loss": loss, "entropy": metric(entropy, per="trained_tokens")}

    def checkpoint_identity(self) -> dict[str, str]:
        named = {f"teacher {name}": each.fingerprint for name, each in zip(self._sources, self._teachers, strict=True)}
        return super().checkpoint_identity() | ({} if None in self._sources else named)

    def _route(self, prompts: Sequence[Prompt]) -> list[int]:
        """Return the index of each prompt's teacher."""
        names = list(self._sources)
        if names == [None]:
            return [0] * len(prompts)
        for prompt in prompts:
            if (name := prompt.row.get("teacher_id")) not in names:
                raise prompt.row.error(f"its teacher_id is {name!r:.80}, but the teachers are {names}")
        return [names.index(prompt.row["teacher_id"]) for prompt in prompts]

    def _teacher_indices(self, batch: TokenBatch) -> Tensor:
        if len(self._teachers) == 1:
            return torch.zeros_like(batch.lengths, device="cpu")
        if "teachers" not in batch.extras:
            raise InputError("Each row's teacher comes from the dataset, so call compute_loss only within a run.")
        return batch.extras["teachers"]

    def _places(self, batch: TokenBatch, is_own: Tensor) -> Tensor | None:
        """Return the indices of the targets in the sequences that `is_own` marks, if there are several teachers."""
        if len(self._teachers) == 1:
            return None
        lengths = [tokens.num_loss_tokens for tokens in batch.sequences]
        return to_device(np.flatnonzero(np.repeat(is_own.numpy(), lengths)), batch.input_ids.device)

    def _wrappers(self) -> list[CausalLM]:
        return [self.model_wrapper, *(teacher.model for teacher in self._teachers)]

    def _teachers_of(self, batch: TokenBatch) -> Iterator[tuple[Reference, Tensor]]:
        """Yield teachers with a mask of their sequences. Under FSDP, every rank has to run every teacher."""
        for index, reference in enumerate(self._teachers):
            is_own = self._teacher_indices(batch) == index
            if len(self._teachers) == 1 or self.model_wrapper.mesh.shards.size > 1 or is_own.any():
                yield reference, is_own

    def _teacher_options(self) -> Mapping[Any, Any]:
        options = self.args.teacher_model_init_kwargs or {}
        return {None: options} if None in self._sources else options

    def _load_other_models(self) -> None:
        args, self._teachers = self.args, []
        revision = {} if args.teacher_model_revision is None else {"revision": args.teacher_model_revision}
        for name, source in self._sources.items():
            role, options = "teacher" if name is None else f"teacher {name!r}", self._teacher_options().get(name, {})
            self._teachers.append(Reference.separate(self._policy, source, role, revision | options))
        self.teacher_models = dict(zip(self._sources, map(ReferenceModule, self._teachers), strict=True))
        self.teacher_model = self.teacher_models.get(None)
        self._reference = self._teachers[0] if None in self._sources else None

    def _other_weights(self) -> list[Tensor]:
        return [weight for teacher in self._teachers for weight in teacher.extra_weights()]
