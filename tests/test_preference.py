"""DPO, KTO and reward models, beyond their gradients."""

import math

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from burnish import BurnishError, DPOConfig, KTOConfig, RewardConfig, RewardTrainer
from burnish.data.preference import prompt_and_answers
from burnish.data.rows import Row
from burnish.models.reference import Reference

import plain
import plain_losses
import steps
import tiny

ROWS = tiny.preference_rows()


def make(name, folder, rows=ROWS, model=None, settings=None, **arguments):
    return steps.make(
        name, model or tiny.model(), folder, rows, {"learning_rate": 3e-3} | (settings or {}), **arguments
    )


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Yes it is ", "No", ""),
        ("It is blue", "It is green", "It is"),
        ("It is", "It is not", "It is"),
        ("", "No", ""),
        (tiny.chat("q", "r", "s", "t"), tiny.chat("q", "r", "s", "u"), tiny.chat("q", "r", "s")),
        (tiny.chat("q", "r"), tiny.chat("q", "r", "s", "u"), tiny.chat("q")),
    ],
)
def test_an_inferred_prompt_rebuilds_both_texts(chosen, rejected, prompt):
    found, *answers = prompt_and_answers(Row({"chosen": chosen, "rejected": rejected}, ""))
    assert found == prompt and [found + answer for answer in answers] == [chosen, rejected]


def test_a_prompt_repeated_as_text_is_not_doubled():
    row = Row({"prompt": "q", "chosen": tiny.chat("q", "r"), "rejected": tiny.chat("q", "s")}, "")
    assert prompt_and_answers(row)[0] == tiny.chat("q")


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("DPO", {"chosen": "Yes it is ", "rejected": "No"}, "it has no prompt"),
        ("DPO", {"chosen": "", "rejected": "No"}, "it has no prompt"),
        ("DPO", {"prompt": "q", "chosen": "r"}, "needs a value for 'rejected'"),
        ("DPO", {"chosen": "r", "rejected": tiny.chat("q", "r")}, "must both be text"),
        ("KTO", {"prompt": "q", "completion": "r", "label": "maybe"}, "'label' must be true or false"),
        ("Reward", ROWS[0] | {"margin": "wide"}, "'margin' must be a finite number"),
    ],
)
def test_a_bad_row_is_refused_by_number(name, row, message, tmp_path):
    with pytest.raises(BurnishError, match=f"row 2: .*{message}"):
        make(name, tmp_path, [ROWS[0], row])


def test_identical_pairs_are_counted(tmp_path, capsys):
    rows = [{"prompt": "q", "chosen": "r", "rejected": "r"}, {"prompt": "q", "chosen": "long b", "rejected": "long c"}]
    make("DPO", tmp_path, [*rows, {"prompt": "q", "chosen": "r", "rejected": "s"}], settings={"max_length": 5})
    assert "3 rows kept, 1 truncated, 1 identical, 1 identical once truncated" in capsys.readouterr().err
    with pytest.raises(BurnishError, match="Every pair is identical"):
        make("DPO", tmp_path, rows, settings={"max_length": 5})


