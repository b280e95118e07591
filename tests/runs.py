"""A short run of each method, with dropout and two shuffled epochs, that can be stopped and resumed."""

import json
import re
from pathlib import Path

import torch
from peft import LoraConfig, PromptEncoderConfig
from transformers import AutoModelForSequenceClassification

import burnish

import tiny

STEPS = 8
_SAMPLING = {"max_completion_length": 5}
_ENTROPY = {"use_adaptive_entropy": True, "entropy_target": 9, "entropy_coef_delta": 0.1, "top_entropy_quantile": 0.5}
_SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 3}
_SAES = {"d_sae": 48, "k": [3, 6], "train_batch_size_tokens": 32, "n_batches_in_buffer": 2, "dead_after_tokens": 64}
# name: (trainer, rows, settings)
RUNS = {
    "sft": ("SFT", tiny.completion_rows, {"micro_batch_tokens": 40}),
    "sft in bf16": ("SFT", tiny.completion_rows, {"bf16": True}),
    "sft in fp16": ("SFT", tiny.completion_rows, {"fp16": True}),
    "sft with 8-bit moments": ("SFT", tiny.completion_rows, {"optim": "adamw_8bit"}),
    "sft with adafactor": ("SFT", tiny.completion_rows, {"optim": "adafactor"}),
    "sft with sgd": ("SFT", tiny.completion_rows, {"optim": "sgd"}),
    "sft with neftune": ("SFT", tiny.completion_rows, {"neftune_noise_alpha": 5, "label_smoothing_factor": 0.1}),
    "sft with lora": ("SFT", tiny.completion_rows, {}),
    "sft with p-tuning": ("SFT", tiny.completion_rows, {}),
    "sft of experts": ("SFT", tiny.completion_rows, {}),
    "dpo": ("DPO", tiny.preference_rows, {"disable_dropout": False}),
    "dpo with lora": ("DPO", tiny.preference_rows, {"precompute_ref_log_probs": True}),
    "dpo with a synced reference": ("DPO", tiny.preference_rows, _SYNCED | {"bf16": True}),
    "rloo with a synced reference": ("RLOO", lambda: tiny.prompt_rows(4), _SAMPLING | _SYNCED),
    "kto": ("KTO", lambda: tiny.preference_rows(4), {}),
    "orpo": ("ORPO", tiny.preference_rows, {}),
    "reward": ("Reward", tiny.preference_rows, {}),
    "grpo": ("GRPO", lambda: tiny.prompt_rows(2), _SAMPLING | {"beta": 0.1, "num_generations": 2, "num_iterations": 2}),
    "grpo with adaptive entropy": ("GRPO", lambda: tiny.prompt_rows(4), _SAMPLING | _ENTROPY | {"num_generations": 2}),
    "rloo": ("RLOO", lambda: tiny.prompt_rows(4), _SAMPLING | {"dynamic_sampling": True}),
    "online dpo": ("OnlineDPO", tiny.prompt_rows, _SAMPLING),
    "distillation": ("Distillation", tiny.completion_rows, _SAMPLING | {"lmbda": 0.5}),
    **{
        f"{kind} saes": ("SAE", tiny.completion_rows, _SAES | {"architecture": kind})
        for kind in ("topk", "jumprelu", "gated")
    },
}


def noisy_reward(completion_ids, **columns):
    return [sum(ids) % 7 + torch.rand(()).item() for ids in completion_ids]


def make(name, folder, rows=None, callbacks=None, dropout=0.1, **changes):
    kind, make_rows, own = RUNS[name]
    usual = {"max_steps": STEPS, "learning_rate": 3e-3, "save_strategy": "steps", "save_steps": 2, "warmup_steps": 2}
    usual |= {} if kind == "SAE" else {"batch_size": 2}
    args = getattr(burnish, f"{kind}Config")(**tiny.settings(folder, **usual | own | changes))
    options = {"auto": AutoModelForSequenceClassification, "num_labels": 1} if kind == "Reward" else {}
    model = tiny.model("experts" if "experts" in name else "llama", attention_dropout=dropout, **options)
    arguments = {"peft_config": LoraConfig(r=2, lora_dropout=dropout)} if "lora" in name else {}
    arguments |= {"peft_config": PromptEncoderConfig(num_virtual_tokens=3)} if "p-tuning" in name else {}
    arguments |= {"reward_funcs": noisy_reward} if kind in ("GRPO", "RLOO", "OnlineDPO") else {}
    arguments |= {"teacher_model": tiny.model(seed=1)} if kind == "Distillation" else {}
    rows = rows or make_rows()
    arguments |= {
        "train_dataset": rows,
        "eval_dataset": rows[:4],
        "processing_class": tiny.tokenizer(),
        "callbacks": callbacks,
    }
    return getattr(burnish, f"{kind}Trainer")(model, args=args, **arguments)


class Crash(BaseException):
    """Ends a run as a kill would, with no time to save."""


def crash_after(step):
    def crash(control):
        raise Crash

    return tiny.At(step, crash)


def weights(trainer):
    return {
        name: tensor.detach().cpu().clone()
        for name, tensor in (trainer._weights.masters | trainer.checkpoint_tensors()).items()
    }


def metrics(folder):
    """The lines of `metrics.jsonl`, without time and memory."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [
        {name: value for name, value in line.items() if not re.search("runtime|second|memory", name)} for line in lines
    ]
