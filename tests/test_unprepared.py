"""`skip_prepare_dataset`, with a collator and without."""

import random

import datasets
import pytest
import torch
from transformers import DataCollatorForSeq2Seq

from burnish import BurnishError, SFTConfig, SFTTrainer

import plain
import runs
import seeing
import steps
import tiny

SKIP = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
ROWS = tiny.completion_rows()
pad = DataCollatorForSeq2Seq(tiny.tokenizer())


def tokenize(row):
    ids, start = plain.encode(row["prompt"], row["completion"])
    return {"input_ids": ids, "labels": [-100] * start + ids[start:]}


def collate(rows):
    return pad(list(map(tokenize, rows)))


def tokenize_columns(columns):
    rows = [tokenize(dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)]
    return {name: [row[name] for row in rows] for name in rows[0]}


def joined(first, second):
    lengths = [len(first["labels"]), len(second["labels"])]
    return {name: first[name] + second[name] for name in first} | {"seq_lengths": lengths}


TOKENS = list(map(tokenize, ROWS))
# name: (rows, collator)
WAYS = {
    "tokens": lambda: ([row | {"completion_mask": [0] * len(row["labels"])} for row in TOKENS], None),
    "packed tokens": lambda: (list(map(joined, TOKENS[::2], TOKENS[1::2])), None),
    "transform": lambda: (datasets.Dataset.from_list(ROWS).with_transform(tokenize_columns), None),
    "collator": lambda: (datasets.Dataset.from_list(ROWS), collate),
    "stream": lambda: (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), collate),
    "unused columns": lambda: ([row | {"note": "text"} for row in TOKENS], pad),
}


@pytest.mark.parametrize("way", tiny.quick(WAYS, "tokens", "transform", "collator"))
def test_rows_are_trained_as_they_are(way, tmp_path):
    (rows, collator), model = WAYS[way](), tiny.model()
    copy = plain.copy_of(model)
    settings = SKIP | {"max_length": 5, "batch_size": 8, "per_device_train_batch_size": 3}
    settings["remove_unused_columns"] = way == "unused columns"
    trainer = steps.make("SFT", model, tmp_path, rows, settings, data_collator=collator, eval_dataset=rows)
    loss = plain.sft_loss(copy, ROWS)
    assert trainer.train_dataset is rows and bool(trainer._padded_reasons()) == (collator is not None)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert sum(int((batch["labels"] != -100).sum()) for batch in trainer.get_train_dataloader()) == 214
    plain.assert_same_step(trainer, copy, loss)


@pytest.mark.parametrize("architecture", tiny.quick(["idefics3", "qwen2_5_vl"], "idefics3"))
def test_a_vision_scripts_collator_gets_the_images(architecture, tmp_path):
    processor, model = seeing.processor(architecture), seeing.model(architecture)
    rows = [{"words": row["prompt"], "images": row["images"]} for row in seeing.completion_rows() if row["images"]]

    def with_images(rows):
        texts, images = ([row[name] for row in rows] for name in ("words", "images"))
        batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(
            torch.isin(batch["input_ids"], torch.tensor([0, seeing.IMAGE])), -100
        )
        return batch

    copy, settings = plain.copy_of(model), SKIP | {"batch_size": 8, "per_device_train_batch_size": 2}
    trainer = seeing.trainer("SFT", architecture, model, tmp_path, rows, settings, data_collator=with_images)
    plain.assert_same_step(trainer, copy, copy(**with_images(rows)).loss)


@pytest.mark.slow
def test_a_random_transform_runs_at_each_step_and_resumes_exactly(tmp_path):
    def augment(columns):
        return tokenize_columns(columns | {"prompt": [f"{random.random()}:" for _ in columns["prompt"]]})

    def make(folder, rows=ROWS, **arguments):
        dataset = datasets.Dataset.from_list(rows).with_transform(augment)
        args = SFTConfig(**tiny.settings(tmp_path / folder, max_steps=4, save_strategy="steps", save_steps=2), **SKIP)
        return SFTTrainer(tiny.model(), args, None, dataset, None, tiny.tokenizer(), **arguments)

    unbroken, resumed = make("unbroken"), make("broken")
    unbroken.train()
    with pytest.raises(runs.Crash):
        make("broken", callbacks=[runs.crash_after(3)]).train()
    with pytest.raises(BurnishError, match="the run is not the same"):
        make("broken", ROWS[::-1]).train(resume_from_checkpoint=True)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0)
    assert len({round(loss, 2) for loss in tiny.logged(unbroken)}) > 1


@pytest.mark.parametrize(
    ("rows", "collator", "message"),
    [
        (ROWS, None, "needs 'input_ids' or a data_collator"),
        ([{"input_ids": [5, 6], "assistant_masks": [0, 1]}], None, "Add a 'labels' column"),
        ([{"input_ids": [5, 6], "seq_lengths": [3]}], None, "must add up"),
        (ROWS, lambda rows: {"input_ids": torch.ones(1, 2)}, "input_ids and labels"),
        ("rows.jsonl", collate, "must be a Dataset"),
        (iter(ROWS), collate, "Set max_steps"),
    ],
)
def test_bad_rows_are_refused_before_the_model_loads(rows, collator, message, tmp_path):
    args = SFTConfig(**tiny.settings(tmp_path), **SKIP)
    with pytest.raises(BurnishError, match=message):
        SFTTrainer(tiny.model(), args, collator, rows, processing_class=tiny.tokenizer(), lazy=True).setup_data()