def test_a_pairs_prompt_goes_through_the_model_once(tmp_path):
    model, seen = tiny.model(), []
    trainer = make("DPO", tmp_path, [{"prompt": "p" * 50, "chosen": "bb", "rejected": "c"}], model)
    model.model.layers[0].register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[:2]))
    trainer.train()
    assert seen == [(1, 55), (1, 55)]  # the reference, then the policy


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_the_reference_scores_a_row_once_and_the_margin_grows(name, tmp_path, monkeypatch):
    scored, original = [], Reference.logprobs
    monkeypatch.setattr(
        Reference, "logprobs", lambda self, batch: scored.append(len(batch.segments)) or original(self, batch)
    )
    trainer = make(
        name, tmp_path, settings={"max_steps": -1, "num_train_epochs": 4, "batch_size": 4}, eval_dataset=ROWS
    )
    trainer.train()
    assert sum(scored) == {"DPO": 16, "KTO": 32}[name]  # KTO also scores a mismatched answer for each row
    assert trainer.evaluate()["eval_rewards/margins"] > 1


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_precomputing_frees_the_reference_and_changes_nothing(name, tmp_path):
    settings = ({"max_steps": 5, "batch_size": 4, "precompute_ref_log_probs": flag} for flag in (False, True))
    lazy, eager = (make(name, tmp_path, settings=own, eval_dataset=ROWS[:3]) for own in settings)
    assert eager._reference is None
    lazy.train(), eager.train()
    assert tiny.logged(eager) == pytest.approx(tiny.logged(lazy), rel=1e-4)
    assert eager.evaluate()["eval_loss"] == pytest.approx(lazy.evaluate()["eval_loss"], rel=1e-4)
    with pytest.raises(BurnishError, match="has freed the reference"):
        eager.evaluate(ROWS)


@pytest.mark.parametrize(
    ("name", "reference"),
    tiny.covering(["DPO", "KTO"], ["untrained", "by name", "loaded", "adapter", "trained adapter"]),
)
def test_new_rows_are_scored_after_precomputing(name, reference, tmp_path):
    def evaluate(precomputes):
        arguments = {
            "by name": lambda: {"ref_model": tiny.save(tmp_path / "reference", seed=1)},
            "loaded": lambda: {"ref_model": tiny.model(seed=1)},
            "adapter": lambda: {"peft_config": LoraConfig(r=2)},
            "trained adapter": lambda: {"model": steps.build("dpo", adapter=True)},
        }.get(reference, dict)()
        settings = {"precompute_ref_log_probs": precomputes, "batch_size": 4, "learning_rate": 1e-2}
        trainer = make(name, tmp_path, settings=settings, **arguments)
        if reference == "untrained":
            trainer.eval_dataset = ROWS[:3]
        trainer.train()
        assert (trainer._reference is None) == (precomputes and reference in ("untrained", "by name"))
        return trainer.evaluate(None if reference == "untrained" else ROWS[:3])["eval_rewards/chosen"]

    assert 0 != evaluate(True) == pytest.approx(evaluate(False), rel=1e-3)


def test_under_a_new_adapter_the_reference_is_the_base_and_costs_no_memory(tmp_path):
    model = tiny.model()
    base = plain.copy_of(model).requires_grad_(False)
    trainer = make("DPO", tmp_path, model=model, peft_config=LoraConfig(r=4))
    assert not trainer._reference.swapped_weights
    copy, _ = steps.drift(trainer.model, plain.copy_of(trainer.model))
    plain.assert_same_step(trainer, copy, plain_losses.dpo(copy, base, ROWS))


def test_a_trained_adapter_is_its_own_reference(tmp_path):
    trainer = make("DPO", tmp_path, model=steps.build("dpo", adapter=True))
    assert trainer.train().training_loss == pytest.approx(math.log(2))


@pytest.mark.parametrize("by_name", [False, True])
def test_a_users_reference(by_name, tmp_path):
    reference = tiny.model("qwen3", seed=1)
    copy, plain_reference = plain.copy_of(tiny.model()), plain.copy_of(reference).requires_grad_(False)
    trainer = make("DPO", tmp_path, ref_model=tiny.save(tmp_path / "ref", "qwen3", seed=1) if by_name else reference)
    plain.assert_same_step(trainer, copy, plain_losses.dpo(copy, plain_reference, ROWS))


def test_a_reference_with_another_vocabulary_is_refused(tmp_path):
    with pytest.raises(BurnishError, match="another vocabulary: vocab_size is 300"):
        make("DPO", tmp_path, ref_model=tiny.model(vocab_size=300))
    folder = tiny.save(tmp_path / "ref")
    file = tmp_path / "ref" / "tokenizer.json"
    swapped = file.read_text(encoding="utf-8").replace('"x":', '"@@":').replace('"y":', '"x":').replace('"@@":', '"y":')
    file.write_text(swapped, encoding="utf-8")
    with pytest.raises(BurnishError, match="2 of its ids mean other tokens"):
        make("DPO", tmp_path, ref_model=folder)


