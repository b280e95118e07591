"""What a run would train on, from the same encoders that the run uses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from burnish.data.loading import LoadedDataset
from burnish.data.preprocessor import Preprocessor
from burnish.data.sequence import TokenSequence
from burnish.models.tokenizer import eos_token_ids
from burnish.utils.logging import plural

_BINS = 10


def survey(preprocessor: Preprocessor[Any], sets: dict[str, LoadedDataset], shown: int) -> dict[str, Any]:
    """As plain values. The first of `sets` is the one to train on."""
    (_, train), *others = sets.items()
    tokenizer, items = preprocessor.text.tokenizer, train.items
    found = _Totals(preprocessor, items)
    held_out = {name: each.items for name, each in others} | ({"held out": train.held_out} if train.held_out else {})
    overlap = {}
    for name, rows in held_out.items():
        other = _Totals(preprocessor, rows)
        overlap[name] = {
            "rows": len(rows),
            "also_trained": int(np.isin(other.rows, found.rows).sum()),
            "same_prompt": int(np.isin(other.prompts[other.prompts != 0], found.prompts).sum()),
        }
    stats = train.stats
    report = {
        "rows": len(items),
        "tokens": int(found.lengths.sum()),
        "trained_tokens": found.counts["trained"],
        "lengths": _histogram(found.lengths),
        "max_length": getattr(preprocessor.args, "max_length", None),
        "truncated_rows": stats.notes["truncated"],
        "truncated_tokens": stats.cut_tokens,
        "dropped": dict(stats.dropped),
        "bad_rows": stats.bad,
        "duplicates": len(items) - len(np.unique(found.rows)),
        "overlap": overlap,
        "examples": [
            {name: _stretches(each, tokenizer) for name, each in preprocessor.sequences(item).items()}
            for item in items[:shown]
        ],
    }
    return report | {"warnings": list(_warnings(report, found.counts))}


class _Totals:
    def __init__(self, preprocessor: Preprocessor[Any], items: Sequence[Any]) -> None:
        tokenizer, self.counts = preprocessor.text.tokenizer, Counter[str]()
        ends, unknown, lengths = set(eos_token_ids(None, tokenizer)), tokenizer.unk_token_id, []
        unknown = (
            None if unknown in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id) else unknown
        )
        self.rows, self.prompts = np.zeros(len(items), np.int64), np.zeros(len(items), np.int64)
        for index, item in enumerate(items):
            sequences = list(preprocessor.sequences(item).values())
            self.rows[index] = _digest(sequences, None)
            if (start := int(sequences[0].loss_mask.argmax())) > 1:
                self.prompts[index] = _digest(sequences[:1], start)
            for each in sequences:
                lengths.append(len(each))
                trained = each.ids[each.loss_mask]
                self.counts["trained"] += len(trained)
                self.counts["answers"] += len(trained) > 0
                self.counts["unended"] += len(trained) > 0 and ends.isdisjoint(trained[-4:].tolist())
                self.counts["never ended"] += len(trained) > 0 and ends.isdisjoint(trained.tolist())
                self.counts["unknown"] += unknown is not None and bool((each.ids == unknown).any())
                self.counts["two starts"] += each.ids[:2].tolist() == [tokenizer.bos_token_id] * 2
        self.lengths = np.array(lengths)


def _digest(sequences: Sequence[TokenSequence], stop: int | None) -> int:
    parts = (each.ids[:stop].tobytes() + "".join(s.image.digest for s in each.images).encode() for each in sequences)
    return int.from_bytes(blake2b(b"|".join(parts), digest_size=8).digest(), signed=True)


def _histogram(lengths: np.ndarray) -> dict[str, Any]:
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, _BINS + 1).astype(int)).tolist()
    bins = [{"from": a, "to": b - 1, "count": int(((lengths >= a) & (lengths < b)).sum())} for a, b in pairwise(edges)]
    return {"min": edges[0], "median": int(np.median(lengths)), "max": edges[-1] - 1, "histogram": bins}


def _stretches(sequence: TokenSequence, tokenizer: Any) -> list[dict[str, Any]]:
    """Runs of tokens that are trained alike. An image is one of its own."""
    kinds = sequence.loss_mask.astype(int)
    for number, (start, stop, _) in enumerate(sequence.images, start=2):
        kinds[start:stop] = number
    found, start = [], 0
    for kind, run in groupby(kinds.tolist()):
        ids = sequence.ids[start : (start := start + len(list(run)))].tolist()
        size = " x ".join(map(str, sequence.images[kind - 2].image.size)) if kind > 1 else ""
        text = (
            f"<image of {size} in {len(ids)} tokens>"
            if size
            else tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        )
        found.append({"text": text, "ids": ids, "trained": kind == 1})
    return found


def _warnings(report: dict[str, Any], counts: Counter[str]) -> Iterator[str]:
    if counts["answers"] and counts["never ended"] == counts["answers"]:
        yield "An end token is never trained, so the model will not learn to stop. Check eos_token and max_length."
    elif counts["unended"]:
        yield f"{counts['unended']:,} of {counts['answers']:,} trained texts do not finish with an end token."
    if counts["unknown"]:
        yield f"The tokenizer's unknown token is in {plural(counts['unknown'], 'text')}."
    if counts["two starts"]:
        yield f"Two start tokens begin {plural(counts['two starts'], 'text')}."
    if report["duplicates"] > report["rows"] / 10:
        yield f"{report['duplicates']:,} of {report['rows']:,} rows repeat another."
    for name, each in report["overlap"].items():
        if count := max(each["also_trained"], each["same_prompt"]):
            yield f"{name} shares {plural(count, 'row')} or their prompts with the training rows."
