"""A trainer's data as scripts read it: rows with their tokens, the default collator, data loaders and `predict`."""

import copy
import json
import pickle

import datasets
import pytest
import torch
from test_parallel import pool
from test_subclassing import ROWS, SPLIT, make
from torch.utils.data import DataLoader

import burnish
from burnish import BurnishError, SFTTrainer

import forks
import plain
import runs
import seeing
import tiny

pytestmark = forks.same_server
two = pool(2)
DATASET = datasets.Dataset.from_list(ROWS)


def with_data(folder, rows, trainer_class=SFTTrainer, eval_dataset=None, **settings):
    trainer = make(trainer_class, folder, rows, settings=settings, eval_dataset=eval_dataset, lazy=True)
    trainer.setup_data()
    return trainer


def examples(trainer):
    return [[(tokens.ids.tolist(), tokens.loss_mask.tolist()) for tokens in row] for row in trainer.train_examples]


def test_a_row_has_its_tokens_beside_its_own_columns(tmp_path):
    trainer = with_data(tmp_path, DATASET, eval_dataset=datasets.DatasetDict(a=DATASET.to_iterable_dataset()))
    rows, ids = trainer.train_dataset, [example[0].ids.tolist() for example in trainer.train_examples]
    assert isinstance(rows, datasets.Dataset) and rows.column_names == ["prompt", "completion", "input_ids", "labels"]
    assert rows["input_ids"] == rows[:]["input_ids"] == [row["input_ids"] for row in rows] == ids
    assert rows[-1]["input_ids"] == rows.select([7, 0])[0]["input_ids"] == copy.deepcopy(rows)[7]["input_ids"] == ids[7]
    assert rows[1]["prompt"] == rows["prompt"][1] == ROWS[1]["prompt"] and rows.to_dict()["input_ids"] == ids
    assert pickle.loads(pickle.dumps(rows))["input_ids"] == rows.remove_columns("completion")["input_ids"] == ids
    trained = [label for label in rows[1]["labels"] if label != -100]
    assert tiny.tokenizer().decode(trained) == ROWS[1]["completion"] + "<eos>"
    stream = trainer.eval_dataset["a"]
    assert isinstance(stream, datasets.IterableDataset) and [row["input_ids"] for row in stream.take(2)] == ids[:2]
    assert next(iter(stream.map(lambda row: {"text": row["prompt"]}, remove_columns=stream.column_names))) == {
        "text": ROWS[0]["prompt"]
    }


def test_rows_that_are_dropped_are_left_out(tmp_path):
    given = [
        {"input_ids": [1, 2, 3, 4], "assistant_masks": [0, 0, 0, 1]},
        {"input_ids": [6, 7, 8, 9], "assistant_masks": [1, 1, 1, 1]},
        {"input_ids": [5, 6], "assistant_masks": [0, 1]},
    ]
    rows = with_data(tmp_path, datasets.Dataset.from_list(given), max_length=3).train_dataset
    assert len(rows) == 2 and rows["labels"] == [[6, 7, 8], [-100, 6]] and rows.select([1])[0]["input_ids"] == [5, 6]


@pytest.mark.parametrize("given", [ROWS, DATASET], ids=["list", "Dataset"])
def test_another_trainer_tokenizes_the_rows_itself(given, tmp_path):
    rows, expected = with_data(tmp_path, given, max_length=20).train_dataset, examples(with_data(tmp_path, given))
    assert rows == given and rows[0] == given[0] and len(rows) < len(given)
    assert examples(with_data(tmp_path, rows)) == expected
    assert examples(with_data(tmp_path, [rows[0], rows[1]])) == expected[:2]


def test_a_script_may_change_the_text_or_the_tokens(tmp_path):
    rows = with_data(tmp_path, DATASET).train_dataset

    def lengths(changed):
        return [example[0].num_loss_tokens for example in with_data(tmp_path, changed).train_examples]

    assert lengths(rows.map(lambda row: {"completion": "bc"})) == [3] * 8
    assert lengths(rows.map(lambda row: {"labels": [-100] * (len(row["input_ids"]) - 1) + [2]})) == [1] * 8
    assert lengths(rows.filter(lambda row: len(row["input_ids"]) < 20)) == [2, 4]
    assert len(datasets.concatenate_datasets([rows, DATASET])) == 16
    row = rows[1]
    row["labels"][-1] = -100
    assert lengths([row]) == [40]


