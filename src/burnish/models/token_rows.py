"""Finding the tokens of a run's data that the model has no row for, or a row that it never learned."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from burnish.data.preprocessor import Preprocessor
from burnish.distributed import TensorShard, to_local
from burnish.models.adapters import token_layers
from burnish.models.parts import Model, embedding_rows
from burnish.models.placement import can_cast
from burnish.utils import InputError, logger, plural

_MAX_SAMPLED_EXAMPLES = 20_000
_CHUNK_ROWS = 4096
# As a share of the rows' mean length. The end token is 0.015 from its twin in SmolLM2-135M, and 0.145 once tuned.
_TWIN_DISTANCE = 0.05


@dataclass(frozen=True)
class TokenUsage:
    """Answers which tokens a run's examples hold."""

    preprocessor: Preprocessor | None = None
    train_sets: Sequence[Sequence[object]] = ()
    eval_sets: Sequence[Sequence[object]] = ()
    is_partial: bool = False  # These are a stream's first examples, so any new token may yet come.

    def first_without_row(self, model: Model, tokenizer: Tokenizer) -> int | None:
        """Return a token of the examples that the embeddings are too small for, if there is one."""
        rows = embedding_rows(model)
        datasets = (*self.train_sets, *self.eval_sets) if len(tokenizer) > rows else ()
        largest = (int(ids.max(initial=0)) for examples in datasets for ids in self._ids(examples, 1))
        return next((token for token in largest if token >= rows), None)

    def check_fits(self, model: Model, tokenizer: Tokenizer) -> None:
        """Refuse examples with a token that the embeddings are too small for."""
        if (token := self.first_without_row(model, tokenizer)) is not None:
            problem = f"The data holds {_names(tokenizer, [token])}, for which the model has no embedding"
            raise InputError(f"{problem}. Call resize_token_embeddings on the base, or give the data to a new trainer.")

    def trained_among(self, tokens: Collection[int]) -> list[int]:
        """Return those of `tokens` that occur in an evenly spaced sample of the training examples."""
        if not tokens:
            return []
        seen = np.zeros(max(tokens) + 2, dtype=bool)
        for examples in self.train_sets:
            for ids in self._ids(examples, len(examples) // _MAX_SAMPLED_EXAMPLES + 1):
                seen.put(ids, True, mode="clip")
        return sorted(token for token in tokens if seen[token])

    def _ids(self, examples: Sequence[object], step: int) -> Iterator[np.ndarray]:
        assert self.preprocessor is not None
        for index in range(0, len(examples), step):
            yield from (sequence.ids for sequence in self.preprocessor.sequences(examples[index]).values())


def unlearned_tokens(model: Model, tokenizer: Tokenizer, usage: TokenUsage, new_tokens: Collection[int]) -> list[int]:
    """Return the added tokens in the training data whose rows are new, or were never learned.

    Tokens that pretraining never saw all get the same updates, so their rows end as twins of each other, or of zero.
    """
    rows = embedding_rows(model)
    added = [token for token in tokenizer.added_tokens_decoder if token < rows]
    used = usage.trained_among(added)
    return sorted(set(added if usage.is_partial else used).intersection(new_tokens).union(twin_tokens(model, used)))


def twin_tokens(model: Model, tokens: list[int]) -> list[int]:
    """Return those of `tokens` whose rows were never learned. With a sharded model, all ranks call this together."""
    weights = [layer.weight for layer in token_layers(model)] if tokens else []
    twins: set[int] = set()
    for weight in {to_local(weight).data_ptr(): weight for weight in weights}.values():
        if can_cast(weight) and len(weight) == len(weights[0]):
            table = TensorShard(to_local(weight), weight).full_tensor()
            twins.update(token for token, is_twin in zip(tokens, _has_twin(table, tokens), strict=True) if is_twin)
    return sorted(twins)


def report_unlearned(model: Model, tokenizer: Tokenizer, tokens: list[int]) -> None:
    """Say whether an adapter trains the rows of these tokens. Only the head's decide whether they can be written."""
    layer = token_layers(model)[-1]
    rows = getattr(getattr(layer, "token_adapter", None), "token_indices", None)
    if rows is not None:
        frozen = [token for token in tokens if not any(token in indices for indices in rows.values())]
    else:
        frozen = [] if any(weight.requires_grad for weight in layer.parameters()) else tokens
    if frozen:
        problem = f"The base never learned {_names(tokenizer, frozen)}, and the adapter leaves those rows frozen"
        advice = f"Set trainable_token_indices={frozen}, or put the embeddings and the head in modules_to_save."
        logger.warning(f"{problem}. {advice}")
    elif tokens:
        logger.info(f"The base never learned {_names(tokenizer, tokens)}, so those rows are trained too.")


@torch.no_grad()
def _has_twin(table: Tensor, tokens: list[int]) -> list[bool]:
    """Return for each token whether its row is almost another row, the mean row or zero."""
    rows = table[tokens].float()
    total, lengths = torch.zeros_like(rows[0]), rows.new_zeros(())
    nearest = rows.norm(dim=1)
    own = torch.tensor(tokens, device=table.device)[:, None]
    for start in range(0, len(table), _CHUNK_ROWS):
        chunk = table[start : start + _CHUNK_ROWS].float()
        is_own = own == torch.arange(start, start + len(chunk), device=table.device)
        nearest = nearest.minimum(torch.cdist(rows, chunk).masked_fill(is_own, torch.inf).amin(1))
        total, lengths = total + chunk.sum(0), lengths + chunk.norm(dim=1).sum()
    nearest = nearest.minimum((rows - total / len(table)).norm(dim=1))
    return (nearest < _TWIN_DISTANCE * lengths / len(table)).tolist()


def _names(tokenizer: Tokenizer, tokens: list[int]) -> str:
    shown = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(tokens[:8])))
    return shown + (f" and {plural(len(tokens) - 8, 'other token')}" if len(tokens) > 8 else "")
