"""The preprocessor of `burnish eval`, which finds in a row of any layout what can be scored and what can be asked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from burnish.config.inference import EvalConfig
from burnish.config.sft import SFTConfig
from burnish.data.batching import Task
from burnish.data.messages import Text, get_text, split_last_answer, without_images
from burnish.data.preference import DPOPreprocessor, RewardPreprocessor, is_undesirable, prompt_and_answers
from burnish.data.preprocessor import Preprocessor
from burnish.data.prompts import Prompt, PromptPreprocessor
from burnish.data.rows import BadRowError, DroppedRow, Row
from burnish.data.sequence import TokenSequence
from burnish.data.sft import SFTPreprocessor
from burnish.data.stats import DatasetStats
from burnish.data.tokenization import ProcessingClass

WITHOUT_LOSS = "left out of the loss"


@dataclass(frozen=True)
class EvalExample:
    """What can be scored and what can be asked in one row."""

    row: Row
    references: Sequence[TokenSequence] = ()  # Their trained tokens are the reference answer. A pair's is the chosen.
    pair: Sequence[TokenSequence] = ()
    prompt: Prompt | None = None
    texts: dict[str, Text] = field(default_factory=dict)  # what a report shows of the row

    @property
    def scored_ids(self) -> list[int]:
        """The tokens that the loss covers."""
        return [token for sequence in self.references for token in sequence.ids[sequence.loss_mask].tolist()]


class EvalPreprocessor(Preprocessor[EvalExample]):
    """Finds the reference answer, the pair and the prompt of a row in any format.

    Without `prompts`, no answers are sampled. `needs_prompts` refuses a row from which none could be.
    """

    def __init__(
        self, processing_class: ProcessingClass, args: EvalConfig, prompts: PromptPreprocessor | None,
        needs_prompts: bool = False, is_reward_model: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(processing_class, args)
        self._prompts, self._needs_prompts, self._is_reward_model = prompts, needs_prompts, is_reward_model
        own = SFTConfig(columns=args.columns, dataset_text_field=args.dataset_text_field, max_length=args.max_length)
        self._texts = SFTPreprocessor(processing_class, own)
        self._chats = SFTPreprocessor(processing_class, replace(own, assistant_only_loss=True))
        self._pairs = (RewardPreprocessor if is_reward_model else DPOPreprocessor)(processing_class, own)
        for part in (self._texts, self._chats, self._pairs):  # These have the template's options.
            part.text, part.masks = self.text, self.masks

    def encode(self, row: Row, stats: DatasetStats, training: bool) -> Task[EvalExample]:
        counts, example = DatasetStats(stats.name), EvalExample(row, texts=find_texts(row, self._text_field))
        lost = ""
        if self._is_reward_model or "chosen" in example.texts:
            pair = (yield from self._pairs.encode(row, counts, False)).sequences
            example = replace(example, references=() if self._is_reward_model else pair[:1], pair=pair)
        elif is_undesirable(row):
            stats.notes["labeled undesirable, and so without a reference answer"] += 1
        elif "reference" in example.texts or not (example.texts or self._needs_prompts):
            is_chat = not (
                "input_ids" in row or "completion" in row or isinstance(example.texts.get("reference", ""), str)
            )
            try:
                references = yield from (self._chats if is_chat else self._texts).encode(row, counts, False)
                example = replace(example, references=references)
            except DroppedRow as reason:
                lost = f"{WITHOUT_LOSS} ({reason})" if example.texts.get("reference") else ""
        if self._prompts is not None and (self._needs_prompts or example.texts.get("prompt")):
            prompt = yield from self._prompts.encode(as_question(row, example.texts), DatasetStats(""), False)
            example = replace(example, prompt=prompt)
        if not (lengths := list(map(len, self.sequences(example).values()))):
            raise DroppedRow(lost or "with nothing to score")
        stats.record_kept(lengths, batch_tokens=counts.largest)
        stats.notes["truncated"] += counts.notes["truncated"]
        stats.notes[lost] += bool(lost)
        return example

    def sequences(self, example: EvalExample) -> dict[str, TokenSequence]:
        scored = {f"text {index + 1}": each for index, each in enumerate(example.pair or example.references)}
        return scored | ({} if example.prompt is None else {"prompt": example.prompt.sequence})


def find_texts(row: Row, text_field: str) -> dict[str, Text]:
    """Return the row's prompt, and its reference answer or its pair, as far as it has them."""
    if "chosen" in row:
        return dict(zip(("prompt", "chosen", "rejected"), prompt_and_answers(row), strict=True))
    if "input_ids" in row:
        return {"reference": "(token ids)"}
    texts = {"prompt": get_text(row, "prompt")} if "prompt" in row else {}
    if texts and "completion" in row:
        return texts | {"reference": get_text(row, "completion")}
    if (column := "messages" if "messages" in row else text_field) not in row:
        return texts
    whole = get_text(row, column)
    if isinstance(whole, str) and column == "messages":
        raise BadRowError("'messages' must be a list of messages, not text")
    if isinstance(whole, str) or column != "messages":
        return texts | {"reference": whole}
    prompt, reference = split_last_answer(whole)
    return {"prompt": prompt, "reference": reference} | texts


def as_question(row: Row, texts: dict[str, Text]) -> Row:
    """Return the row as rewards get it. Without a `solution`, which most of them read, its reference is that."""
    values = {"prompt": texts.get("prompt")} if "chosen" in row else {}
    if "solution" not in row and (reference := texts.get("reference")) and not is_undesirable(row):
        answer = without_images(reference)[-1]
        values["solution"] = reference if isinstance(answer, str) else answer.get("content")
    return replace(row, values={**row.values, **values})
