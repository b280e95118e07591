"""Between a `TokenBatch` and the padded tensors that TRL's trainers pass to `compute_loss`, under TRL's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.data.preference import Pair
from burnish.data.rows import TokenizedRow
from burnish.data.sequence import Ids, TokenSequence
from burnish.data.sft import IGNORE_INDEX
from burnish.models import TokenBatch
from burnish.models.vision import VisionTower
from burnish.utils import InputError

Inputs = dict[str, Any]  # A user's collator may add anything.
Features = Mapping[str, Any]
_SIDES = list(enumerate(("chosen", "rejected")))
_PAIR_LOGPS = ("ref_chosen_logps", "ref_rejected_logps")
_SFT_COLUMNS = ("input_ids", "attention_mask", "labels")
_SCORERS = ("old_", "ref_", "sampling_")
_PER_TOKEN = [*(f"{scorer}per_token_logps" for scorer in _SCORERS), "entropy_weights"]
_PER_TOKEN += ["sampling_top_ids", "sampling_top_logps"]


@dataclass(frozen=True)
class Unpadded:
    """Padded inputs as the model takes them, and the same tokens as the `TokenBatch` that the losses take."""

    model_inputs: Inputs
    batch: TokenBatch
    row_order: Tensor  # [sequences]: the padded row of every sequence of the batch
    token_indices: Tensor  # [tokens]: where every token of the batch lies among the flattened rows

    def at_targets(self, logits: Tensor) -> Tensor:
        """Select the logits [rows, length, vocabulary] that predict a target, as [targets, vocabulary]."""
        return self._flatten(logits)[self.token_indices[self.batch.logit_indices]]

    def at_tokens(self, values: Tensor) -> Tensor:
        """Select the batch's tokens from `values` [rows * length, width]."""
        return self._flatten(values.unflatten(0, (len(self.row_order), -1)))[self.token_indices]

    def _flatten(self, values: Tensor) -> Tensor:
        """A prompt-learning adapter puts its virtual tokens before each row."""
        return values[:, -self.model_inputs["input_ids"].shape[1] :].flatten(0, 1)


