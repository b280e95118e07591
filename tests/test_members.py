"""What scripts read from a trainer and call on it."""

import json
from dataclasses import dataclass

import pytest
import torch
import transformers
import yaml
from datasets import Dataset
from test_subclassing import ROWS, make, token_loss

import burnish
from burnish import BurnishError, SFTTrainer

import runs
import tiny


def test_training_arguments_become_the_config_with_their_own_defaults(tmp_path):
    @dataclass
    class Mine(transformers.TrainingArguments):
        alpha: float = 0.5

    args = Mine(str(tmp_path), use_cpu=True, lr_scheduler_type="cosine", hub_token="secret", report_to="none")
    config = SFTTrainer(tiny.model(), args, lazy=True).args
    assert type(config) is burnish.SFTConfig and (config.learning_rate, config.logging_steps) == (5e-5, 500)
    assert (config.lr_scheduler_type, config.hub_token, config.alpha) == ("cosine", "secret", 0.5)
    args.ignore_data_skip = True
    with pytest.raises(BurnishError, match="ignore_data_skip"):
        SFTTrainer("no such model", args)
    with pytest.raises(BurnishError, match=r"must be a burnish\.SFTConfig"):
        SFTTrainer("no such model", transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True))


def test_what_a_script_reads(tmp_path, capsys):
    trainer = make(SFTTrainer, tmp_path, ROWS[:2], tiny.model("experts"), {"weight_decay": 0.1})
    assert trainer.aux_loss_enabled and trainer.router_aux_loss_coef == 0.3 and trainer.loss_type == "nll"
    assert {"sft", "trl"} < set(trainer.model.model_tags) and trainer.is_local_process_zero()
    assert trainer.get_num_trainable_parameters() == trainer.model.num_parameters()
    with pytest.raises(AttributeError, match="one trainer for every trial"):
        trainer.hyperparameter_search()
    with pytest.raises(BurnishError, match="no optimizer yet"):
        trainer.get_learning_rates()
    trainer.loss_type = "dft"
    trainer.train()
    assert "does not read trainer.loss_type" in capsys.readouterr().err
    assert trainer.get_learning_rates() == [0, 0] and trainer.control.should_training_stop
    assert trainer.get_optimizer_group(trainer.model.model.norm.weight)["weight_decay"] == 0
    trainer.end()


def test_the_card_and_the_metrics_that_a_script_writes(tmp_path):
    trainer = make(SFTTrainer, tmp_path, ROWS[:1])
    trainer.create_model_card("<b>mine</b>", "me/rows", tags="new")
    card = (tmp_path / "README.md").read_text()
    trainer.save_model()
    assert (tmp_path / "README.md").read_text() == card and "# `<b>mine</b>`: SFT" in card
    assert yaml.safe_load(card.split("---")[1]) == {"datasets": "me/rows", "tags": ["burnish", "sft", "new"]}
    trainer.save_metrics("train", {"a": 1})
    trainer.save_metrics("eval", {"b": 2})
    assert json.loads((tmp_path / "all_results.json").read_bytes()) == {"a": 1, "b": 2}


def test_the_rewards_that_a_script_reads(llama, tmp_path):
    model, tokenizer = tiny.model(auto=transformers.AutoModelForSequenceClassification, num_labels=1), tiny.tokenizer()
    arguments = {"reward_funcs": [runs.noisy_reward, model], "reward_processing_classes": [None, tokenizer]}
    trainer = make(burnish.GRPOTrainer, tmp_path, tiny.prompt_rows(), settings={"reward_weights": [1, 2]}, **arguments)
    assert trainer.reward_processing_classes == [None, tokenizer] and trainer.reward_func_names[0] == "noisy_reward"
    assert torch.equal(trainer.reward_weights, torch.tensor([1.0, 2.0])) and not trainer.aux_loss_enabled


def test_a_formatting_func_may_take_a_batch(tmp_path):
    def of_batch(batch):
        return [batch["prompt"][index] + batch["completion"][index] for index in range(len(batch["prompt"]))]

    def tokens(function):
        trainer = make(SFTTrainer, tmp_path, formatting_func=function, lazy=True)
        trainer.setup_data()
        return [example[0].ids.tolist() for example in trainer.train_examples]

    assert tokens(of_batch) == tokens(lambda row: row["prompt"] + row["completion"])
    with pytest.raises(BurnishError, match="must return text, not a list"):
        tokens(lambda row: [f"{row['prompt']}"])
    with pytest.raises(BurnishError, match="raised KeyError"):
        tokens(lambda row: row["question"])


