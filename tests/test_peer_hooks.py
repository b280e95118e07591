"""Each extension point gives TRL's numbers, and each member of TRL's trainers is present or left out with a reason."""

import inspect
import re
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_callbacks import Recorder
from test_peers import CHATS, REWARDS, TEXTS, NoOverrides, of_trl
from test_subclassing import collate, one_cycle, token_loss, two_rates
from torch.utils.data import DataLoader

import burnish
from burnish.config.registry import METHODS
from burnish.trainers.members import LEFT_OUT

import tiny

pytestmark = pytest.mark.peers
ROWS, PAIRS = tiny.completion_rows(), tiny.preference_rows()
LABELED = [row | {"label": index % 3 > 0} for index, row in enumerate(ROWS)]
SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}


def both(method, folder, rows, arguments=dict, overrides=NoOverrides, **settings):
    """burnish's trainer and TRL's. Each gets the `arguments()` of its own."""
    options = {"auto": transformers.AutoModelForSequenceClassification, "num_labels": 1} if method == "Reward" else {}
    model, rows = tiny.save(folder / "base", **options), datasets.Dataset.from_list(rows)
    for name, find in (("ours", partial(getattr, burnish)), ("theirs", of_trl)):
        args = find(f"{method}Config")(
            **tiny.settings(folder / name, **{"max_steps": 3, "learning_rate": 1e-3} | settings)
        )
        given = {
            "train_dataset": rows,
            "eval_dataset": rows,
            "processing_class": tiny.tokenizer(adds_bos=method == "ORPO"),
        }
        yield type("Mine", (overrides, find(f"{method}Trainer")), {})(
            **{"model": model, "args": args} | given | arguments()
        )


def assert_same_runs(trainers, *names):
    ours, theirs = trainers
    ours.train(), theirs.train()
    for name in ("loss", "grad_norm", "learning_rate", *names):
        assert tiny.logged(ours, name) == pytest.approx(tiny.logged(theirs, name), rel=1e-3, abs=1e-5), name
        assert tiny.logged(ours, name)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        return 2 * token_loss(outputs, inputs["labels"], num_items_in_batch)


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = 3 * self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class OwnOptimizer:
    def create_optimizer(self, model=None):
        self.optimizer = two_rates(self.model)
        return self.optimizer


class OwnScheduler:
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer or self.optimizer, 0.5)
        return self.lr_scheduler


class OwnLoaders:
    def get_train_dataloader(self):
        loader = DataLoader(self.train_dataset, 3, sampler=[7, 1, 4, 0, 2, 6, 5], collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)

    def get_eval_dataloader(self, eval_dataset=None):
        return self.accelerator.prepare(DataLoader(self.eval_dataset.select([2, 3]), 2, collate_fn=self.data_collator))


def with_optimizers():
    optimizer = two_rates(model := tiny.model())
    return {"model": model, "optimizers": (optimizer, one_cycle(optimizer))}


class ChangesGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        model.lm_head.weight.grad.neg_()


@pytest.mark.parametrize("overrides", [OwnLoss, OwnStep, OwnOptimizer, OwnScheduler])
def test_an_override(overrides, tmp_path):
    assert_same_runs(both("SFT", tmp_path, ROWS, overrides=overrides, **SPLIT))


ARGUMENTS = {
    "optimizers": with_optimizers,
    "optimizer_cls_and_kwargs": lambda: {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5})},
    "data_collator": lambda: {"data_collator": collate},
    "compute_loss_func": lambda: {"compute_loss_func": lambda *given, **count: token_loss(*given, **count) / 2},
    "callbacks": lambda: {"callbacks": [ChangesGradients]},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument(name, tmp_path):
    assert_same_runs(both("SFT", tmp_path, ROWS, ARGUMENTS[name], **SPLIT))


@pytest.mark.parametrize(("method", "rows"), [("SFT", ROWS), ("DPO", PAIRS), ("Reward", PAIRS), ("ORPO", PAIRS)])
def test_a_users_loaders(method, rows, tmp_path):
    settings = {"gradient_accumulation_steps": 2 if method == "SFT" else 1, "eval_strategy": "epoch", "max_steps": 4}
    assert_same_runs(both(method, tmp_path, rows, overrides=OwnLoaders, **settings), "eval_loss")


def test_training_arguments(tmp_path):
    def arguments():
        settings = tiny.settings(tmp_path, max_steps=3, lr_scheduler_type="cosine", weight_decay=0.1, **SPLIT)
        return {"args": transformers.TrainingArguments(**settings)}

    assert_same_runs(both("SFT", tmp_path, ROWS, arguments))


def test_a_batched_formatting_func_gives_what_trl_gets_row_by_row(tmp_path):
    functions = iter([lambda batch: [f"{text}!" for text in batch["text"]], lambda row: f"{row['text']}!"])
    assert_same_runs(both("SFT", tmp_path, TEXTS, lambda: {"formatting_func": next(functions)}))


