"""For each method, a trainer that is about to take one step, a plain copy of its model, and that step's plain loss.

A step has eight of what the method's batch size counts.
"""

from functools import partial

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

import burnish
from burnish.distributed.sharding import shard_of, to_local
from burnish.rollout.requests import Completion

import plain
import plain_losses
import tiny

LIMIT = 30  # the completions that reach it are truncated


def build(method, architecture="llama", adapter=False, **changes):
    """An adapter is one that has been trained already."""
    options = {"auto": AutoModelForSequenceClassification, "num_labels": 1} if method == "reward" else {}
    model = tiny.model(architecture, **options, **changes)
    config = LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="SEQ_CLS" if options else None
    )
    return get_peft_model(model, config) if adapter else model


def make(trainer_class, model, folder, rows, settings, sampler=None, **arguments):
    """Make a trainer from its class or its method's name. The setting "padded" overrides `compute_loss`."""
    base = getattr(burnish, f"{trainer_class}Trainer") if isinstance(trainer_class, str) else trainer_class
    settings = {"max_steps": 1, "max_grad_norm": 0} | settings
    overrides = {"create_sampler": lambda self: sampler} if sampler else {}
    if settings.pop("padded", False):

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.padded_batches += 1
            return base.compute_loss(self, model, inputs, return_outputs, num_items_in_batch)

        overrides |= {"compute_loss": compute_loss, "padded_batches": 0}
    args = base.config_class(**tiny.settings(folder, **settings))
    arguments = {"train_dataset": rows, "processing_class": tiny.tokenizer()} | arguments
    return type(base.__name__, (base,), overrides)(model, args=args, **arguments)


def drift(model, reference, objective=None):
    """Move a model, which may be sharded by now, away from the plain copy of what its trainer took as the reference.

    The move is random, and also raises `objective(model)`. Return a plain copy of the moved model, and the reference.
    """
    copy, noise = plain.copy_of(reference), torch.Generator().manual_seed(5)
    if objective is not None:
        objective(copy).backward()
        torch.nn.utils.clip_grad_norm_(copy.parameters(), 0.2)
        torch.optim.SGD(copy.parameters(), lr=1, maximize=True).step()
        copy.zero_grad()
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    for weight, moved in zip(model.parameters(), copy.parameters(), strict=True):
        if weight.requires_grad:
            moved.data += 0.01 * torch.randn(moved.shape, generator=noise).to(moved.device)
            to_local(weight).copy_(shard_of(moved.data, weight))
    return copy, reference.requires_grad_(False)


def sft(model, folder, switch, **options):
    rows, copy = tiny.completion_rows(), plain.copy_of(model)
    return make("SFT", model, folder, rows, switch | options), copy, plain.sft_loss(copy, rows, **options)


def dpo(model, folder, switch, **options):
    before = plain.copy_of(model)
    rows = tiny.preference_rows()
    trainer = make("DPO", model, folder, rows, switch | options)
    copy, reference = drift(model, before)
    return trainer, copy, plain_losses.dpo(copy, reference, rows, **options)


def kto(model, folder, switch, **options):
    before = plain.copy_of(model)
    rows = [row | {"label": index % 3 > 0} for index, row in enumerate(tiny.completion_rows())]
    trainer = make("KTO", model, folder, rows, switch | options)
    rows = [rows[index] for index in np.random.default_rng(42).permutation(8)]
    copy, reference = drift(model, before, partial(plain_losses.mismatched_logps, rows=rows))  # or the KL clamps to 0
    return trainer, copy, plain_losses.kto(copy, reference, rows, **options)


def orpo(model, folder, switch, **options):
    rows, copy = tiny.preference_rows(), plain.copy_of(model)
    return make("ORPO", model, folder, rows, switch | options), copy, plain_losses.orpo(copy, rows, **options)


def reward(model, folder, switch, **options):
    rows = [row | {"margin": index / 4} for index, row in enumerate(tiny.preference_rows())]
    copy = plain.copy_of(model)
    return make("Reward", model, folder, rows, switch | options), copy, plain_losses.reward(copy, rows, **options)


class FixedSampler:
    """Gives samples of set lengths, and remembers them as `plain` wants them."""

    def __init__(self, prompts, size):
        lengths = np.minimum(np.resize(tiny.LENGTHS, (len(prompts), size)), LIMIT)
        ids = np.random.default_rng(0).integers(5, 260, (len(prompts), size, LIMIT), dtype=np.int32)
        self.samples = [
            [
                Completion(row[:n], np.zeros(n, np.float32), np.ones(n, np.float32), n == LIMIT)
                for row, n in zip(*group, strict=True)
            ]
            for group in zip(ids, lengths, strict=True)
        ]
        starts = [tiny.tokenizer().encode(row["prompt"]) for row in prompts]
        self.sequences = [
            (start + completion.ids.tolist(), len(start))
            for start, group in zip(starts, self.samples, strict=True)
            for completion in group
        ]

    def sample(self, requests, sampling):
        return self.samples


def on_fixed_samples(name, model, folder, settings, rewards, **arguments):
    """`rewards` is [prompts, samples]."""
    rows = [row | {"row": index} for index, row in enumerate(tiny.prompt_rows(len(rewards)))]
    if name != "Distillation":
        arguments["reward_funcs"] = lambda row, **_: rewards[row[:: rewards.shape[1]]].flatten()
    settings = {"shuffle_dataset": False, "max_completion_length": LIMIT} | settings
    sampler = FixedSampler(rows, rewards.shape[1])
    return make(name, model, folder, rows, settings, sampler, **arguments), sampler.sequences


GROUP_REWARDS = torch.tensor([[1.0, 0.0, 0.5, 0.5], [2.0, -1.0, 0.25, 3.0]])  # two samples have no advantage


def grouped(name, loss, model, folder, switch, **options):
    before = plain.copy_of(model)
    trainer, sequences = on_fixed_samples(name, model, folder, switch | options | {"num_generations": 4}, GROUP_REWARDS)
    copy, reference = drift(model, before)
    return trainer, copy, loss(copy, reference, sequences, GROUP_REWARDS, LIMIT, **options)


def online_dpo(model, folder, switch, **options):
    before = plain.copy_of(model)
    rewards = torch.tensor([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0], [-1.0, -3.0]]).repeat(2, 1)
    trainer, sequences = on_fixed_samples("OnlineDPO", model, folder, switch | options, rewards)
    copy, reference = drift(model, before)
    return trainer, copy, plain_losses.online_dpo(copy, reference, sequences, rewards, **options)


def distillation(model, folder, switch, teacher="gemma2", **options):
    teacher, copy = tiny.model(teacher, seed=1, hidden_size=48), plain.copy_of(model)
    plain_teacher = plain.copy_of(teacher).requires_grad_(False)
    trainer, sequences = on_fixed_samples(
        "Distillation", model, folder, switch | options, torch.zeros(8, 1), teacher_model=teacher
    )
    return trainer, copy, plain_losses.distillation(copy, plain_teacher, sequences, **options)


METHODS = {
    "sft": sft,
    "dpo": dpo,
    "kto": kto,
    "orpo": orpo,
    "reward": reward,
    "grpo": partial(grouped, "GRPO", plain_losses.grpo),
    "rloo": partial(grouped, "RLOO", plain_losses.rloo),
    "online_dpo": online_dpo,
    "distillation": distillation,
}
