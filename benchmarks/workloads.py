"""What each benchmark runs. One function serves burnish and TRL, since only the import differs."""

from dataclasses import dataclass, field
from importlib import import_module

import rows
from sae_workloads import FromText, ReadyActivations

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_ONE_ROW_AT_A_TIME = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
_GROUPS = {"num_generations": 8, "max_completion_length": 64}
_TUNED = {**_ONE_ROW_AT_A_TIME, "gradient_checkpointing": False}


def length_reward(completions, **columns):
    return [float(len(completion[0]["content"])) for completion in completions]


@dataclass(frozen=True)
class PostTraining:
    method: str
    data: str
    settings: dict
    model: str = SMALL
    lora_rank: int | None = None
    steps: int = 4
    memory_budget: str | None = None  # for burnish
    peer_settings: dict = field(default_factory=lambda: {"defaults": {}})
    steps_per_turn = 1
    peer = "trl"

    def run(self, library, variant, data_folder, steps, output_dir, tick):
        """Call `tick` when training begins and after each step. Return facts about the run."""
        import datasets
        import peft
        import transformers

        class Clock(transformers.TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                tick()

            on_step_end = on_train_begin

        settings = self.settings | (self.peer_settings[variant] if library == self.peer else {})
        settings |= {"shuffle_dataset": False} if self.method == "GRPO" else {"train_sampling_strategy": "sequential"}
        settings |= {} if library == self.peer or self.memory_budget is None else {"memory_budget": self.memory_budget}
        module = import_module(library)
        args = getattr(module, f"{self.method}Config")(
            output_dir, max_steps=steps, logging_steps=1, save_strategy="no", use_cpu=_has_no_accelerator(), **settings
        )
        extras = {"reward_funcs": length_reward} if self.method == "GRPO" else {}
        if self.lora_rank:
            extras["peft_config"] = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear")
        dataset = datasets.Dataset.from_list(self._rows(data_folder, steps))
        trainer = getattr(module, f"{self.method}Trainer")(
            self.model, args=args, train_dataset=dataset, callbacks=[Clock()], **extras
        )
        trainer.train()
        logs = [entry for entry in trainer.state.log_history if "loss" in entry]
        shown = "completions/mean_length" if self.method == "GRPO" else "loss"
        facts = {"result": f"{shown.rpartition('/')[2]} {logs[-1][shown]:.3f}"}
        if self.method == "SFT":  # two operations a weight forward, and two or four backward
            tokens = (logs[-1]["num_tokens"] - logs[0]["num_tokens"]) / (steps - 1)
            facts["operations"] = tokens * sum(
                w.numel() * (4 + 2 * w.requires_grad) for w in trainer.model.parameters()
            )
        return facts

    def _rows(self, folder, steps):
        data = rows.load(self.data, folder)
        if isinstance(data, str):  # each is longer than max_length
            return [{"text": data[start : start + 48_000]} for start in range(0, 48_000 * steps, 48_000)]
        return data[: 8 * steps]


def _has_no_accelerator():
    import torch

    return not torch.accelerator.is_available()


WORKLOADS = {
    "sft": PostTraining(
        "SFT",
        "gsm8k_sft.jsonl",
        {"per_device_train_batch_size": 8},
        peer_settings={"defaults": {}, "tuned": _TUNED, "tuned, fp32": _TUNED | {"bf16": False}},
    ),
    "sft-lora": PostTraining("SFT", "gsm8k_sft.jsonl", {"per_device_train_batch_size": 8}, LARGER, 16, steps=3),
    "sft-long": PostTraining(
        "SFT",
        "wikitext2_valid.txt",
        {"per_device_train_batch_size": 1, "max_length": 8192},
        steps=2,
        memory_budget="4GB",
    ),
    "dpo": PostTraining("DPO", "gsm8k_preferences.jsonl", {"per_device_train_batch_size": 4}),
    "grpo": PostTraining("GRPO", "gsm8k_prompts.jsonl", _GROUPS | {"per_device_train_batch_size": 16}, steps=3),
    "grpo-long": PostTraining(
        "GRPO", "gsm8k_fewshot_prompts.jsonl", _GROUPS | {"per_device_train_batch_size": 8}, steps=2
    ),
    "sae-step": ReadyActivations(),
    "sae-gpt2": FromText(),
}
