"""`burnish data`: statistics and examples of what a run would train on, from the run's own preprocessor."""

from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from burnish.data.loading import LoadedDataset
from burnish.data.preprocessor import Preprocessor
from burnish.data.sequence import TokenSequence
from burnish.models.tokenizer import eos_token_ids
from burnish.utils import plural


def summarize_datasets(preprocessor: Preprocessor, datasets: dict[str, LoadedDataset], num_rows: int) -> dict[str, Any]:
    """Return what `burnish data --json` prints. The first of `datasets` is the training set."""
    (_, train), *others = datasets.items()
    tokenizer, examples = preprocessor.text.tokenizer, train.items
    scan = _Scan(preprocessor, examples)
    eval_sets = {name: loaded.items for name, loaded in others}
    overlap = {}
    for name, rows in (eval_sets | ({"held out": train.held_out} if train.held_out else {})).items():
        other = _Scan(preprocessor, rows)
        also_trained = int(np.isin(other.row_hashes, scan.row_hashes).sum())
        same_prompt = int(np.isin(other.prompt_hashes[other.prompt_hashes != 0], scan.prompt_hashes).sum())
        overlap[name] = {"rows": len(rows), "also_trained": also_trained, "same_prompt": same_prompt}
    summary = {
        "rows": len(examples),
        "tokens": sum(scan.lengths),
        "trained_tokens": scan.counts["trained tokens"],
        "lengths": _histogram(np.array(scan.lengths)),
        "max_length": getattr(preprocessor.args, "max_length", None),
        "truncated_rows": train.stats.notes["truncated"],
        "truncated_tokens": train.stats.cut_tokens,
        "dropped": dict(train.stats.dropped),
        "bad_rows": train.stats.bad,
        "duplicates": len(examples) - len(np.unique(scan.row_hashes)),
        "overlap": overlap,
        "examples": [
            {name: list(_spans(sequence, tokenizer)) for name, sequence in preprocessor.sequences(example).items()}
            for example in examples[:num_rows]
        ],
    }
    told = [sentence for loaded in datasets.values() for sentence in loaded.stats.warning_sentences()]
    return summary | {"warnings": [*told, *_warnings(summary, scan.counts)]}


class _Scan:
    """One pass over the examples, which hashes them and counts signs of a wrong tokenizer or template."""

    def __init__(self, preprocessor: Preprocessor, examples: Sequence[object]) -> None:
        tokenizer = preprocessor.text.tokenizer
        eos_ids = set(eos_token_ids(None, tokenizer))
        unk_id = tokenizer.unk_token_id
        has_unk = unk_id not in (None, tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
        self.counts = Counter[str]()
        self.lengths: list[int] = []
        self.row_hashes, self.prompt_hashes = np.zeros((2, len(examples)), np.int64)
        for index, example in enumerate(examples):
            sequences = list(preprocessor.sequences(example).values())
            self.row_hashes[index] = _hash(sequences, None)
            if (prompt_length := int(sequences[0].loss_mask.argmax())) > 1:
                self.prompt_hashes[index] = _hash(sequences[:1], prompt_length)
            for sequence in sequences:
                self.lengths.append(len(sequence))
                trained = sequence.ids[sequence.loss_mask].tolist()
                self.counts["trained tokens"] += len(trained)
                self.counts["trained texts"] += bool(trained)
                self.counts["unfinished"] += bool(trained) and eos_ids.isdisjoint(trained[-4:])
                self.counts["no eos"] += bool(trained) and eos_ids.isdisjoint(trained)
                self.counts["unk"] += has_unk and bool((sequence.ids == unk_id).any())
                self.counts["double bos"] += sequence.ids[:2].tolist() == [tokenizer.bos_token_id] * 2


def _hash(sequences: Sequence[TokenSequence], stop: int | None) -> int:
    parts = (seq.ids[:stop].tobytes() + "".join(span.image.digest for span in seq.images).encode() for seq in sequences)
    return int.from_bytes(blake2b(b"|".join(parts), digest_size=8).digest(), signed=True)


def _histogram(lengths: np.ndarray) -> dict[str, object]:
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, 11).astype(int)).tolist()
    bins = [{"from": a, "to": b - 1, "count": int(((lengths >= a) & (lengths < b)).sum())} for a, b in pairwise(edges)]
    return {"min": edges[0], "median": int(np.median(lengths)), "max": edges[-1] - 1, "histogram": bins}


def _spans(sequence: TokenSequence, tokenizer: PreTrainedTokenizerBase) -> Iterator[dict[str, object]]:
    """Split a sequence into spans of trained tokens, of untrained tokens, and of one image."""
    labels = sequence.loss_mask.astype(int)  # 0 is untrained, 1 is trained, and 2 + i is image i.
    for label, (start, stop, _) in enumerate(sequence.images, start=2):
        labels[start:stop] = label
    for label, pairs in groupby(zip(labels.tolist(), sequence.ids.tolist(), strict=True), key=lambda pair: pair[0]):
        ids = [token for _, token in pairs]
        if label < 2:
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        else:
            text = f"<image of {' x '.join(map(str, sequence.images[label - 2].image.size))} in {len(ids)} tokens>"
        yield {"text": text, "ids": ids, "trained": label == 1}


def _warnings(summary: dict[str, Any], counts: Counter[str]) -> Iterator[str]:
    if counts["trained texts"] and counts["no eos"] == counts["trained texts"]:
        yield "An end token is never trained, so the model will not learn to stop. Check eos_token and max_length."
    elif counts["unfinished"]:
        yield f"{counts['unfinished']:,} of {counts['trained texts']:,} trained texts do not finish with an end token."
    if counts["unk"]:
        yield f"The tokenizer's unknown token is in {plural(counts['unk'], 'text')}."
    if counts["double bos"]:
        yield f"Two start tokens begin {plural(counts['double bos'], 'text')}."
    if summary["duplicates"] > summary["rows"] / 10:
        yield f"{summary['duplicates']:,} of {summary['rows']:,} rows repeat another."
    for name, overlap in summary["overlap"].items():
        if count := max(overlap["also_trained"], overlap["same_prompt"]):
            yield f"{name} shares {plural(count, 'row')} or their prompts with the training rows."
