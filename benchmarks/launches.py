"""Count the operations that an SFT step dispatches on a GPU's path. This needs Triton, but no GPU.

    python benchmarks/launches.py

The model has Qwen2's 24 layers at a tiny width, in bf16, and a step is one row. Every aten operation other than a view
or an allocation counts once, and so does every Triton kernel. On a card, most of them are one launch each.
burnish's kernels run in Triton's interpreter. FlexAttention is compiled as for an H100, but not run.
"""

import os
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from peft import LoraConfig
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from burnish import SFTConfig, SFTTrainer
from burnish.kernels import devices
from burnish.models import probes

import tiny
from flex_on_cpu import as_if_on
from tables import heading, row

TARGETS = {"full": 2000, "LoRA": 2500}
_FREE = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "_local_scalar_dense")
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "aten" and not function.is_view and not function.__name__.startswith(_FREE):
            self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})

    @classmethod
    def ignore_compile_internals(cls):
        return True


@contextmanager
def counting():
    """Yield the counts so far, by name."""
    mode, interpret = Operations(), InterpretedFunction.run

    def own_kernel(kernel, *arguments, **options):
        mode.counts[kernel.fn.__name__] += 1
        with _disable_current_modes():
            return interpret(kernel, *arguments, **options)

    def compiled_kernel(kernel, *arguments, **options):
        mode.counts[kernel.fn.__name__] += 1
        with _disable_current_modes():  # Its outputs are not written, and must not stop the run.
            for tensor in (value for value in arguments if torch.is_tensor(value) and value.is_floating_point()):
                tensor.data.zero_()

    own, compiled = (
        patch.object(InterpretedFunction, "run", own_kernel),
        patch.object(CachingAutotuner, "run", compiled_kernel),
    )
    with own, compiled, mode:
        yield mode.counts


def count_step(has_adapter, layers=24, rows=1):
    """The operations from the end of the first step to the end of the second, by name."""
    marks = []
    callbacks = [tiny.At(step, lambda control: marks.append(counts.copy())) for step in (1, 2)]
    adapter = LoraConfig(r=4, target_modules="all-linear") if has_adapter else None
    with tempfile.TemporaryDirectory() as folder, patch.object(devices, "TRITON_DEVICES", ("cpu",)):
        model = tiny.save(f"{folder}/model", "qwen2", torch.bfloat16, num_hidden_layers=layers, **_SHAPE)
        args = SFTConfig(**tiny.settings(f"{folder}/run", bf16=True, max_steps=2, batch_size=rows))
        texts = [{"text": tiny.words(8, seed)} for seed in range(2 * rows)]
        trainer = SFTTrainer(model, args, train_dataset=texts, callbacks=callbacks, peft_config=adapter)
        wrapper = trainer.model_wrapper
        capabilities = replace(wrapper.runner.capabilities, use_flex_attention=True)
        wrapper.runner = replace(wrapper.runner, capabilities=capabilities)
        with counting() as counts:
            trainer.train()
    return marks[1] - marks[0]


def main():
    print(heading(("Training", "Operations", "Target", "A further row", "The most frequent")))
    for name, target in TARGETS.items():
        counts, two_rows = (count_step(name == "LoRA", rows=rows) for rows in (1, 2))
        frequent = ", ".join(f"{operation} {count}" for operation, count in counts.most_common(5))
        print(row(name, counts.total(), target, two_rows.total() - counts.total(), frequent), flush=True)


if __name__ == "__main__":
    with as_if_on(90), patch.object(probes, "has_flex_attention", lambda device: False):  # Its check needs results.
        main()
