"""Tokens of the data whose rows the base lacks or never learned."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish import BurnishError, DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import plain
import steps
import tiny
from ranks import Ranks

CHATS = [{"prompt": tiny.chat("q"), "completion": tiny.chat("q", "r")[1:]}]
END, NEW = 4, [f"<x{number}>" for number in range(20)]


def unlearned_base(folder, architecture="llama", row=lambda table: table[-1]):
    model = tiny.model(architecture)
    head = model.get_output_embeddings().weight.data
    head[END] = row(head)
    model.save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def make(model, folder, rows=CHATS, tokenizer=None, lora=None, **fields):
    args = SFTConfig(**tiny.settings(folder, **{"max_steps": 2, "learning_rate": 1e-2} | fields))
    config = None if lora is None else LoraConfig(r=2, **lora)
    return SFTTrainer(model, args, None, rows, None, tokenizer, peft_config=config)


def moved_rows(trainer):
    """Train, and return the rows of the head that have changed."""
    before = trainer.model.get_output_embeddings().weight.detach().clone()
    trainer.train()
    return (trainer.model.get_output_embeddings().weight != before).any(1).nonzero().flatten().tolist()


def assert_same(model, other):
    ids = torch.tensor([[3, 9, END, 40, len(model.get_input_embeddings().weight) - 1, 7]])
    torch.testing.assert_close(model(ids).logits, other(ids).logits, atol=1e-4, rtol=1e-4)


KINDS = {"twin": lambda table: table[-1], "zero": lambda table: 0, "mean": lambda table: table.mean(0)}


@pytest.mark.parametrize(("architecture", "kind"), tiny.covering(["llama", "qwen3"], KINDS))
def test_lora_trains_the_row_of_an_unlearned_token(architecture, kind, tmp_path, capsys):
    base = unlearned_base(tmp_path / "base", architecture, KINDS[kind])
    trainer = make(base, tmp_path / "out", lora={}, merge_adapter=True)
    assert moved_rows(trainer) == [END] and "never learned '<end>', so" in capsys.readouterr().err
    trainer.save_model()
    assert_same(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "out"), trainer.model)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "merged"), trainer.model)


@pytest.mark.parametrize(
    ("method", "architecture"), tiny.covering(["sft", "dpo", "grpo"], ["llama", "qwen3", "gemma2"])
)
def test_the_tiled_head_gives_the_rows_their_plain_gradient(method, architecture, tmp_path):
    rows = list(range(2, 260, 3))
    rows = {"embed_tokens": rows, "lm_head": rows} if architecture == "qwen3" else rows
    config = LoraConfig(r=2, init_lora_weights=False, trainable_token_indices=rows)
    trainer, copy, loss = steps.METHODS[method](get_peft_model(tiny.model(architecture), config), tmp_path, {})
    assert trainer.model_wrapper.head.weight.requires_grad and "token rows" in trainer.memory_plan.breakdown
    plain.assert_same_step(trainer, copy, loss)


def test_rows_that_are_learned_or_not_in_the_data_stay_frozen(llama, tmp_path):
    assert moved_rows(make(llama, tmp_path, lora={})) == []
    assert moved_rows(make(unlearned_base(tmp_path / "base"), tmp_path, tiny.completion_rows(2), lora={})) == []


def test_a_row_that_the_users_choice_leaves_frozen_is_reported(tmp_path, capsys):
    assert moved_rows(make(unlearned_base(tmp_path / "base"), tmp_path, lora={"trainable_token_indices": [3]})) == [3]
    assert "'<end>', and the adapter leaves those rows frozen" in capsys.readouterr().err


def test_the_reference_keeps_the_bases_rows(tmp_path):
    base, rows = unlearned_base(tmp_path / "base"), [{"prompt": tiny.chat("q"), "chosen": CHATS[0]["completion"]}]
    rows[0]["rejected"] = tiny.chat("q", "s")[1:]
    args = DPOConfig(**tiny.settings(tmp_path, max_steps=2, learning_rate=1e-2))
    trainer = DPOTrainer(base, args=args, train_dataset=rows, peft_config=LoraConfig(r=2))
    assert moved_rows(trainer) == [END]
    with trainer._reference.active() as reference:
        assert torch.equal(reference.head.weight, AutoModelForCausalLM.from_pretrained(base).lm_head.weight)
    ids = torch.tensor([[3, 9, END, 40]])
    with trainer.model.disable_adapter():  # This is how a script written for TRL reaches it.
        torch.testing.assert_close(trainer.model(ids).logits, AutoModelForCausalLM.from_pretrained(base)(ids).logits)


def test_a_checkpoint_that_did_not_train_the_rows_resumes(tmp_path, monkeypatch, capsys):
    base = unlearned_base(tmp_path / "base")
    fields = {"save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    fields |= {"metric_for_best_model": "loss", "greater_is_better": True, "eval_fraction": 0.5}  # The first is best.
    with monkeypatch.context() as patch:
        patch.setattr("burnish.models.policy.unlearned_tokens", lambda *arguments: [])
        assert moved_rows(make(base, tmp_path, CHATS * 2, lora={}, **fields)) == []
    resumed = make(base, tmp_path, CHATS * 2, lora={}, max_steps=3, resume_from_checkpoint=True, **fields)
    assert moved_rows(resumed) == [END] and resumed.state.best_global_step == 3
    assert "They are trained from here on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "resized", "lora"), tiny.covering(["llama", "qwen3"], [None, 320], [None, {}], together=2)
)
def test_added_tokens_are_trained_and_saved(architecture, resized, lora, tmp_path):
    """`<x0>` takes a spare row of the embeddings, and `<x19>` has none."""
    base, tokenizer = tiny.save(tmp_path / "base", architecture), tiny.tokenizer()
    tokenizer.add_tokens(NEW)
    model = AutoModelForCausalLM.from_pretrained(base)
    if resized:
        model.resize_token_embeddings(resized, mean_resizing=False)
    trainer = make(model if resized else base, tmp_path / "out", [{"text": "a<x0>b<x19>"}], tokenizer, lora)
    moved, added = moved_rows(trainer), tokenizer.convert_tokens_to_ids(["<x0>", "<x19>"])
    assert set(added) <= set(moved) if lora is None else moved == added
    trainer.save_model()
    assert_same(make(str(tmp_path / "out"), tmp_path / "again").model, trainer.model)


def test_tokens_without_a_row_matter_only_if_the_data_has_them(llama, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(NEW)
    trainer = make(llama, tmp_path, tokenizer=tokenizer)
    assert trainer.model.config.vocab_size == tiny.VOCABULARY
    with pytest.raises(BurnishError, match="'<x19>', for which the model has no embedding"):
        trainer.evaluate([{"text": "a<x19>"}])


def losses_after_saving(base, folder, switch):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(NEW)
    rows, lora = [{"text": "a<x0>b<x19><end>"}], {"init_lora_weights": "pissa"}
    trainer = make(base, folder, rows, tokenizer, lora, merge_adapter=True, save_strategy="steps", **switch)
    trainer.train()
    trainer.save_model()
    return tiny.logged(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_rows_are_trained_and_saved_alike_in_several_processes(architecture, tmp_path):
    base, ranks = unlearned_base(tmp_path / "base", architecture), Ranks(2, tmp_path)
    expected = losses_after_saving(base, tmp_path / "alone", {})
    try:
        for index, switch in enumerate([{}, {"fsdp": True}, {"tp_size": 2}]):
            losses, _ = ranks.call(losses_after_saving, base, tmp_path / str(index), switch)
            assert losses == pytest.approx(expected, rel=1e-4)
    finally:
        ranks.close()


@pytest.mark.slow
def test_a_base_model_learns_to_end_its_turn_under_lora(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    chats = [tiny.chat(f"What is {number} plus 1?", f"It is {number + 1}.") for number in range(9)]
    rows = [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats[:8]]
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=30, learning_rate=1e-3, chat_template_path=f"{name}-Instruct"))
    trainer = SFTTrainer(name, args, train_dataset=rows, peft_config=LoraConfig(r=16, target_modules="all-linear"))
    trainer.train()
    trainer.save_model()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tmp_path)
    text = tokenizer.apply_chat_template(chats[8], tokenize=False).removesuffix("<|im_end|>\n")
    probabilities = model(**tokenizer(text, return_tensors="pt")).logits[0, -1].softmax(0)
    assert probabilities[tokenizer.eos_token_id] > 0.9
