"""`torch_compile` gives the eager gradients, and compiles once for all lengths."""

import pytest
import torch
from torch._dynamo.utils import counters

import burnish

import plain
import steps
import tiny

pytestmark = pytest.mark.xdist_group("dynamo")  # Only one worker then pays for starting the compiler.
SAVING = {"activation_checkpointing": "selective", "activation_offloading": True}
TRACED = {"torch_compile_backend": "aot_eager", "micro_batch_tokens": 200}  # all but the slow code generation


@pytest.mark.slow  # Its first compilation takes a minute, so .ci/run does it while it waits for a download.
def test_inductor_gives_the_plain_gradient(tmp_path):
    torch.compiler.reset()
    counters.clear()
    plain.assert_same_step(*steps.sft(tiny.model(), tmp_path, {"torch_compile": True, "micro_batch_tokens": 90}))
    assert counters["stats"]["unique_graphs"]


def test_a_new_length_compiles_nothing(tmp_path):
    torch.compiler.reset()
    counters.clear()
    rows, graphs = [{"input_ids": [7] * length} for length in (32, 9, 48, 133, 4, 61)], []
    settings = TRACED | {"max_steps": 6, "batch_size": 1, "train_sampling_strategy": "sequential"}
    trainer = steps.make("SFT", tiny.model(), tmp_path, rows, settings)
    trainer.add_callback(tiny.At(1, lambda control: graphs.append(counters["stats"]["unique_graphs"])))
    trainer.train()
    assert graphs == [counters["stats"]["unique_graphs"]] != [0]
    assert not any("forward" in vars(module) for module in trainer.model.modules())


@pytest.mark.parametrize(
    ("method", "architecture", "adapter", "switch"),
    [
        ("sft", "llama", False, SAVING),
        pytest.param("dpo", "llama", False, SAVING, marks=pytest.mark.slow),
        pytest.param("grpo", "llama", True, {"activation_checkpointing": True}, marks=pytest.mark.slow),
        pytest.param("sft", "gemma2", False, {"activation_offloading": True}, marks=pytest.mark.slow),
        pytest.param("sft", "experts", False, {}, marks=pytest.mark.slow),
        pytest.param("sft", "hybrid", False, {}, marks=pytest.mark.slow),
        *(pytest.param("dpo", name, False, {}, marks=pytest.mark.slow) for name in tiny.TODAYS),
        *(pytest.param(method, "llama", False, {}, marks=pytest.mark.slow) for method in steps.METHODS),
    ],
    ids=str,
)
def test_compiling_combines_with_other_switches(method, architecture, adapter, switch, tmp_path):
    plain.assert_same_step(
        *steps.METHODS[method](steps.build(method, architecture, adapter), tmp_path, TRACED | switch)
    )


def test_an_unknown_backend_is_refused(tmp_path):
    with pytest.raises(burnish.BurnishError, match="no torch_compile_backend 'fast'"):
        steps.sft(tiny.model(), tmp_path, {"torch_compile_backend": "fast"})
