"""The collators and functions that scripts import from `trl.trainer`."""

from importlib import import_module

import pytest
import torch
from datasets import Dataset
from test_subclassing import ROWS, make

import burnish
from burnish import BurnishError
from burnish.trainer import dpo_trainer, reward_trainer, sft_trainer, utils

import seeing
import steps
import tiny

TOKENS = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [8, 9], "labels": [8, 9]}]
PAIRS = [
    {"prompt_ids": [5, 6, 7], "chosen_ids": [8, 9], "rejected_ids": [4], "margin": 0.5, "ref_chosen_logps": -1.5},
    {"prompt_ids": [3], "chosen_ids": [7], "rejected_ids": [8, 9, 5], "margin": 0.0, "ref_chosen_logps": -2.0},
]
LOGITS = torch.randn(2, 3, 7, generator=torch.Generator().manual_seed(0))
INDEX = torch.tensor([[0, 6, 2], [3, 3, 1]])


@pytest.mark.parametrize(
    ("trainer_class", "collator"),
    [
        (burnish.SFTTrainer, sft_trainer.DataCollatorForLanguageModeling(0, padding_free=True)),
        (burnish.SFTTrainer, sft_trainer.DataCollatorForLanguageModeling(0, False, True, 16)),
        (burnish.DPOTrainer, dpo_trainer.DataCollatorForPreference(0, pad_to_multiple_of=16)),
        (burnish.RewardTrainer, reward_trainer.DataCollatorForPreference(0, pad_to_multiple_of=16)),
    ],
)
def test_a_collator_gives_the_gradient_of_packed_rows(trainer_class, collator, llama, tmp_path):
    rows = ROWS[:3] if trainer_class is burnish.SFTTrainer else tiny.preference_rows(3)
    results = []
    for given in (None, collator):
        trainer = make(trainer_class, tmp_path, rows, llama, data_collator=given)
        results.append(trainer.compute_gradients(list(trainer.train_examples)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_functions_agree_with_torch():
    wanted = torch.distributions.Categorical(logits=LOGITS)
    torch.testing.assert_close(utils.selective_log_softmax(LOGITS, INDEX), wanted.log_prob(INDEX))
    torch.testing.assert_close(utils.entropy_from_logits(LOGITS, 4), wanted.entropy())
    assert utils.pad([INDEX[0], INDEX[1, :1]], -1, "left", 2).tolist() == [[-1, 0, 6, 2], [-1, -1, -1, 3]]
    with pytest.raises(BurnishError, match="padding_side"):
        utils.pad([INDEX], padding_side="both")
    utils.disable_dropout_in_model(model := torch.nn.Sequential(torch.nn.Dropout(0.9)))
    assert torch.equal(model(LOGITS), LOGITS)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("path", "arguments", "rows"),
    [
        ("utils.pad", ([LOGITS[0], LOGITS[1, :2, :4]], 9, "left", 4), None),
        ("utils.selective_log_softmax", (LOGITS, INDEX, 0.7, INDEX > 1), None),
        ("utils.selective_log_softmax", (LOGITS, torch.stack([INDEX, INDEX // 2], -1)), None),
        ("utils.selective_log_softmax", (LOGITS[0], INDEX[0]), None),
        ("utils.entropy_from_logits", (LOGITS[0, 0],), None),
        ("sft_trainer.DataCollatorForLanguageModeling", (1,), [{"input_ids": row["input_ids"]} for row in TOKENS]),
        ("sft_trainer.DataCollatorForLanguageModeling", (1, False, True, 4), TOKENS),
        ("sft_trainer.DataCollatorForLanguageModeling", (1, True), TOKENS),
        ("dpo_trainer.DataCollatorForPreference", (1, 4), PAIRS),
        ("dpo_trainer.DataCollatorForPreference", (1, 3, "keep_end", 4), PAIRS),
        ("reward_trainer.DataCollatorForPreference", (1, 4), PAIRS),
    ],
)
def test_the_results_are_trls(path, arguments, rows):
    module, name = path.split(".")
    ours, theirs = (getattr(import_module(f"{side}.trainer.{module}"), name)(*arguments) for side in ("burnish", "trl"))
    if rows is not None:  # TRL also gives the boundaries of joined sequences, for flash attention.
        ours, theirs = ours(rows), theirs(rows)
        theirs = {name: values for name, values in theirs.items() if not name.endswith(("_q", "_k", "seq_idx"))}
    torch.testing.assert_close(ours, theirs)


def test_a_grpo_loss_can_be_written_with_trls_helper(tmp_path):
    class Reinforce(burnish.GRPOTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            ids, mask = (torch.cat([inputs[f"prompt_{n}"], inputs[f"completion_{n}"]], 1) for n in ("ids", "mask"))
            length = inputs["completion_ids"].shape[1]
            logps, _, _ = self._get_per_token_logps_and_entropies(model, ids, mask, length, pixel_values=None)
            return -(logps * inputs["advantages"][:, None]).sum() / inputs["num_items_in_batch"]

    settings, gradients = {"num_generations": 4, "temperature": 0.7}, []
    for cls in (burnish.GRPOTrainer, Reinforce):
        trainer, _ = steps.on_fixed_samples(cls, tiny.model(), tmp_path, settings, steps.GROUP_REWARDS)
        gradients.append(trainer.compute_gradients(list(trainer.train_examples))[1])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_collator_gets_the_columns_of_rows_with_images(tmp_path):
    rows, seen = seeing.completion_rows(2)[1:], []

    def collate(features):
        seen.extend(feature["images"][0].size for feature in features)
        return sft_trainer.DataCollatorForLanguageModeling(0)([{"input_ids": [5, 6]}])

    args = burnish.SFTConfig(**tiny.settings(tmp_path, max_steps=1))
    processor = seeing.processor("idefics3")
    burnish.SFTTrainer(seeing.model("idefics3"), args, collate, Dataset.from_list(rows), None, processor).train()
    assert seen == [rows[0]["images"][0].size]