@dataclass(frozen=True)
class Collator:
    """The format of SFT: `input_ids`, `attention_mask` and `labels`. Other methods subclass it."""

    pad_token_id: int
    vision: VisionTower | None
    is_paired: bool = False  # TRL stacks all chosen rows before the rejected ones, and a `TokenBatch` alternates.

    required: ClassVar[tuple[str, ...]] = ("input_ids", "labels")  # the columns without which `uncollate` cannot work
    first_feature: ClassVar[str] = "input_ids"  # A row that has this column is tokenized.

    def features(self, example: Any, is_scored: bool) -> list[TokenizedRow]:
        """Return an example as the rows of TRL's tokenized dataset, with the reference's scores if it `is_scored`."""
        return [_row([tokens], input_ids=tokens.ids.tolist(), labels=_labels(tokens)) for tokens in example]

    def pad_features(self, rows: Sequence[Features]) -> Inputs:
        """Pad such rows. One with `seq_lengths` holds several sequences."""
        sequences, labels = [], []
        for row in rows:
            cuts = np.cumsum([] if row.get("seq_lengths") is None else row["seq_lengths"], dtype=int)[:-1]
            labels += np.split(np.asarray(row.get("labels", row["input_ids"])), cuts)
            parts = np.split(np.asarray(row["input_ids"]), cuts)
            sequences += [_sequence(row, index, [], ids) for index, ids in enumerate(parts)]
        return self._pad(sequences, with_labels=True) | {"labels": _pad(labels, IGNORE_INDEX)}

    def collate(self, batch: TokenBatch, examples: Sequence[Any]) -> Inputs:
        """Pad a micro-batch as TRL's default collator would."""
        return self._pad(batch.sequences, with_labels=True)

    def uncollate(self, inputs: Inputs) -> Unpadded:
        """Undo `collate`, for inputs that an override or a user's collator may have changed."""
        unpadded = self._unpad(_without(inputs, "labels"), inputs["labels"] != IGNORE_INDEX)
        # A collator may give a label that is not the next input token.
        batch = unpadded.batch
        batch.targets.copy_(inputs["labels"].flatten()[unpadded.token_indices[batch.logit_indices + 1]])
        return unpadded

    def _stacked(self, values: Sequence[Any]) -> list[Any]:
        return [*values[::2], *values[1::2]] if self.is_paired else list(values)

    def _pad(self, sequences: Sequence[TokenSequence], with_labels: bool = False) -> Inputs:
        sequences = self._stacked(sequences)
        inputs = {"input_ids": _pad([tokens.ids for tokens in sequences], self.pad_token_id)}
        inputs["attention_mask"] = _pad([np.ones(len(tokens)) for tokens in sequences])
        if with_labels:
            inputs["labels"] = _pad(list(map(_labels, sequences)), IGNORE_INDEX)
        else:
            inputs["completion_mask"] = _pad([tokens.loss_mask for tokens in sequences])
        return inputs | self._image_inputs(inputs["input_ids"], sequences)

    def _image_inputs(self, input_ids: Tensor, sequences: Sequence[TokenSequence]) -> dict[str, Tensor]:
        images = [span.image for tokens in sequences for span in tokens.images]
        return {} if self.vision is None else self.vision.padded_inputs(input_ids, images)

    def _unpad(self, model_inputs: Inputs, loss_mask: Tensor) -> Unpadded:
        input_ids = model_inputs["input_ids"]
        order = torch.arange(len(input_ids), device=input_ids.device)
        order = order.view(2, -1).T.flatten() if self.is_paired else order
        is_token = model_inputs.get("attention_mask", torch.ones_like(input_ids)).bool()[order]
        rows = zip(input_ids[order].cpu(), loss_mask[order].cpu(), is_token.cpu(), strict=True)
        sequences = [TokenSequence.of(ids[kept].numpy(), mask[kept].numpy()) for ids, mask, kept in rows]
        indices = torch.arange(input_ids.numel(), device=input_ids.device).view_as(input_ids)[order][is_token]
        return Unpadded(model_inputs, TokenBatch.of(sequences, input_ids.device, share=False), order, indices)


class DPOCollator(Collator):
    """The format of DPO: `input_ids`, `attention_mask` and `completion_mask`, with all chosen rows first."""

    required, first_feature = ("input_ids", "completion_mask"), "prompt_ids"

    def features(self, example: Pair, is_scored: bool) -> list[TokenizedRow]:
        (first, chosen), (second, rejected) = map(_split, example.sequences)
        prompt = max(first, second, key=len)  # keep_end may have cut the prompt by different amounts.
        reference = dict(zip(_PAIR_LOGPS, example.reference.sum(1).tolist(), strict=True)) if is_scored else {}
        return [_row(example.sequences, prompt_ids=prompt, chosen_ids=chosen, rejected_ids=rejected, **reference)]

    def pad_features(self, rows: Sequence[Features]) -> Inputs:
        sequences = [_sequence(row, at, row["prompt_ids"], row[f"{side}_ids"]) for row in rows for at, side in _SIDES]
        return self._pad(sequences) | _stack(rows, *_PAIR_LOGPS)

    def collate(self, batch: TokenBatch, examples: Sequence[Pair]) -> Inputs:
        inputs = self._pad(batch.sequences)
        if "ref_logps" in batch.extras:
            inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = batch.extras["ref_logps"].sum(1).view(-1, 2).T
        return inputs

    def uncollate(self, inputs: Inputs) -> Unpadded:
        model_inputs = _without(inputs, "completion_mask", "ref_")
        unpadded = self._unpad(model_inputs, inputs["completion_mask"].bool())
        if "ref_chosen_logps" in inputs:
            logps = torch.stack([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]], dim=1).flatten()
            unpadded.batch.extras["ref_logps"] = _whole_and_rest(logps)
        return unpadded