@pytest.mark.parametrize("given", [ROWS, DATASET, DATASET.to_iterable_dataset()], ids=["list", "Dataset", "stream"])
def test_rows_can_be_dumped_and_collated_like_the_given_ones(given, tmp_path):
    rows = with_data(tmp_path, given).train_dataset
    assert json.loads(json.dumps(next(iter(rows)))).items() > ROWS[0].items()
    assert list(DataLoader(rows, batch_size=3)) == list(DataLoader(given, batch_size=3))
    assert given is ROWS or list(rows["prompt"]) == [row["prompt"] for row in ROWS]


def test_a_dataset_of_tensors_keeps_its_format(tmp_path):
    given = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7], [8, 9, 7]], "id": [0, 1]}).with_format("torch")
    trainer = make(SFTTrainer, tmp_path, given)
    rows, ids = trainer.train_dataset, given[:]["input_ids"]
    assert torch.equal(rows[1]["input_ids"], ids[1]) and torch.equal(rows[:]["input_ids"], ids)
    assert rows[:]["id"].tolist() == [0, 1] and rows[:]["labels"] == ids.tolist()
    assert torch.equal(trainer.data_collator([rows[0], rows[1]])["input_ids"], ids)


@pytest.mark.parametrize("name", tiny.quick(["sft", "dpo with lora", "dpo", "kto", "orpo", "reward"], "dpo with lora"))
def test_the_default_collator_and_the_loaders_give_the_batches_of_a_run(name, tmp_path):
    rows = [row | {"label": index % 2 == 0} for index, row in enumerate(ROWS)] if name == "kto" else None
    settings = {"batch_size": None, "per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    trainer, seen = runs.make(name, tmp_path, rows, max_steps=1, save_strategy="no", **settings), []
    batch, default = next(iter(trainer.get_train_dataloader())), trainer.compute_loss
    trainer.compute_loss = lambda model, inputs, **options: seen.append(inputs) or default(model, inputs, **options)
    trainer.train()
    torch.testing.assert_close(batch, {key: seen[0][key] for key in batch})
    assert seen[0].keys() == batch.keys() and len(trainer.get_eval_dataloader()) == 1
    collated = pickle.loads(pickle.dumps(trainer.data_collator))([trainer.eval_dataset[index] for index in range(4)])
    (expected,) = trainer.get_eval_dataloader()
    torch.testing.assert_close(collated, {key: expected[key] for key in collated})
    assert expected.keys() - collated.keys() <= {"margin"}
    output = trainer.predict(trainer.eval_dataset) if "lora" not in name else None
    assert output is None or len(output.predictions) == (4 if name in ("sft", "kto") else 8)


@pytest.mark.slow
def test_the_default_collator_keeps_a_rows_images(tmp_path):
    trainer, _, loss = seeing.sft("idefics3", tmp_path, {})
    for rows in (list(trainer.train_dataset), seeing.completion_rows()):
        assert trainer.model(**trainer.data_collator(rows)).loss.item() == pytest.approx(loss.item(), rel=1e-5)


def test_predict(tmp_path, capsys):
    trainer = make(SFTTrainer, tmp_path, settings={"per_device_eval_batch_size": 3})
    logits, labels, metrics = trainer.predict(ROWS)
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:, :-1]).mT, torch.tensor(labels[:, 1:]))
    assert metrics["test_loss"] == pytest.approx(plain.sft_loss(tiny.model(), ROWS).item(), rel=1e-5)
    assert metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-5) and "predict pads" in capsys.readouterr().err
    assert not trainer.state.log_history and list(trainer.loaded_datasets) == ["train_dataset"]


@pytest.mark.slow
def test_an_online_trainer_has_rows_and_metrics_but_no_tokens(tmp_path):
    trainer = runs.make("grpo", tmp_path, rows := tiny.prompt_rows(2))
    assert trainer.train_dataset is rows and next(iter(trainer.get_eval_dataloader())) == trainer.data_collator(rows)
    output = trainer.predict(rows)
    assert output.predictions is None and output.metrics["test_reward"] > 0


