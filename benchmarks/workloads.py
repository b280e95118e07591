"""What each benchmark runs. One function serves burnish and TRL, since only the import differs."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from statistics import mean

import rows
from sae_workloads import FromText, ReadyActivations
from worker import current_device, timing_callback

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_GROUPS = {"num_generations": 8, "max_completion_length": 64}
_FP32, _BF16_BASE = {"bf16": False}, {"model_init_kwargs": {"dtype": "bfloat16"}}


def _split(rows, parts):
    """TRL's settings for a step of so many micro-batches, without checkpointing."""
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": parts, "gradient_checkpointing": False}


def _settings(best, **others):
    """Trained weights in bf16 are never among them, since those lose small updates."""
    return {"defaults": {}, "best": best, **others}


def length_reward(completions, **columns):
    return [float(len(each if isinstance(each, str) else each[0]["content"])) for each in completions]


class ProductTimer:
    """Sums the seconds of burnish's matrix products in C, for the start-up and then for each step."""

    def __init__(self, library):
        self.steps = [0.0]
        with suppress(ModuleNotFoundError):  # A peer has none, nor has burnish 0.1.0.
            module = import_module(f"{library}.kernels.native.matmul")
            module.matmul = partial(self._time, module.matmul)

    def end_step(self):
        self.steps.append(0.0)

    def _time(self, matmul, *arguments, **options):
        before, started = self.steps[-1], time.perf_counter()  # A product may call itself.
        result = matmul(*arguments, **options)
        self.steps[-1] = before + time.perf_counter() - started
        return result


@dataclass(frozen=True)
class PostTraining:
    method: str
    data: str
    settings: dict
    model: str = SMALL
    lora_rank: int | None = None
    steps: int = 4
    memory_budget: float | None = None  # for burnish
    peer_settings: dict = field(default_factory=dict)
    release_settings: dict = field(default_factory=dict)  # for the other checkout
    data_folder: str | None = None
    steps_per_turn = 1
    peer = "trl"

    def run(self, library, settings, folder, tick):
        products = ProductTimer(library)
        trainer = self.train(library, settings, self._rows(), folder, lambda: (products.end_step(), tick()))
        logs = step_logs(trainer)
        shown = "completions/mean_length" if self.method == "GRPO" else "loss"
        facts = {"result": f"{shown.rpartition('/')[2]} {logs[-1][shown]:.3f}"} | planned_memory(trainer)
        if self.method == "SFT":  # two operations a weight forward, and two or four backward
            facts["products"] = mean(products.steps[2 : self.steps + 1])
            tokens = (logs[-1]["num_tokens"] - logs[0]["num_tokens"]) / (self.steps - 1)
            facts["operations"] = tokens * sum(
                w.numel() * (4 + 2 * w.requires_grad) for w in trainer.model.parameters()
            )
        return facts

    def train(self, library, settings, examples, folder, tick, trainer_class=None, **extras):
        """Train on `examples` in their order, with `settings` over the workload's. Return the trainer."""
        import datasets
        import peft

        settings = self.settings | settings | {"use_cpu": current_device() == "cpu"}
        settings |= {"shuffle_dataset": False} if self.method == "GRPO" else {"train_sampling_strategy": "sequential"}
        if library != self.peer and self.memory_budget is not None:
            settings.setdefault("memory_budget", self.memory_budget)
        module = import_module(library)
        config_class = getattr(module, f"{self.method}Config")
        args = config_class(str(folder), max_steps=self.steps, logging_steps=1, save_strategy="no", **settings)
        if self.method == "GRPO":
            extras["reward_funcs"] = length_reward
        if self.lora_rank:
            extras["peft_config"] = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear")
        trainer_class = trainer_class or getattr(module, f"{self.method}Trainer")
        dataset, callbacks = datasets.Dataset.from_list(examples), [timing_callback(tick)]
        trainer = trainer_class(self.model, args=args, train_dataset=dataset, callbacks=callbacks, **extras)
        trainer.train()
        return trainer

    def _rows(self):
        data = rows.load(self.data, self.data_folder)
        if isinstance(data, str):  # each is longer than max_length
            return [{"text": data[start : start + 48_000]} for start in range(0, 48_000 * self.steps, 48_000)]
        return data[: 8 * self.steps]


