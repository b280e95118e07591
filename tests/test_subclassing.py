"""Overrides and the arguments that stand for them: each takes effect, or is refused when the trainer is made."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig

import burnish
from burnish import BurnishError, DPOTrainer, GRPOTrainer, SFTTrainer

import plain
import plain_losses
import runs
import steps
import tiny

ROWS = tiny.completion_rows()
SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}


def make(trainer_class, folder, rows=ROWS, model=None, settings=None, **arguments):
    settings = {"max_steps": 1, "max_grad_norm": 0, "learning_rate": 1e-2} | (settings or {})
    args = trainer_class.config_class(**tiny.settings(folder, **settings))
    model = tiny.model() if model is None else model
    return trainer_class(model, args=args, train_dataset=rows, processing_class=tiny.tokenizer(), **arguments)


def token_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


def collate(features):
    return transformers.DataCollatorForSeq2Seq(tiny.tokenizer())(features)


class Doubled(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self._metrics["train" if model.training else "eval"]["rows"].append(len(outputs.logits))
        return (2 * loss, outputs) if return_outputs else 2 * loss


class OwnLoss(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * model(**inputs, num_items_in_batch=num_items_in_batch).loss


class OwnStep(SFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        with self.compute_loss_context_manager():
            loss = 2 * self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class PlainBackward(SFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = 2 * self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        loss.backward()
        return loss.detach()


class EditsGrads(SFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        for weight in model.parameters():
            weight.grad *= 2
        return 2 * loss


class UsesOptimizer(SFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        super().training_step(model, inputs, num_items_in_batch)
        self.optimizer.zero_grad()
        loss = super().training_step(model, inputs, num_items_in_batch)
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                weight.grad *= 2
        return 2 * loss


@pytest.mark.parametrize("trainer_class", [Doubled, OwnLoss, OwnStep, PlainBackward, EditsGrads])
def test_an_override_sets_the_gradient(trainer_class, tmp_path, capsys):
    reference = plain.copy_of(tiny.model())
    plain.assert_same_step(
        make(trainer_class, tmp_path, settings=SPLIT), reference, 2 * plain.sft_loss(reference, ROWS)
    )
    assert "padded path, because" in capsys.readouterr().err


def test_without_overrides_the_path_stays_packed(tmp_path, capsys):
    class Quiet(SFTTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"mine": 1.0}, start_time)

    trainer = make(Quiet, tmp_path)
    trainer.train()
    assert tiny.logged(trainer, "mine") == [1.0, 1.0] and "padded" not in capsys.readouterr().err


def test_an_override_sets_the_evaluation_loss_and_logs_its_metrics(tmp_path):
    trainer = make(Doubled, tmp_path, settings=SPLIT | {"per_device_eval_batch_size": 3}, eval_dataset=ROWS)
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == pytest.approx(2 * plain.sft_loss(tiny.model(), ROWS).item(), rel=1e-5)
    assert metrics["eval_rows"] == pytest.approx(8 / 3) and metrics["eval_entropy"] > 0
    trainer.train()
    assert tiny.logged(trainer, "rows") == [2]


def test_a_method_that_is_assigned_later_takes_effect(tmp_path):
    trainer, reference = make(SFTTrainer, tmp_path), plain.copy_of(tiny.model())
    trainer.compute_loss = lambda model, inputs, num_items_in_batch: 3 * model(**inputs).loss
    plain.assert_same_step(trainer, reference, 3 * plain.sft_loss(reference, ROWS))


def test_a_mean_loss_is_divided_by_the_accumulation_steps(tmp_path):
    class Mean(SFTTrainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    reference, trainer = plain.copy_of(tiny.model()), make(Mean, tmp_path, settings=SPLIT | {"shuffle_dataset": False})
    trainer.args.train_sampling_strategy = "sequential"
    loss = sum(plain.sft_loss(reference, ROWS[start : start + 2]) for start in range(0, 8, 2)) / 4
    plain.assert_same_step(trainer, reference, loss)


@pytest.mark.parametrize("own_loss", [False, True])
def test_without_loss_kwargs_a_mean_loss_is_divided_too(own_loss, tmp_path):
    class Mean(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert num_items_in_batch is None
            return model(**inputs).loss if own_loss else super().compute_loss(model, inputs)

    settings = SPLIT | {"train_sampling_strategy": "sequential"}
    reference, trainer = plain.copy_of(tiny.model()), make(Mean, tmp_path, settings=settings)
    trainer.model_accepts_loss_kwargs = False
    loss = sum(plain.sft_loss(reference, ROWS[start : start + 2]) for start in range(0, 8, 2)) / 4
    plain.assert_same_step(trainer, reference, loss)


def test_the_scaling_flag_does_not_change_what_super_returns(tmp_path):
    class Divides(DPOTrainer):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs) / self.current_gradient_accumulation_steps

    trainer = make(Divides, tmp_path, tiny.preference_rows(), settings=SPLIT)
    assert trainer.train().training_loss == pytest.approx(np.log(2), abs=1e-5)


def test_training_step_finds_its_gradients_through_the_optimizer(tmp_path):
    arguments = {"settings": SPLIT | {"max_steps": 2}, "optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})}
    trainers = [make(cls, tmp_path / cls.__name__, **arguments) for cls in (UsesOptimizer, Doubled)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*map(runs.weights, trainers))


def test_zero_grad_leaves_the_sum_of_the_gradients_alone(tmp_path):
    class Zeroes(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.optimizer.zero_grad()
            return 2 * super().compute_loss(model, inputs, False, num_items_in_batch)

    trainers = [make(cls, tmp_path / cls.__name__, settings=SPLIT) for cls in (Zeroes, Doubled)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*map(runs.weights, trainers), atol=0, rtol=0)


def test_training_step_cannot_step_the_optimizer(tmp_path):
    class Steps(SFTTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.optimizer.step()

    with pytest.raises(BurnishError, match=r"cannot call optimizer\.step"):
        make(Steps, tmp_path).train()


def test_a_mode_that_a_callback_leaves_does_not_reach_training(tmp_path):
    seen = []

    class Flips(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.train(state.global_step % 2 == 0)

        def on_evaluate(self, args, state, control, model, **kwargs):
            seen.extend(module.training for module in model.modules())

    for name, settings in [("sft", {}), ("dpo", {"disable_dropout": True})]:
        settings |= {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "no"}
        trainers = [runs.make(name, tmp_path, callbacks=callbacks, **settings) for callbacks in ([Flips], [])]
        for trainer in trainers:
            trainer.train()
        torch.testing.assert_close(*map(runs.weights, trainers), atol=0, rtol=0, equal_nan=True)
    assert seen and not any(seen)


def test_attributes_that_trl_copies_from_the_config_take_effect_or_are_refused(tmp_path):
    trainer = make(DPOTrainer, tmp_path, tiny.preference_rows())
    assert (trainer.loss_types, trainer.loss_weights) == (["sigmoid"], [1.0])
    trainer.beta, trainer.loss_types, trainer.loss_weights = 0.25, ["ipo"], [3.0]
    assert trainer.train().training_loss == pytest.approx(3 * (0.5 / 0.25) ** 2, rel=1e-4)
    trainer = runs.make("grpo", tmp_path / "grpo")
    trainer.temperature = trainer.temperature
    assert trainer.epsilon_high == trainer.epsilon_low == 0.2
    with pytest.raises(BurnishError, match="temperature cannot change"):
        trainer.temperature = 0.5


@pytest.mark.parametrize(
    ("run", "name"),
    [("sft", "model"), ("dpo", "ref_model"), ("grpo", "reward_funcs"), ("distillation", "teacher_model")],
)
def test_a_replaced_model_or_reward_is_refused(run, name, tmp_path):
    trainer = runs.make(run, tmp_path)
    setattr(trainer, name, [len] if name == "reward_funcs" else tiny.model())
    with pytest.raises(BurnishError, match=f"trainer.{name} was replaced"):
        trainer.train()


def test_a_collator_that_comes_too_late_for_the_other_columns_is_refused(tmp_path):
    trainer = make(SFTTrainer, tmp_path, settings={"remove_unused_columns": False})
    trainer.data_collator = collate
    with pytest.raises(BurnishError, match="pass it when you make the trainer"):
        trainer.train()


def test_compute_loss_func(tmp_path):
    trainer = make(SFTTrainer, tmp_path, settings=SPLIT, compute_loss_func=lambda *a, **k: 3 * token_loss(*a, **k))
    reference = plain.copy_of(tiny.model())
    plain.assert_same_step(trainer, reference, 3 * plain.sft_loss(reference, ROWS))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_collator_decides_which_tokens_are_trained(side, tmp_path):
    def last_token_only(features):
        tokenizer = tiny.tokenizer()
        tokenizer.padding_side = side
        features = [row | {"labels": [-100] * (len(row["labels"]) - 1) + row["labels"][-1:]} for row in features]
        return transformers.DataCollatorForSeq2Seq(tokenizer)(features)

    reference = plain.copy_of(tiny.model())
    scores, _ = plain.logprobs(reference, [plain.encode(**row) for row in ROWS])
    trainer = make(SFTTrainer, tmp_path, settings=SPLIT, data_collator=last_token_only)
    plain.assert_same_step(trainer, reference, -torch.stack([row[-1] for row in scores]).mean())


def test_a_collator_may_flatten_its_rows(tmp_path):
    reference = plain.copy_of(tiny.model())
    trainer = make(SFTTrainer, tmp_path, settings=SPLIT, data_collator=transformers.DataCollatorWithFlattening())
    plain.assert_same_step(trainer, reference, plain.sft_loss(reference, ROWS))


def test_a_collator_can_get_the_other_columns(tmp_path):
    class Weighted(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return inputs.pop("weight") * super().compute_loss(model, inputs, False, num_items_in_batch)

    def with_weight(features):
        (row,) = features
        return {**collate([{name: row[name] for name in ("input_ids", "labels")}]), "weight": row["weight"]}

    rows = [row | {"weight": index / 2} for index, row in enumerate(ROWS)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "remove_unused_columns": False}
    reference = plain.copy_of(tiny.model())
    scores, _ = plain.logprobs(reference, [plain.encode(**row) for row in ROWS])
    loss = -sum(index / 2 * row.sum() for index, row in enumerate(scores)) / sum(map(len, scores))
    plain.assert_same_step(make(Weighted, tmp_path, rows, None, settings, data_collator=with_weight), reference, loss)


def test_compute_metrics_pads_evaluation_alone(tmp_path, capsys):
    def accuracy(prediction):
        predicted, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
        assert [int((row != -100).sum()) for row in labels] == [length + 1 for length in tiny.LENGTHS]
        return {"accuracy": np.mean((predicted == labels)[labels != -100])}

    arguments = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    settings = {"max_steps": 6, "batch_size": 5, "per_device_eval_batch_size": 2, "eval_strategy": "steps"}
    trainer = make(SFTTrainer, tmp_path, settings=settings, eval_dataset=ROWS, **arguments)
    trainer.train()
    assert tiny.logged(trainer, "eval_accuracy") == pytest.approx(tiny.logged(trainer, "eval_mean_token_accuracy"))
    assert tiny.logged(trainer, "eval_accuracy")[-1] > 0
    said = capsys.readouterr().err
    assert "padded" not in said and "Evaluation pads its rows" in said
    assert "eval_accuracy" in runs.metrics(tmp_path)[-1]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_dpo_loss_written_for_trl(adapter, tmp_path):
    class OwnDPO(DPOTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            def logps(network):
                logits = network(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
                scores = logits[:, :-1].log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
                return scores * inputs["completion_mask"][:, 1:]

            chosen, rejected = (logps(model) - logps(self.ref_model)).sum(1).chunk(2)
            return -F.logsigmoid(self.beta * (chosen - rejected)).mean()

    model, rows = steps.build("dpo", adapter=adapter), tiny.preference_rows()
    before = plain.copy_of(model)
    trainer = make(OwnDPO, tmp_path, rows, model, SPLIT)
    moved, reference = steps.drift(model, before)
    plain.assert_same_step(trainer, moved, plain_losses.dpo(moved, reference, rows))


def test_a_grpo_override_sees_every_completion_and_can_change_the_advantages(tmp_path):
    seen = []

    class Flipped(GRPOTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            seen.extend(inputs["advantages"].tolist())
            assert inputs["prompt_mask"][:, -1].all() and inputs["completion_mask"][:, 0].all()
            return super().compute_loss(model, inputs | {"advantages": -inputs["advantages"]})

    model, settings = tiny.model(), SPLIT | {"num_generations": 4}
    reference = plain.copy_of(model)
    trainer, sequences = steps.on_fixed_samples(Flipped, model, tmp_path, settings, steps.GROUP_REWARDS)
    loss = plain_losses.grpo(reference, plain.copy_of(model), sequences, -steps.GROUP_REWARDS, steps.LIMIT)
    plain.assert_same_step(trainer, reference, loss)
    assert len(seen) == 8 and seen.count(0) == 2


def test_model_train_in_an_override_does_not_bring_dropout_back(tmp_path):
    class Trains(DPOTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            assert model.training
            model.train()
            return super().training_step(model, inputs, num_items_in_batch)

    trainer = make(Trains, tmp_path, tiny.preference_rows(), tiny.model("gpt2", resid_pdrop=0.5))
    assert trainer.train().training_loss == pytest.approx(np.log(2), abs=1e-5)


def test_an_override_of_evaluate_picks_the_best_model(tmp_path):
    class Scored(SFTTrainer):
        def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
            return metrics | {"eval_score": -abs(self.state.global_step - 2)}

    settings = {"max_steps": 3, "eval_strategy": "steps", "save_strategy": "best", "metric_for_best_model": "score"}
    trainer = make(Scored, tmp_path, settings=settings, eval_dataset=ROWS[:1])
    trainer.train()
    assert trainer.state.best_global_step == 2 and "test_loss" in SFTTrainer.evaluate(trainer, None, "test")


def two_rates(model):
    matrices, others = (
        [weight for weight in model.parameters() if (weight.ndim == 2) == kind] for kind in (True, False)
    )
    return torch.optim.RMSprop([{"params": matrices}, {"params": others, "lr": 1e-2}], lr=1e-3, momentum=0.5)


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-3, 1e-2], total_steps=5)


class MakesOptimizer(SFTTrainer):
    def create_optimizer(self):
        self.optimizer = two_rates(self.model)

    def create_scheduler(self, num_training_steps, optimizer=None):
        return one_cycle(optimizer)


def with_optimizer(how, folder, callbacks=None, **settings):
    model, settings = tiny.model(), {"max_steps": 4} | settings
    if how == "override":
        return make(MakesOptimizer, folder, ROWS, model, settings, callbacks=callbacks)
    optimizer = two_rates(model)
    return make(
        SFTTrainer, folder, ROWS, model, settings, callbacks=callbacks, optimizers=(optimizer, one_cycle(optimizer))
    )


@pytest.mark.parametrize("how", ["argument", "override"])
def test_a_users_optimizer_and_scheduler_equal_a_plain_loop(how, tmp_path, capsys):
    trainer, reference = with_optimizer(how, tmp_path), plain.copy_of(tiny.model())
    trainer.train()
    optimizer = two_rates(reference)
    scheduler = one_cycle(optimizer)
    for entry in trainer.state.log_history[:4]:
        loss = plain.sft_loss(reference, ROWS)
        assert (entry["loss"], entry["learning_rate"]) == pytest.approx(
            (loss.item(), scheduler.get_last_lr()[0]), rel=1e-4
        )
        loss.backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert "padded" not in capsys.readouterr().err
    assert set(trainer.optimizer.state) == set(trainer.model.parameters())


@pytest.mark.parametrize("how", ["argument", "override"])
def test_a_users_optimizer_steps_fp32_masters_and_resumes_exactly(how, tmp_path):
    settings = {"bf16": True, "save_strategy": "steps", "save_steps": 2}
    unbroken = with_optimizer(how, tmp_path / "unbroken", **settings)
    unbroken.train()
    assert {state["square_avg"].dtype for state in unbroken.optimizer.state.values()} == {torch.float32}
    with pytest.raises(runs.Crash):
        with_optimizer(how, tmp_path / "run", [runs.crash_after(3)], **settings).train()
    resumed = with_optimizer(how, tmp_path / "run", **settings)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0)
    with pytest.raises(BurnishError, match="was RMSprop, is 32-bit"):
        make(SFTTrainer, tmp_path / "run", settings=settings).train(resume_from_checkpoint=True)


def test_an_optimizer_without_a_scheduler_follows_the_settings_from_its_own_rate(tmp_path):
    trainer = make(
        SFTTrainer, tmp_path, settings={"max_steps": 2}, optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.5})
    )
    for _ in range(2):
        trainer.train()
        assert tiny.logged(trainer, "learning_rate") == [0.5, 0.25] and type(trainer.optimizer) is torch.optim.SGD


def test_an_override_can_adjust_the_default_optimizer(tmp_path):
    class FrozenNorms(SFTTrainer):
        def create_optimizer(self, model=None):
            super().create_optimizer().param_groups[1]["lr"] = 0
            return self.optimizer

    trainer = make(FrozenNorms, tmp_path, settings={"save_strategy": "steps", "max_steps": 2})
    trainer.train()
    assert (trainer.model.model.norm.weight == 1).all() and tiny.logged(trainer)[1] < tiny.logged(trainer)[0]
    assert "optimizer_state" not in json.loads((tmp_path / "checkpoint-2" / "checkpoint.json").read_bytes())


def test_optimizers_that_cannot_work_are_refused(tmp_path):
    model = tiny.model()
    own = torch.optim.SGD(model.parameters())
    for arguments, message in [
        ({"optimizers": (torch.optim.SGD(tiny.model().parameters()), None)}, "parameters of the trainer's model"),
        ({"optimizers": (own, torch.optim.lr_scheduler.ReduceLROnPlateau(own))}, "follows the step"),
        ({"optimizers": (own, one_cycle(two_rates(model)))}, "belongs to another optimizer"),
        ({"optimizers": (own, None), "peft_config": LoraConfig(r=2)}, "in create_optimizer"),
    ]:
        with pytest.raises(BurnishError, match=message):
            make(SFTTrainer, tmp_path, model=model, **arguments)


@pytest.mark.parametrize(
    ("base", "name"),
    [
        ("DPO", "_compute_loss"),
        ("DPO", "concatenated_forward"),
        ("KTO", "get_train_dataloader"),
        ("GRPO", "get_eval_dataloader"),
        ("SFT", "prediction_step"),
        ("SFT", "_prepare_inputs"),
        ("GRPO", "_generate_and_score_completions"),
        ("SAE", "compute_loss"),
    ],
)
def test_an_override_that_would_be_ignored_is_refused(base, name):
    mixin = type("Mixin", (), {name: lambda self, *args, **kwargs: None})
    with pytest.raises(BurnishError, match=f"Mine overrides {name}"):
        type("Mine", (mixin, getattr(burnish, f"{base}Trainer")), {})("no such model")


def test_an_override_with_another_signature_is_refused():
    class Old(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False): ...

    with pytest.raises(BurnishError, match=r"Old\.compute_loss must have the signature.*num_items_in_batch"):
        Old("no such model")


@pytest.mark.parametrize(
    ("loss", "message"),
    [(lambda loss: loss.item(), "scalar tensor, not a float"), (lambda loss: loss.detach(), "has no gradient")],
)
def test_a_loss_that_cannot_train_is_reported(loss, message, tmp_path):
    trainer = make(SFTTrainer, tmp_path, compute_loss_func=lambda *args, **kwargs: loss(token_loss(*args, **kwargs)))
    with pytest.raises(BurnishError, match=message):
        trainer.train()


def test_a_plain_backward_is_refused_where_it_would_miss_the_loss_scale(tmp_path):
    with pytest.raises(BurnishError, match=r"must call self\.accelerator\.backward"):
        make(PlainBackward, tmp_path, settings={"fp16": True}).train()


def test_a_lazy_trainer_is_set_up_in_stages(llama, tmp_path):
    trainer = make(SFTTrainer, tmp_path, model=llama, lazy=True)
    trainer.setup_data()
    assert len(trainer.train_examples) == 8 and trainer.model is None
    trainer.setup_models()
    trainer.setup_training()
    reference = plain.copy_of(tiny.model())
    loss, gradients = trainer.compute_gradients(trainer.train_examples)
    assert loss == pytest.approx(plain.sft_loss(reference, ROWS).item(), rel=1e-5)
    torch.testing.assert_close(gradients, plain.gradients(reference, plain.sft_loss(reference, ROWS)))


def test_a_lazy_trainer_takes_a_dataset_before_its_stages_and_leaves_the_generators_alone(llama, tmp_path):
    trainer = make(SFTTrainer, tmp_path, model=llama, peft_config=LoraConfig(r=2), lazy=True)
    trainer.train_dataset, before = ROWS[:3], torch.get_rng_state()
    trainer.setup_data()
    with pytest.raises(BurnishError, match="first needs setup_data"):
        trainer.train()
    trainer.setup_models()
    trainer.setup_training()
    assert len(trainer.train_examples) == 3 and torch.equal(before, torch.get_rng_state())


def test_rows_that_a_freed_reference_cannot_score_are_refused_and_the_old_ones_stay(tmp_path):
    trainer = make(DPOTrainer, tmp_path, tiny.preference_rows(), settings={"precompute_ref_log_probs": True})
    trainer.train()
    with pytest.raises(BurnishError, match="has freed the reference"):
        trainer.train_dataset = tiny.preference_rows(3)
    with pytest.raises(BurnishError, match="has freed the reference"):
        trainer.evaluate(tiny.preference_rows(3))
    assert len(trainer.train_examples) == 8 and trainer.train().training_loss < np.log(2)


def test_a_subclass_can_bring_its_own_preprocessor(tmp_path):
    class Shortens(SFTTrainer.preprocessor_class):
        def normalize(self, row):
            return super().normalize(replace(row, values=ROWS[0]))

    trainer = make(type("Mine", (SFTTrainer,), {"preprocessor_class": Shortens}), tmp_path)
    assert len({example[0].ids.tobytes() for example in trainer.train_examples}) == 1


def test_the_default_optimizer_frees_its_state_after_training(tmp_path):
    trainer = make(SFTTrainer, tmp_path)
    trainer.train()
    assert not trainer.optimizer.state


def test_missing_rewards_are_reported_before_the_policy_is_loaded(llama, tmp_path):
    trainer = make(GRPOTrainer, tmp_path, tiny.prompt_rows(), llama, {"num_generations": 2}, lazy=True)
    trainer.setup_data()
    with pytest.raises(BurnishError, match="needs reward_funcs"):
        trainer.setup_models()
    assert trainer.model is None