@pytest.mark.parametrize(("method", "rows"), [("SFT", ROWS), ("DPO", PAIRS)])
def test_compute_metrics_and_predict(method, rows, tmp_path):
    def arguments():
        shrink = {"preprocess_logits_for_metrics": lambda logits, labels: logits.amax(-1)} if method == "SFT" else {}
        return shrink | {"compute_metrics": lambda found: {"mean": found.predictions[found.label_ids > 0].mean()}}

    ours, theirs = trainers = list(both(method, tmp_path, rows, arguments, eval_strategy="steps"))
    assert_same_runs(trainers, "eval_loss", "eval_mean")
    found, expected = (trainer.predict(trainer.eval_dataset) for trainer in trainers)
    is_token = expected.label_ids[:, 1:] > 0
    assert np.array_equal(found.label_ids[:, 1:], expected.label_ids[:, 1:])
    np.testing.assert_allclose(found.predictions[:, 1:][is_token], expected.predictions[:, 1:][is_token], atol=2e-3)
    for name in ("test_loss", "test_mean"):
        assert found.metrics[name] == pytest.approx(expected.metrics[name], rel=1e-3)
    assert ours.get_num_trainable_parameters() == theirs.get_num_trainable_parameters()


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_callbacks_get_the_same_events_and_arguments(strategy, tmp_path):
    settings = SPLIT | {f"{name}_strategy": strategy for name in ("eval", "logging")} | {"max_steps": 4}
    trainers = list(
        both("SFT", tmp_path, ROWS, lambda: {"callbacks": [Recorder]}, per_device_eval_batch_size=3, **settings)
    )
    for trainer in trainers:
        trainer.train()
        trainer.predict(trainer.eval_dataset)
    ours, theirs = (trainer.pop_callback(Recorder) for trainer in trainers)
    assert ours.events == theirs.events
    for event, arguments in theirs.arguments.items():
        assert ours.arguments[event].keys() == arguments.keys()
        assert {name for name in arguments if ours.arguments[event][name] is None} <= {
            name for name in arguments if arguments[name] is None
        }, event


def test_bema_and_logged_completions(tmp_path):
    trainers, tables = list(both("SFT", tmp_path, ROWS, max_steps=5)), []
    for trainer, find in zip(trainers, (partial(getattr, burnish), of_trl), strict=True):
        trainer.add_callback(find("BEMACallback")(update_freq=2, update_after=1, multiplier=0.5))
        callback = find("LogCompletionsCallback")(trainer, transformers.GenerationConfig(max_new_tokens=4), 3, 5)
        trainer.add_callback(callback)
        trainer.train()
        tables.append(callback.table)
    ours, theirs = (load_file(tmp_path / name / "bema" / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert tables[0] == tables[1] and len(tables[0]) == 3


@pytest.mark.parametrize(
    ("method", "rows", "settings"),
    [
        *(("SFT", rows, {}) for rows in (ROWS, TEXTS, CHATS)),
        ("SFT", ROWS, {"max_length": 20}),
        ("DPO", PAIRS, {}),
        ("DPO", PAIRS, {"precompute_ref_log_probs": True}),
        ("KTO", LABELED, {}),
        ("ORPO", PAIRS, {}),
        ("Reward", PAIRS, {"max_length": 60}),
    ],
)
def test_rows_have_the_same_token_columns(method, rows, settings, tmp_path):
    ours, theirs = both(method, tmp_path, rows, **settings)
    if method == "KTO":  # TRL shuffles these rows.
        ours.train_dataset, theirs.train_dataset = (trainer.train_dataset.sort("prompt") for trainer in (ours, theirs))
    assert set(ours.train_dataset.column_names) == set(theirs.train_dataset.column_names)
    # TRL appends the end-of-sequence token to the texts too, and takes KTO's mismatched answers in another order.
    for name in set(theirs.train_dataset.column_names) - {*rows[0], "KL_completion_ids"}:
        for found, expected in zip(ours.train_dataset[name], theirs.train_dataset[name], strict=True):
            assert found == pytest.approx(expected, rel=1e-4), name
    found, expected = (
        trainer.data_collator([trainer.train_dataset[0], trainer.train_dataset[2]]) for trainer in (ours, theirs)
    )
    if method != "ORPO":  # TRL pads the two sides to their own lengths.
        found, expected = (
            {name: torch.as_tensor(batch[name]) for name in batch if "KL" not in name} for batch in (found, expected)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("command", [name for name in METHODS if name != "async-grpo"])  # TRL's needs a server.
def test_every_public_member_of_trls_trainers_is_present_or_left_out_with_a_reason(command, llama, tmp_path):
    entry = METHODS[command]
    rows = {"SFT": ROWS, "KTO": LABELED} | dict.fromkeys(("DPO", "ORPO", "Reward"), PAIRS)
    arguments = {"teacher_model": llama} if entry.name == "Distillation" else {} if entry.name in rows else REWARDS
    ours, theirs = both(entry.name, tmp_path, rows.get(entry.name, tiny.prompt_rows()), arguments.copy)
    public = [name for name in dir(theirs) if not name.startswith("_")]
    without_tools = ["environment_factories", "environments", "tools"] if command == "distill" else []
    assert [name for name in public if not hasattr(ours, name) and name not in LEFT_OUT] == without_tools
    assert set(theirs.model.model_tags) < set(ours.model.model_tags)
    assert all(not hasattr(ours, name) for name in LEFT_OUT)
    lacking = {}
    for name in (name for name in public if hasattr(ours, name) and inspect.ismethod(getattr(theirs, name))):
        own, expected = (inspect.signature(getattr(trainer, name)).parameters for trainer in (ours, theirs))
        is_open = any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values()) or name == "evaluate"
        lacking |= (
            {name: missing} if (missing := expected.keys() - own.keys() - {"args", "kwargs"}) and not is_open else {}
        )
    assert not lacking


def test_the_manual_lists_what_is_left_out():
    page = (Path(__file__).parents[1] / "docs" / "from-trl.md").read_text(encoding="utf-8")
    rows = re.findall(
        r"(?m)^\| (`.*`) \| (.*) \|$", page.partition("## Members of the trainers")[2].partition("\n#")[0]
    )
    assert {name: reason for names, reason in rows for name in re.findall(r"`(\w+)`", names)} == LEFT_OUT