def test_the_reference_can_be_read_like_a_model(tmp_path):
    trainer, initial = make(burnish.DPOTrainer, tmp_path, tiny.preference_rows(2)), tiny.model()
    trainer.train()
    reference, ids = trainer.ref_model, torch.tensor([[7, 8]])
    torch.testing.assert_close(dict(reference.named_parameters()), dict(initial.named_parameters()), atol=0, rtol=0)
    assert not torch.equal(reference.get_parameter("lm_head.weight"), trainer.model.lm_head.weight)
    assert torch.equal(reference.generate(ids, max_new_tokens=4), initial.generate(ids, max_new_tokens=4))
    torch.testing.assert_close(reference.state_dict(), initial.state_dict(), atol=0, rtol=0)
    assert reference.dtype == torch.float32 and reference.generation_config is trainer.model.generation_config


def test_what_a_script_reads_from_its_config(tmp_path):
    for settings in ({"log_level": "info", "warmup_steps": 0.25}, {"warmup_steps": 3}):
        sides = [cls(tmp_path, use_cpu=True, **settings) for cls in (burnish.SFTConfig, transformers.TrainingArguments)]
        ours, theirs = ((c.n_gpu, c.parallel_mode, c.get_process_log_level(), c.get_warmup_steps(9)) for c in sides)
        with sides[0].main_process_first(desc="map"):
            assert ours == theirs


def test_the_settings_of_common_recipes_change_nothing(tmp_path, capsys):
    flat = {"lr_scheduler_type": "constant"}
    recipe = flat | {"warmup_steps": 5, "tf32": True, "accelerator_config": {"dispatch_batches": True}}
    recipe["train_sampling_strategy"] = "group_by_length"
    trainers = [make(SFTTrainer, tmp_path / str(len(each)), ROWS[:2], settings=each) for each in (flat, recipe)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers), atol=0, rtol=0)
    assert "ignores warmup_steps" in (said := capsys.readouterr().err) and "group_by_length shuffles" in said
    with pytest.raises(BurnishError, match="split_batches"):
        burnish.SFTConfig(accelerator_config={"dispatch_batches": False, "split_batches": True})


def test_evaluate_takes_the_name_of_a_set(tmp_path):
    trainer = make(SFTTrainer, tmp_path, ROWS[:1], eval_dataset={"short": ROWS[:1], "long": ROWS[1:2]})
    assert trainer.evaluate("long")["eval_loss"] == trainer.evaluate()["eval_long_loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"compute_metrics": dict, "args": burnish.SFTConfig(batch_eval_metrics=True)}, "batch_eval_metrics"),
        ({"peft_config": {"r": 4}}, "one of peft's configs"),
        ({"tokenizer": "mine"}, "processing_class"),
    ],
)
def test_an_argument_is_refused_before_the_model_loads(arguments, message, tmp_path):
    with pytest.raises(BurnishError, match=message):
        SFTTrainer(str(tmp_path / "no model"), train_dataset=ROWS, **arguments)


def test_values_that_stand_for_unset_in_transformers(tmp_path, capsys):
    assert burnish.SFTConfig(None).output_dir == "trainer_output"
    settings = {"save_strategy": "steps", "save_steps": 0, "save_total_limit": 0, "eval_steps": 0, "max_steps": 2}
    settings |= {"dataset_text_field": None, "model_init_kwargs": {"revision": "absent"}}
    make(SFTTrainer, tmp_path, [{"text": "abc"}], settings=settings).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert "model_init_kwargs has no effect" in capsys.readouterr().err
    for config in (burnish.GRPOConfig, burnish.OnlineDPOConfig):
        assert config(generation_kwargs={"max_new_tokens": 4, "pad_token_id": 0}).max_completion_length == 4


def test_a_setting_that_cannot_take_effect_gets_a_warning(tmp_path, capsys):
    rows = Dataset.from_list(ROWS[:1]).with_transform(dict)
    make(SFTTrainer, tmp_path, rows, settings={"loss_type": "dft"}, compute_loss_func=token_loss)
    assert "transform runs only once" in (said := capsys.readouterr().err) and "'dft' has no effect" in said
