"""What SFT does under `skip_prepare_dataset`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from burnish.config import SFTConfig
from burnish.data.loading import LoadedDataset
from burnish.data.sft import SFTExample
from burnish.data.unprepared import SAMPLED_ROWS, UnpreparedPreprocessor, UnreadRow, has_transform, load_unread
from burnish.kernels.lm_head import TokenScores
from burnish.trainers.answers import AnswersMixin
from burnish.trainers.base import Dataset
from burnish.training.loaders import Collated
from burnish.utils import InputError, logger
from burnish.utils.terms import Round, Step

_COLUMNS = ("input_ids", "labels")


class UnpreparedMixin(AnswersMixin[SFTConfig, SFTExample, TokenScores]):
    """Lets SFT train on rows as they are, under `skip_prepare_dataset`.

    With a collator or a transform, examples are `UnreadRow`s, which become batches or sequences at their step.
    """

    def setup_data(self) -> None:
        if self.args.skips_preparation:
            vars(self)["preprocessor_class"] = UnpreparedPreprocessor
            unused = {"packing": self.args.packing, **self._preprocessor_options}
            for name in filter(unused.get, unused):
                logger.warning(f"{name} has no effect under skip_prepare_dataset, as in TRL.")
            self._preprocessor_options = {}
        for name in (self.args.dataset_kwargs or {}).keys() - {"skip_prepare_dataset"}:
            logger.warning(f"In dataset_kwargs, {name!r} has no effect, as in TRL.")
        super().setup_data()

    def iter_steps(self, examples: Sequence[Any], round: Round) -> Iterator[Step[Any]]:
        if isinstance(examples[0], UnreadRow) and self._data_collator is None:
            examples = self._tokenize(examples)
        elif isinstance(examples[0], UnreadRow):
            parts = self._padded.local_parts(len(examples), round)
            examples = [Collated(self._collate_unread(examples[part]), is_dummy) for part, is_dummy in parts]
        return super().iter_steps(examples, round)

    def _load_examples(self, dataset: Dataset, role: str, training: bool) -> LoadedDataset:
        if training and has_transform(dataset) and not self.args.skips_preparation:
            logger.warning(f"{role}'s transform runs only once. To run it at every step, set skip_prepare_dataset.")
        if not (self.args.skips_preparation and (self._data_collator is not None or has_transform(dataset))):
            return super()._load_examples(dataset, role, training)
        loaded = load_unread(dataset, role, self.args, training, training and self._reads_lazily)
        sample = loaded.items[:SAMPLED_ROWS]
        if self._data_collator is None:
            longest = max(len(tokens) for example in self._tokenize(sample) for tokens in example)
        else:
            longest = self._collate_unread(sample)["input_ids"].shape[-1]
        loaded.stats.longest = loaded.stats.largest = longest
        return loaded

    def _rows_for_loader(self, example: SFTExample | UnreadRow) -> object:
        if isinstance(example, UnreadRow):
            return example.read(bool(self.args.remove_unused_columns))
        return super()._rows_for_loader(example)

    def _tokenize(self, examples: Sequence[UnreadRow]) -> list[SFTExample]:
        assert isinstance(self.preprocessor, UnpreparedPreprocessor)
        if not (tokenized := self.preprocessor.tokenize(examples)):
            raise InputError(f"{examples[0].role}: row {examples[0].index + 1} and its batch have no token to train.")
        return tokenized

    def _collate_unread(self, examples: Sequence[UnreadRow]) -> Mapping[str, Any]:
        assert self._data_collator is not None
        inputs = self._data_collator([example.read(bool(self.args.remove_unused_columns)) for example in examples])
        if not isinstance(inputs, Mapping) or not all(hasattr(inputs.get(name), "ndim") for name in _COLUMNS):
            raise InputError("Under skip_prepare_dataset, data_collator must return tensors as input_ids and labels.")
        return inputs