class OwnLoaders(SFTTrainer):
    """One generator shuffles every epoch, and the collator draws from the global one."""

    noise = 0.0

    def get_train_dataloader(self):
        def collate(rows):
            batch = self.data_collator(rows)
            return batch | {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < self.noise, -100)}

        options = {"shuffle": True, "generator": torch.Generator().manual_seed(0), "collate_fn": collate}
        return self.accelerator.prepare(DataLoader(self.train_dataset, self.args.train_batch_size, **options))

    def get_eval_dataloader(self, eval_dataset=None):
        return super().get_eval_dataloader(ROWS[:5])


def check_own_loaders(folder, layout):
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 2}
    counts = {"compute_metrics": lambda found: {"counts": (found.label_ids != -100).sum(1)}}
    trainer = make(OwnLoaders, folder, settings=settings | layout, eval_dataset=ROWS, **counts)
    reference, metrics = plain.copy_of(tiny.model()), trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(plain.sft_loss(reference, ROWS[:5]).item(), rel=1e-5)
    assert metrics["eval_counts"] == [length + 1 for length in tiny.LENGTHS[:5]]
    plain.assert_same_step(trainer, reference, plain.sft_loss(reference, ROWS))


def test_a_users_loaders_set_the_gradient_and_the_evaluation(tmp_path, capsys):
    check_own_loaders(tmp_path, {})
    assert "because get_train_dataloader is overridden" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"fsdp": True}, {"tp_size": 2}], ids=str)
def test_a_users_loaders_on_two_ranks(layout, two, tmp_path):
    two.call(check_own_loaders, tmp_path, layout)


def test_a_run_with_a_users_loader_resumes_exactly(tmp_path):
    def trainer(name, callbacks=None, size=2):
        settings = {"per_device_train_batch_size": size, "max_steps": 5, "save_strategy": "steps", "save_steps": 3}
        made = make(OwnLoaders, tmp_path / name, ROWS[:4], settings=settings, callbacks=callbacks)
        made.noise = 0.3
        return made

    (unbroken := trainer("run")).train()
    with pytest.raises(BurnishError, match="a loader of length 2"):
        trainer("run", size=1).train(tmp_path / "run" / "checkpoint-3")
    (resumed := trainer("resumed")).train(tmp_path / "run" / "checkpoint-3")
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize("name", tiny.quick(["sft", "dpo", "orpo", "reward", "sft of experts"]))
def test_the_default_loader_gives_the_default_run(name, tmp_path):
    settings = {"batch_size": None, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 4}
    default, own = (runs.make(name, tmp_path / run, dropout=0.0, **settings) for run in "ab")
    own.get_train_dataloader = lambda: type(own).get_train_dataloader(own)
    default.train(), own.train()
    for metric in ("loss", "grad_norm", "num_tokens"):
        assert tiny.logged(own, metric) == pytest.approx(tiny.logged(default, metric), rel=1e-4)


def test_a_loader_that_cannot_work_is_refused(tmp_path):
    trainer = make(SFTTrainer, tmp_path, settings=SPLIT)
    for loader, message in [
        (iter([]), "a loader with a length"),
        ([], "at least one batch"),
        ([[1]], "dicts of tensors, not list"),
        ([{"input_ids": torch.ones(1, 2).long()}], "need the column 'labels'"),
        ([{"input_ids": [[1, 2]]}], "'input_ids', as a tensor"),
    ]:
        trainer.get_train_dataloader = lambda loader=loader: loader
        with pytest.raises(BurnishError, match=message):
            trainer.train()
    with pytest.raises(BurnishError, match="needs one dataset"):
        trainer.get_eval_dataloader()


def use_accelerator(folder):
    accelerator = burnish.SFTTrainer(tiny.model(), burnish.SFTConfig(**tiny.settings(folder)), lazy=True).accelerator
    rank = accelerator.process_index
    with accelerator.main_process_first():
        is_later = (folder / "first").exists()
        (folder / "first").touch()
    with accelerator.split_between_processes("abc") as share:
        letters = accelerator.gather_for_metrics(list(share))
    padded = accelerator.pad_across_processes({"ids": torch.ones(1, rank + 1)}, dim=1, pad_index=-1)
    mean = accelerator.reduce(torch.tensor(rank), "mean").item()
    return is_later, letters, accelerator.gather(padded)["ids"].tolist(), mean


@pytest.mark.slow
def test_the_accelerator_on_two_ranks(two, tmp_path):
    expected = ["a", "b", "c"], [[1, -1], [1, 1]], 0.5
    assert two.call(use_accelerator, tmp_path) == [(False, *expected), (True, *expected)]