class HybridDPO(PostTraining):
    """DPO after long prompts, on random weights: three gated DeltaNet layers to one of attention, as in Qwen3.5."""

    def train(self, library, settings, examples, folder, tick, trainer_class=None, **extras):
        import torch
        import transformers

        heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "linear_key_head_dim": 64}
        heads |= {"linear_value_head_dim": 64, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
        sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 12, "vocab_size": 49_152}
        config = transformers.Qwen3_5TextConfig(**heads, **sizes, tie_word_embeddings=True)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(source := str(folder / "hybrid"))
        transformers.AutoTokenizer.from_pretrained(self.model).save_pretrained(source)
        return PostTraining.train(replace(self, model=source), library, settings, examples, folder, tick)

    def _rows(self):
        lead = rows.load("gsm8k_fewshot_prompts.jsonl", self.data_folder)[0]["prompt"][:-1]
        return [row | {"prompt": lead + row["prompt"]} for row in super()._rows()]


def step_logs(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def planned_memory(trainer):
    """The planner's estimate in gigabytes. A peer has none, nor has burnish 0.1.0 under this name."""
    plan = getattr(trainer, "memory_plan", None)
    return {} if plan is None else {"estimate": sum(plan.breakdown.values()) / 1e9}


WORKLOADS = {
    "sft": PostTraining(
        "SFT", "gsm8k_sft.jsonl", {"per_device_train_batch_size": 8},
        peer_settings=_settings(
            _split(1, 8), two=_split(2, 4), padding_free=_split(4, 2) | {"padding_free": True},
            fp32=_split(1, 8) | _FP32, compiled=_split(1, 8) | {"torch_compile": True},
        ),
    ),
    "sft-lora": PostTraining(
        "SFT", "gsm8k_sft.jsonl", {"per_device_train_batch_size": 8}, LARGER, 16, steps=3,
        peer_settings=_settings(_split(1, 8) | _BF16_BASE, two=_split(2, 4) | _BF16_BASE, fp32_base=_split(1, 8)),
    ),
    "sft-long": PostTraining(
        "SFT", "wikitext2_valid.txt", {"per_device_train_batch_size": 1, "max_length": 8192},
        steps=2, memory_budget=3.5e9,
        peer_settings=_settings({"gradient_checkpointing": True}),  # Without it, TRL needs more than 17 GB.
        release_settings={"memory_budget": 4e9},  # Release 0.1.0 refuses 3.5 GB.
    ),
    "dpo": PostTraining(
        "DPO", "gsm8k_preferences.jsonl", {"per_device_train_batch_size": 4},
        peer_settings=_settings(_split(1, 4), two=_split(2, 2)),
    ),
    "dpo-hybrid": HybridDPO(
        "DPO", "gsm8k_preferences.jsonl", {"per_device_train_batch_size": 2, "max_length": 2048}, steps=2,
        peer_settings=_settings(_split(1, 2)),
    ),
    "grpo": PostTraining(
        "GRPO", "gsm8k_prompts.jsonl", _GROUPS | {"per_device_train_batch_size": 16}, steps=3,
        peer_settings=_settings(_split(4, 4), whole=_split(16, 1), fp32=_split(4, 4) | _FP32),
    ),
    "grpo-long": PostTraining(
        "GRPO", "gsm8k_fewshot_prompts.jsonl", _GROUPS | {"per_device_train_batch_size": 8}, steps=2,
        peer_settings=_settings(_split(1, 8), two=_split(2, 4)),
    ),
    "sae-step": ReadyActivations(),
    "sae-gpt2": FromText(),
}  # fmt: skip