class KTOCollator(Collator):
    """The format of KTO: DPO's columns, the same with `KL_` for the mismatched completions, and `label`."""

    required, first_feature = ("input_ids", "completion_mask", "label"), "prompt_ids"

    def features(self, example: Pair, is_scored: bool) -> list[TokenizedRow]:
        (prompt, completion), (_, mismatched) = map(_split, example.sequences)
        columns = {"prompt_ids": prompt, "completion_ids": completion, "KL_completion_ids": mismatched}
        reference = {"ref_logps": float(example.reference[0].sum())} if is_scored else {}
        return [_row(example.sequences, **columns, **reference, label=bool(example.value))]

    def pad_features(self, rows: Sequence[Features]) -> Inputs:
        inputs = _stack(rows, "ref_logps") | {"label": torch.tensor([bool(row["label"]) for row in rows])}
        for index, prefix in enumerate(("", "KL_") if "KL_completion_ids" in rows[0] else ("",)):
            sequences = [_sequence(row, index, row["prompt_ids"], row[f"{prefix}completion_ids"]) for row in rows]
            inputs |= {prefix + name: values for name, values in self._pad(sequences).items()}
        return inputs

    def collate(self, batch: TokenBatch, examples: Sequence[Pair]) -> Inputs:
        mismatched = self._pad([example.sequences[1] for example in examples])
        inputs = self._pad(batch.sequences) | {f"KL_{name}": values for name, values in mismatched.items()}
        if "ref_logps" in batch.extras:
            inputs["ref_logps"] = batch.extras["ref_logps"].sum(1)
        return inputs | {"label": batch.extras["label"]}

    def uncollate(self, inputs: Inputs) -> Unpadded:
        model_inputs = _without(inputs, "completion_mask", "label", "ref_", "KL_")
        unpadded = self._unpad(model_inputs, inputs["completion_mask"].bool())
        unpadded.batch.extras["label"] = torch.as_tensor(inputs["label"], device=inputs["input_ids"].device).bool()
        if "ref_logps" in inputs:
            unpadded.batch.extras["ref_logps"] = _whole_and_rest(inputs["ref_logps"])
        return unpadded


class RewardCollator(Collator):
    """The format of reward modeling: `input_ids`, `attention_mask` and `margin`, with all chosen rows first."""

    required, first_feature = ("input_ids", "attention_mask"), "chosen_ids"

    def features(self, example: Pair, is_scored: bool) -> list[TokenizedRow]:
        chosen, rejected = example.sequences
        ids = {"chosen_ids": chosen.ids.tolist(), "rejected_ids": rejected.ids.tolist()}
        return [_row(example.sequences, **ids, margin=example.value)]

    def pad_features(self, rows: Sequence[Features]) -> Inputs:
        inputs = self._pad([_sequence(row, at, [], row[f"{side}_ids"]) for row in rows for at, side in _SIDES])
        return _without(inputs, "completion_mask") | _stack(rows, "margin")

    def collate(self, batch: TokenBatch, examples: Sequence[Pair]) -> Inputs:
        return _without(self._pad(batch.sequences), "completion_mask") | {"margin": batch.extras["margin"]}

    def uncollate(self, inputs: Inputs) -> Unpadded:
        unpadded = self._unpad(_without(inputs, "margin"), inputs["attention_mask"].bool())
        unpadded.batch.extras["margin"] = torch.as_tensor(inputs.get("margin", 0.0))
        return unpadded


