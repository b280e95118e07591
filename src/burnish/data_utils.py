"""TRL's helpers for rows and datasets, with its results. The trainers need none of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from burnish.data.chat import shared_length
from burnish.data.messages import Chat
from burnish.data.packing import best_fit
from burnish.data.tokenization import ProcessingClass

Example = dict[str, Any]
Batch = dict[str, list[Any]]
Tools = list[dict[str, object] | Callable[..., object]] | None
AnyDataset = TypeVar("AnyDataset", Dataset, DatasetDict, IterableDataset, IterableDatasetDict)
_ANSWERS = ("chosen", "rejected", "completion")
_CHAT_COLUMNS = ("prompt", *_ANSWERS, "messages")
_LAYOUTS = ("messages", "prompt", "prompt completion", "prompt completion label")
_PAIR_LAYOUTS = ("prompt chosen rejected", "chosen rejected")
_PACKING_STRATEGIES = ("bfd", "bfd_split", "wrapped")


def is_conversational(example: Mapping[str, object]) -> bool:
    """Return whether a row holds a chat, rather than plain text."""
    return any(_starts_with(example.get(name), "role") for name in _CHAT_COLUMNS)


def is_conversational_from_value(example: Mapping[str, object]) -> bool:
    """Return whether a row holds ShareGPT's `conversations`, whose messages have `from` and `value`."""
    return _starts_with(example.get("conversations"), "from", "value")


def _starts_with(chat: object, *keys: str) -> bool:
    return isinstance(chat, list) and bool(chat) and isinstance(chat[0], dict) and chat[0].keys() >= set(keys)


def maybe_convert_to_chatml(example: Example) -> Example:
    """Rename ShareGPT's `conversations`, `from` and `value` in place. The roles stay as they are."""
    chats = (chat for name in (*_CHAT_COLUMNS, "conversations") if isinstance(chat := example.get(name), list))
    for message in chain.from_iterable(chats):
        for old, new in (("from", "role"), ("value", "content")):
            if isinstance(message, dict) and old in message:
                message[new] = message.pop(old)
    if "conversations" in example:
        example["messages"] = example.pop("conversations")
    return example


def apply_chat_template(
    example: Example, processing_class: ProcessingClass, tools: Tools = None, **template_kwargs: object
) -> Example:
    """Return a row's chats as strings, `messages` under the name `text`. Unlike a trainer, it checks for no loss."""
    columns = {name for name in (*_CHAT_COLUMNS, "label") if name in example}
    if not any(columns == set(layout.split()) for layout in _LAYOUTS + _PAIR_LAYOUTS):
        known = "; ".join(layout.replace(" ", ", ") for layout in _LAYOUTS + _PAIR_LAYOUTS)
        raise KeyError(f"The row has {', '.join(sorted(columns)) or 'no chat'}, but needs one of these: {known}.")
    options = {"tools": tools or None, "tokenize": False, **(example.get("chat_template_kwargs") or {})}

    def render(chat: Chat, **ending: bool) -> str:
        return processing_class.apply_chat_template(chat, **options, **template_kwargs, **ending)

    if "messages" in columns:
        return {"text": render(example["messages"])}
    texts = {name: render(example.get("prompt", []) + example[name]) for name in _ANSWERS if name in columns}
    if "prompt" not in columns:
        return texts
    if (role := example["prompt"][-1]["role"]) not in ("user", "tool", "assistant"):
        raise ValueError(f"A prompt must end with a user's, a tool's or the assistant's message, not with {role!r}.")
    continues = role == "assistant"
    prompt = render(example["prompt"], continue_final_message=continues, add_generation_prompt=not continues)
    start = min((shared_length(prompt, text) for text in texts.values()), default=len(prompt))
    label = {"label": example["label"]} if "label" in columns else {}
    return {"prompt": prompt[:start]} | {name: text[start:] for name, text in texts.items()} | label


def maybe_apply_chat_template(
    example: Example, processing_class: ProcessingClass, tools: Tools = None, **template_kwargs: object
) -> Example:
    """Render a row that holds a chat, and return any other as it is."""
    if not is_conversational(example):
        return example
    return apply_chat_template(example, processing_class, tools, **template_kwargs)


def prepare_multimodal_messages(messages: Chat, images: Sequence[object] | None = None) -> Chat:
    """Return messages whose contents are lists of parts, with `images` in their places or in the first question."""
    images = images or ()
    texts = (at for at, message in enumerate(messages) if message["role"] == "user" and _is_text(message))
    first_question, prepared, places = next(texts, None), [], []
    for index, message in enumerate(messages):
        if message["role"] not in ("system", "user", "assistant", "tool"):
            raise ValueError(f"A message's role must be system, user, assistant or tool, not {message['role']!r}.")
        parts = message.get("content")
        if _is_text(message):
            parts = [{"type": "image"}] * (len(images) if index == first_question else 0)
            parts.append({"type": "text", "text": message["content"]})
        prepared.append(message | {"content": list(map(dict, parts))} if parts else message)
        if parts and message["role"] != "tool":
            places += [part for part in prepared[-1]["content"] if part["type"] == "image" and "image" not in part]
    if len(places) != len(images):
        raise ValueError(f"The messages have places for {len(places)} images, but {len(images)} are given.")
    for part, image in zip(places, images, strict=True):
        part["image"] = image
    return prepared


