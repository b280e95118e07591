"""The token columns that TRL adds to a dataset's rows, and the default `data_collator`, which pads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

from burnish.data.arrow import make_arrow_row
from burnish.data.loading import LoadedDataset
from burnish.data.preference import Pair
from burnish.data.preprocessor import Preprocessor
from burnish.data.rows import TokenizedRow
from burnish.data.sequence import TokenSequence
from burnish.data.sft import IGNORE_INDEX
from burnish.data.stats import DatasetStats
from burnish.trainers.collators import Collator, DPOCollator, Inputs
from burnish.utils import InputError

Values = Mapping[str, Any]


@dataclass(frozen=True)
class TokenColumns:
    """Adds the columns to a row. `loaded` has what only a run's examples know, such as the reference's scores."""

    preprocessor: Preprocessor[Any]
    collator: Collator
    loaded: LoadedDataset | None = None

    def __call__(self, row: Values, entry: Any) -> TokenizedRow:
        if isinstance(entry, Pair):
            return self._of_pair(row, entry, self.collator)
        if isinstance(entry[0], TokenSequence):
            return self._of_sequences(row, entry)
        sequences = [tokens.truncate(self.preprocessor.args.max_length) for tokens, _ in entry]  # KTO's, with labels
        if len(sequences) == 2:
            return self._of_pair(row, Pair(sequences), DPOCollator(0, None))
        return self._of_pair(row, Pair(sequences * 2, entry[0][1]), self.collator, is_matched=False)

    def _of_sequences(self, row: Values, sequences: Sequence[TokenSequence]) -> TokenizedRow:
        parts = self.collator.features(sequences, False)
        tokens = {name: [value for part in parts for value in part[name]] for name in ("input_ids", "labels")}
        if _labels_first_token(row, sequences[0]):
            tokens["labels"][0] = tokens["input_ids"][0]
        if len(sequences) > 1 or self.preprocessor.args.packing:
            tokens["seq_lengths"] = list(map(len, sequences))
        return TokenizedRow(row, tokens, sequences)

    def _of_pair(self, row: Values, pair: Pair, collator: Collator, is_matched: bool = True) -> TokenizedRow:
        is_scored = getattr(self.preprocessor.args, "precompute_ref_log_probs", False)
        found = self._find(pair) if (is_scored or not is_matched) and collator is self.collator else None
        (features,) = collator.features(found or pair, is_scored and found is not None)
        tokens = {name: features[name] for name in features.token_columns if name != "margin"}
        if not (is_matched or found):
            del tokens["KL_completion_ids"]
        return TokenizedRow(row, tokens, (found or pair).sequences)

    def _find(self, pair: Pair) -> Pair | None:
        examples, index = self._places.get(self._key(pair), ((), None))
        return None if index is None else examples[index]

    def _key(self, pair: Pair) -> int:
        own = pair.sequences if self.collator.is_paired else pair.sequences[:1]
        return hash((pair.value, *((tokens.ids.tobytes(), tokens.num_loss_tokens) for tokens in own)))

    @cached_property
    def _places(self) -> dict[int, tuple[Sequence[Pair], int]]:
        sets = () if self.loaded is None else (self.loaded.items, self.loaded.held_out or ())
        return {self._key(pair): (examples, index) for examples in sets for index, pair in enumerate(examples)}


@dataclass(frozen=True)
class DefaultCollator:
    """The `data_collator` of a trainer that was given none. It is there for scripts, since a run packs its rows."""

    collator: Collator
    preprocessor: Preprocessor[Any] | None = None  # for raw rows

    def __reduce__(self) -> tuple[object, ...]:
        """A preprocessor cannot be pickled for a data loader's worker."""
        return DefaultCollator, (self.collator,)

    def __call__(self, features: Sequence[Values]) -> Inputs:
        collator = self.collator
        rows = chain.from_iterable([row] if collator.first_feature in row else self._tokenize(row) for row in features)
        try:
            return collator.pad_features(list(rows))
        except KeyError as error:
            raise InputError(f"data_collator needs the column {error}, which a row lacks.") from None

    def _tokenize(self, row: Values) -> list[Values]:
        if self.preprocessor is None:
            return [row]
        entries = self.preprocessor.entries([make_arrow_row(row, "data_collator", None)], DatasetStats(""), False)
        return [TokenColumns(self.preprocessor, self.collator)(row, entry) for entry in entries]


def _collate_own_columns(rows: Sequence[Values], **_: object) -> object:
    """Token columns differ in length, so torch's default collator stacks the rows as they were given."""
    return default_collate([row.as_given() if isinstance(row, TokenizedRow) else row for row in rows])


default_collate_fn_map[TokenizedRow] = _collate_own_columns  # torch documents this as the way to add a type.


def _labels_first_token(row: Values, tokens: TokenSequence) -> bool:
    """Nothing predicts the first token, so its mask is not kept. TRL's labels have it unless it is masked."""
    if row.get("input_ids") is None:
        return bool(tokens.loss_mask[1:].all()) and "prompt" not in row
    blanks = {"labels": IGNORE_INDEX, "completion_mask": 0, "assistant_masks": 0}
    return all(row[name][0] != blank for name, blank in blanks.items() if row.get(name) is not None)