class ORPOCollator(Collator):
    """The format of ORPO: SFT's columns, with the prefixes `chosen_` and `rejected_`."""

    required = tuple(f"{side}_{name}" for side in ("chosen", "rejected") for name in _SFT_COLUMNS)
    first_feature = "chosen_input_ids"

    def features(self, example: Pair, is_scored: bool) -> list[TokenizedRow]:
        prompt = _split(example.sequences[0])[0]
        row = {"prompt_input_ids": prompt, "prompt_attention_mask": [1] * len(prompt)}
        for side, tokens in zip(("chosen", "rejected"), example.sequences, strict=True):
            row[f"{side}_input_ids"], row[f"{side}_attention_mask"] = tokens.ids.tolist(), [1] * len(tokens)
            row[f"{side}_labels"] = _labels(tokens)
        return [_row(example.sequences, **row)]

    def pad_features(self, rows: Sequence[Features]) -> Inputs:
        def sequence(row: Features, index: int, side: str) -> TokenSequence:
            tokens = _sequence(row, index, [], row[f"{side}_input_ids"])
            return TokenSequence.of(tokens.ids, np.asarray(row[f"{side}_labels"]) != IGNORE_INDEX, tokens.images)

        return self._pad_sides([sequence(row, *side) for row in rows for side in _SIDES])

    def collate(self, batch: TokenBatch, examples: Sequence[Pair]) -> Inputs:
        return self._pad_sides([tokens for example in examples for tokens in example.sequences])

    def _pad_sides(self, sequences: Sequence[TokenSequence]) -> Inputs:
        inputs = self._pad(sequences, with_labels=True)
        for name in _SFT_COLUMNS:
            inputs[f"chosen_{name}"], inputs[f"rejected_{name}"] = inputs.pop(name).chunk(2)
        return inputs

    def uncollate(self, inputs: Inputs) -> Unpadded:
        def stacked(name: str, value: int) -> Tensor:
            return pad_sequence([*inputs[f"chosen_{name}"], *inputs[f"rejected_{name}"]], True, value)

        model_inputs = _without(inputs, "chosen", "rejected", "prompt")
        model_inputs["input_ids"] = stacked("input_ids", self.pad_token_id)
        model_inputs["attention_mask"] = stacked("attention_mask", 0)
        is_answer = stacked("labels", IGNORE_INDEX) != IGNORE_INDEX
        loss_mask = is_answer.clone()
        loss_mask[: len(loss_mask) // 2] = True  # The likelihood covers the chosen row's prompt too.
        unpadded = self._unpad(model_inputs, loss_mask)
        targets = unpadded.token_indices[unpadded.batch.logit_indices + 1]
        unpadded.batch.extras["is_answer"] = is_answer.flatten()[targets].float()
        return unpadded


class CompletionCollator(Collator):
    """The format of the online methods: prompts padded on the left, and completions on the right."""

    required = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")

    def collate(self, batch: TokenBatch, examples: Sequence[object]) -> Inputs:
        sequences = self._stacked(batch.sequences)
        prompts, completions = zip(*map(_split, sequences), strict=True)
        inputs = {
            "prompt_ids": _pad(prompts, self.pad_token_id, "left"),
            "prompt_mask": _pad([np.ones(len(ids)) for ids in prompts], 0, "left"),
            "completion_ids": _pad(completions, self.pad_token_id),
            "completion_mask": _pad([np.ones(len(ids)) for ids in completions]),
        }
        is_trained = _pad([each.loss_mask[len(prompt) :] for each, prompt in zip(sequences, prompts, strict=True)])
        if not torch.equal(is_trained, inputs["completion_mask"]):
            inputs["tool_mask"] = is_trained | (1 - inputs["completion_mask"])  # TRL pads it with ones.
        for name in batch.extras.keys() & _PER_TOKEN:
            values = torch.cat(self._stacked(batch.extras[name].split(batch.lengths.tolist())))
            inputs[name] = values.new_zeros(*is_trained.shape, *values.shape[1:])
            inputs[name][is_trained.to(values.device).bool()] = values
        inputs |= {name: batch.extras[name] for name in batch.extras.keys() & {"advantages", "num_items_in_batch"}}
        if "old_per_token_logps" in inputs:
            inputs["old_logps"] = inputs["old_per_token_logps"].sum(1)  # RLOO's form
        input_ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        return inputs | self._image_inputs(input_ids, sequences)

    def uncollate(self, inputs: Inputs) -> Unpadded:
        prompt_mask, completion_mask = inputs["prompt_mask"].bool(), inputs["completion_mask"].bool()
        # A token that an override masked out of the loss is still context for the later ones.
        is_completion = completion_mask.flip(1).cumsum(1).flip(1) > 0
        completion_mask = completion_mask & inputs.get("tool_mask", completion_mask).bool()
        columns = {name: values for name, values in inputs.items() if name.endswith("token_type_ids")}
        columns["input_ids"] = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        columns["attention_mask"] = torch.cat([prompt_mask, is_completion], dim=1).long()
        columns["loss_mask"] = torch.cat([torch.zeros_like(prompt_mask), completion_mask], dim=1)
        # Move all padding to the right, where it changes neither absolute positions nor a recurrent state.
        order = columns["attention_mask"].argsort(dim=1, descending=True, stable=True)
        columns = {name: values.gather(1, order) for name, values in columns.items()}
        model_inputs = _without(
            inputs, "prompt_", "completion_", "advantages", "num_items", "entropy_", "tool_", *_SCORERS
        )
        unpadded = self._unpad(model_inputs | _without(columns, "loss_mask"), columns["loss_mask"])
        extras, rows = unpadded.batch.extras, unpadded.row_order
        extras |= {name: inputs[name][rows][completion_mask[rows]] for name in inputs.keys() & _PER_TOKEN}
        if "advantages" in inputs:
            advantages = inputs["advantages"].squeeze(-1) if inputs["advantages"].ndim > 1 else inputs["advantages"]
            if advantages.ndim > 1:
                raise InputError("burnish takes one advantage for every completion, not one for every token.")
            extras["advantages"] = advantages
        return unpadded


def _pad(rows: Sequence[ArrayLike], value: int = 0, side: Literal["left", "right"] = "right") -> Tensor:
    return pad_sequence([torch.from_numpy(np.array(row, np.int64)) for row in rows], True, value, side)


def _labels(tokens: TokenSequence) -> list[int]:
    return np.where(tokens.loss_mask, tokens.ids, IGNORE_INDEX).tolist()


def _split(tokens: TokenSequence) -> tuple[list[int], list[int]]:
    """Return the prompt and the completion."""
    start = int(tokens.loss_mask.argmax()) if tokens.loss_mask.any() else len(tokens)
    return tokens.ids[:start].tolist(), tokens.ids[start:].tolist()


def _row(sequences: Sequence[TokenSequence], **features: object) -> TokenizedRow:
    return TokenizedRow(sequences[0].columns or {}, features, sequences)


def _sequence(row: Features, index: int, prompt: Ids, completion: Ids) -> TokenSequence:
    """Return sequence number `index` of a row. No column holds its images, so they come from a `TokenizedRow`."""
    images = row.sequences[index].images if isinstance(row, TokenizedRow) and row.sequences else ()
    return TokenSequence.from_ids(np.concatenate([prompt, completion]), len(prompt), images)


def _stack(rows: Sequence[Features], *names: str) -> Inputs:
    return {name: torch.tensor([float(row[name]) for row in rows]) for name in names if name in rows[0]}


def _without(inputs: Inputs, *prefixes: str) -> Inputs:
    return {name: value for name, value in inputs.items() if not name.startswith(prefixes)}


def _whole_and_rest(logps: Tensor) -> Tensor:
    """Return log-probabilities [sequences] in the form of `ReferenceTrainer`, as [sequences, 2]."""
    return torch.stack([logps.round(), logps - logps.round()], dim=1)
