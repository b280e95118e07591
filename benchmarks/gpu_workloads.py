"""The workloads for a GPU: random weights in real models' shapes, on generated rows."""

import random
from dataclasses import asdict, dataclass, field, replace

from random_models import LLAMA, QWEN, QWEN_SMALL, Shape
from sae_workloads import ReadyActivations
from worker import synchronized_time
from workloads import PostTraining, planned_memory, step_logs


@dataclass(frozen=True, kw_only=True)
class Generated(PostTraining):
    """Every step has rows of the same lengths, with other tokens and in another order, so its work is the same."""

    shape: Shape
    rows: int  # in a step; for GRPO, the samples
    best_rows: int  # in a micro-batch of TRL at its best: about the most that fit in 80 GB without checkpointing
    targets: dict  # the ratio to reach against each peer
    target_share: float | None = None
    shortest: int = 100
    longest: int = 2000
    is_quantized: bool = False
    data: None = None
    settings: dict = field(default_factory=lambda: {"max_length": 2048})

    @property
    def lengths(self):
        """Of a step's rows, with the end token. For GRPO, of its prompts."""
        count, spread = self.rows // self.settings.get("num_generations", 1), self.longest - self.shortest
        return [self.shortest + spread * index // (count - 1) for index in range(count)]

    def step_rows(self, step, by_length=False):
        rng, lengths = random.Random(step), self.lengths
        rows = [self._row(length, rng) for length in lengths]
        return rows if by_length else rng.sample(rows, len(rows))

    def _row(self, length, rng):
        if self.method == "SFT":
            return {"text": self.shape.text(length - 1, rng)}
        if self.method == "GRPO":
            return {"prompt": self.shape.text(length, rng)}
        sizes = {"prompt": length - length // 4, "chosen": length // 4 - 1, "rejected": length // 4 - 1}
        return {column: self.shape.text(size, rng) for column, size in sizes.items()}

    @property
    def operations(self):
        """What a step needs at the least: a shared prompt counts once, and nothing is padded or recomputed."""
        if self.method == "SFT":
            parts = [(0, length, 1) for length in self.lengths]
        elif self.method == "DPO":
            parts = [(length - length // 4, length // 4, 2) for length in self.lengths]
        else:
            samples = self.settings["max_completion_length"], self.settings["num_generations"]
            parts = [(length, *samples) for length in self.lengths]
        scored = sum(count * answer for _, answer, count in parts)
        tokens = scored + sum(prompt for prompt, _, _ in parts)
        attended = sum(prompt**2 / 2 + count * answer * (prompt + answer / 2) for prompt, answer, count in parts)
        training = self.shape.operations(tokens, attended, scored, "frozen" if self.lora_rank else "full")
        # The reference in DPO and the sampler in GRPO make one more forward pass.
        return training + (0 if self.method == "SFT" else self.shape.operations(tokens, attended, scored))

    def run(self, library, tuning, folder, tick):
        """`tuning` is for TRL, and None for burnish."""
        settings = tuning.settings(self.rows) if tuning else {"per_device_train_batch_size": self.rows}
        by_length = tuning and tuning.is_best and not tuning.padding_free  # This saves padding within a step.
        examples = [row for step in range(self.steps) for row in self.step_rows(step, by_length)]
        extras, sampling = {}, []
        if self.is_quantized:
            from transformers import BitsAndBytesConfig

            options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}
            extras["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **options)
        if self.method == "GRPO" and library == "burnish":
            extras["trainer_class"] = _grpo_with_timed_sampler(sampling)
        trainer = self.train(library, settings | {"disable_tqdm": True}, examples, folder, tick, **extras)
        # With random weights a loss says little, so the gradient's norm is compared too. GRPO's samples differ.
        names = ["completions/mean_length"] if self.method == "GRPO" else ["loss", "grad_norm"]
        facts = {"first_step": {name: step_logs(trainer)[0][name] for name in names}}
        if library == "burnish":
            facts |= planned_memory(trainer) | {"operations": self.operations, "paths": _fast_paths(trainer)}
            return facts | ({"sampling": sampling[1:]} if sampling else {})
        return facts | {"settings": asdict(tuning) | {"attention": trainer.model.config._attn_implementation}}


def _fast_paths(trainer):
    runner = trainer.model_wrapper.runner
    return asdict(runner.capabilities) | {"fused": " and ".join(getattr(runner.fused, "paths", ())) or None}


def _grpo_with_timed_sampler(seconds):
    import burnish

    class TimedSampler:
        def __init__(self, sampler):
            self._sampler = sampler

        def sample(self, requests, sampling):
            started = synchronized_time()
            completions = self._sampler.sample(requests, sampling)
            seconds.append(synchronized_time() - started)
            return completions

    class Trainer(burnish.GRPOTrainer):
        def create_sampler(self):
            return TimedSampler(super().create_sampler())

    return Trainer


_LORA = Generated("SFT", shape=LLAMA, lora_rank=16, rows=16, best_rows=4, targets={"trl-best": 1.3, "trl-defaults": 2})
WORKLOADS = {
    "gpu-sft": Generated(
        "SFT",
        shape=QWEN,
        rows=32,
        best_rows=16,
        steps=6,
        targets={"trl-best": 1.3, "trl-defaults": 3},
        target_share=0.45,
    ),
    "gpu-lora": _LORA,
    "gpu-dpo": Generated("DPO", shape=QWEN, rows=16, best_rows=4, steps=6, targets={"trl-best": 2}),
    "gpu-grpo": Generated(
        "GRPO",
        shape=QWEN_SMALL,
        rows=128,
        best_rows=32,
        shortest=500,
        longest=500,
        steps=3,
        settings={"num_generations": 8, "max_completion_length": 512},
        targets={"trl-best": 5, "trl-defaults": 5, "vllm": 0.8},
    ),
    "gpu-sae": ReadyActivations(2304, 65_536, 64, steps=20),
    "gpu-lora-4bit": replace(_LORA, is_quantized=True, best_rows=8),
}
SAE_TARGET = 5
BUDGETS = (16e9, 24e9, 80e9)
TOY_BUDGETS = (1e5, 8e9)  # One is refused.


def toy_shape(shape):
    return replace(
        shape, name=f"toy-{shape.family}", vocabulary=2048, width=64, inner=128, layers=2, heads=2, key_heads=1
    )


def toy(workload):
    """The same workload at a size that takes seconds on a CPU."""
    if isinstance(workload, ReadyActivations):
        return replace(workload, d_in=32, d_sae=256, k=4, batch=64, steps=3)
    workload = replace(workload, shape=toy_shape(workload.shape), rows=8, best_rows=4, shortest=12, longest=60, steps=3)
    if workload.method == "GRPO":
        return replace(workload, longest=12, settings={"num_generations": 4, "max_completion_length": 8})
    return workload