def test_ktos_kl_estimate_covers_the_whole_step(tmp_path):
    rows = [row | {"label": True} for row in tiny.completion_rows()]
    trainers = [
        make("KTO", tmp_path, rows, settings={"max_steps": 3, "micro_batch_tokens": tokens}) for tokens in (1, 9999)
    ]
    for trainer in trainers:
        trainer.train()
    assert tiny.logged(trainers[0], "kl")[-1] > 1
    for name in ("kl", "loss", "grad_norm"):
        assert tiny.logged(trainers[0], name) == pytest.approx(tiny.logged(trainers[1], name), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("disabled", [True, False])
def test_disable_dropout(disabled, tmp_path):
    trainer = make("DPO", tmp_path, model=tiny.model("gpt2", resid_pdrop=0.3), settings={"disable_dropout": disabled})
    assert (trainer.train().training_loss == pytest.approx(math.log(2))) == disabled


@pytest.mark.parametrize(("pad", "adapter"), [("<pad>", False), ("<eos>", False), ("<pad>", True)])
def test_a_reward_model_learns_and_opens_as_a_classifier(pad, adapter, llama, tmp_path):
    args = RewardConfig(**tiny.settings(tmp_path, max_steps=12, learning_rate=1e-2, pad_token=pad))
    trainer = RewardTrainer(llama, args, None, ROWS, ROWS, peft_config=LoraConfig(r=4) if adapter else None)
    trainer.train()
    trainer.save_model()
    metrics, tokenizer = trainer.evaluate(), AutoTokenizer.from_pretrained(tmp_path)
    auto = AutoPeftModelForSequenceClassification if adapter else AutoModelForSequenceClassification
    model = auto.from_pretrained(tmp_path, **{"num_labels": 1} if adapter else {})
    texts = [row["prompt"] + row[side] + "<eos>" for row in ROWS for side in ("chosen", "rejected")]
    chosen, rejected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2).T
    assert metrics["eval_accuracy"] == 1
    assert (chosen - rejected).mean().item() == pytest.approx(metrics["eval_margin"], rel=1e-4)


def test_an_encoder_can_be_a_reward_model(tmp_path):
    options = {"num_labels": 1, "intermediate_size": 48, "auto": AutoModelForSequenceClassification}
    plain.assert_same_step(*steps.reward(tiny.model("bert", **options), tmp_path, {"micro_batch_tokens": 200}))


def test_long_pairs_are_dropped_from_reward_training(llama, capsys):
    RewardTrainer(llama, RewardConfig(max_length=100), train_dataset=ROWS)
    assert "7 rows kept, 1 dropped (1 longer than max_length=100)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        (DPOConfig, {"loss_type": ["ipo", "sft"], "loss_weights": [1]}, "loss_weights has 1 values"),
        (DPOConfig, {"loss_type": "exo_pair"}, "needs label_smoothing"),
        (DPOConfig, {"loss_type": "sigmod"}, "it should be 'sigmoid'"),
        (DPOConfig, {"sync_ref_model": True, "precompute_ref_log_probs": True}, "changes the reference"),
        (DPOConfig, {"loss_type": "aot", "use_weighting": True}, "the aot loss takes apart"),
        (KTOConfig, {"batch_size": 1}, "batch size of 2 or more"),
    ],
)
def test_bad_settings(config, fields, message):
    with pytest.raises(BurnishError, match=message):
        config(**fields)


def test_a_users_reference_keeps_its_precision(tmp_path):
    reference = tiny.model(seed=1)
    make("DPO", tmp_path, settings={"bf16": True}, ref_model=reference).train()
    torch.testing.assert_close(reference.state_dict(), tiny.model(seed=1).state_dict(), atol=0, rtol=0)