def _is_text(message: Example) -> bool:
    return isinstance(message.get("content"), str)


def extract_prompt(example: Example) -> Example:
    """Split what `chosen` and `rejected` begin with off as the `prompt`. Each keeps at least its last item."""
    chosen, rejected = example["chosen"], example["rejected"]
    differences = (index for index, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1])
    if (start := next(differences, None)) is None:
        start = max(min(len(chosen), len(rejected)) - 1, 0)
    elif chosen[:start][-1:] == " ":  # Tokenizers join a space to the word after it.
        start -= 1
    return {"prompt": chosen[:start], "chosen": chosen[start:], "rejected": rejected[start:]}


def maybe_extract_prompt(example: Example) -> Example:
    """Extract the prompt of a pair, unless it has one of the same kind, text or chat, as its answers."""
    if not example.keys() >= {"chosen", "rejected"}:
        return example
    if "prompt" in example and _starts_with(example["prompt"], "role") == _starts_with(example["chosen"], "role"):
        return example
    return extract_prompt(example)


def unpair_preference_dataset(dataset: AnyDataset, **map_kwargs: object) -> AnyDataset:
    """Turn every pair into two rows with a `completion` and a `label`. In each batch, the chosen ones come first."""
    return dataset.map(_unpair, batched=True, remove_columns=get_dataset_column_names(dataset), **map_kwargs)


def maybe_unpair_preference_dataset(
    dataset: AnyDataset, num_proc: int | None = None, desc: str | None = None
) -> AnyDataset:
    """Unpair a dataset of pairs, and return any other as it is."""
    if not {"chosen", "rejected"} <= set(get_dataset_column_names(dataset)):
        return dataset
    options = {name: value for name, value in (("num_proc", num_proc), ("desc", desc)) if value is not None}
    return unpair_preference_dataset(dataset, **options)


def _unpair(batch: Batch) -> Batch:
    labels = [label for label in (True, False) for _ in batch["chosen"]]
    others = {name: 2 * values for name, values in batch.items() if name not in ("chosen", "rejected")}
    return {"completion": batch["chosen"] + batch["rejected"], "label": labels} | others


def get_dataset_column_names(dataset: AnyDataset) -> list[str]:
    """Return the columns of a dataset or of its first split. A stream that does not know them is read for one row."""
    split = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
    return list(split.column_names or next(iter(split)))


def pack_dataset(
    dataset: AnyDataset, seq_length: int, strategy: str = "bfd", map_kwargs: Mapping[str, object] | None = None
) -> AnyDataset:
    """Pack rows whose columns are equally long lists, within each batch of `map`. Best fit adds `seq_lengths`."""
    if strategy not in _PACKING_STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(_PACKING_STRATEGIES)}, not {strategy!r}.")
    if seq_length < 1:
        raise ValueError(f"seq_length must be at least 1, not {seq_length}.")
    if isinstance(dataset, Mapping):
        splits = {name: pack_dataset(split, seq_length, strategy, map_kwargs) for name, split in dataset.items()}
        return DatasetDict(splits) if isinstance(dataset, DatasetDict) else IterableDatasetDict(splits)
    options = {"fn_kwargs": {"size": seq_length, "strategy": strategy}, **(map_kwargs or {})}
    packed = dataset.with_format(None).map(_pack, batched=True, **options)
    if isinstance(dataset, IterableDataset):  # A stream has no public record of its format.
        return packed.with_format(dataset._formatting and dataset._formatting.format_type)
    form = dataset.format
    columns = form["columns"] + [name for name in packed.column_names if name not in dataset.column_names]
    return packed.with_format(form["type"], columns, form["output_all_columns"], **form["format_kwargs"])


def _pack(batch: Batch, size: int, strategy: str) -> Batch:
    if name := next((name for name, rows in batch.items() if not all(isinstance(row, list) for row in rows)), None):
        raise TypeError(f"Only lists can be packed, so remove the column {name!r}.")
    lengths, *others = (list(map(len, rows)) for rows in batch.values())
    if any(other != lengths for other in others):
        raise ValueError("All columns of a row must be equally long to be packed.")
    if strategy == "wrapped":
        joined = {name: _concatenate(rows) for name, rows in batch.items()}
        return {name: [ids[at : at + size] for at in range(0, len(ids), size)] for name, ids in joined.items()}
    stops = [min(length, size) if strategy == "bfd" else length for length in lengths]
    parts = [(row, start, min(start + size, stop)) for row, stop in enumerate(stops) for start in range(0, stop, size)]
    bins = [[parts[at] for at in held] for held in best_fit([stop - start for _, start, stop in parts], size, "idle")]
    packed = {
        name: [_concatenate(rows[row][start:stop] for row, start, stop in held) for held in bins]
        for name, rows in batch.items()
    }
    return packed | {"seq_lengths": [[stop - start for _, start, stop in held] for held in bins]}


def _concatenate(lists: Iterable[list[object]]) -> list[object]:
    return list(chain.from_iterable(lists))
