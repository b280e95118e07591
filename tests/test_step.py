"""The optimizer step's kernels, and what a step may not do on an accelerator."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from marks import compiling_environment, needs_cuda
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import TrainerCallback

from burnish import GRPOTrainer, SAETrainer, SFTConfig, SFTTrainer
from burnish.distributed import world
from burnish.kernels import rounding
from burnish.kernels.layers import weight_gradient
from burnish.trainers.online import OnlineTrainer
from burnish.training.optimizer import MixedPrecisionOptimizer
from burnish.utils import transfers
from burnish.utils.imports import torch_version
from burnish.utils.modules import GradientBuffer, cast_temporarily
from burnish.utils.terms import Term

import forks
import runs
import steps
import tiny

needs_second_device = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot register a device from Python",
)


@pytest.fixture
def kernel(monkeypatch):
    """The module of the rounding kernel, with the CPU taking a GPU's path through the optimizer step."""
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs Triton's interpreter")
    module = pytest.importorskip("burnish.kernels.triton.optimizer")
    for user in ("kernels.rounding", "training.optimizer", "training.master_weights"):
        monkeypatch.setattr(f"burnish.{user}.has_triton", lambda device: True)
    rounding.select_rounding.cache_clear()
    yield module
    rounding.select_rounding.cache_clear()


def test_a_4_bit_weight_that_is_packed_into_floats_is_never_cast():
    from bitsandbytes.nn import Params4bit

    torch.manual_seed(0)
    packed = Params4bit(torch.randn(64, 64), requires_grad=False, quant_storage=torch.float16).to("cpu")
    norm = torch.nn.Parameter(torch.ones(4))
    with cast_temporarily([packed, norm], torch.bfloat16):
        assert (packed.dtype, packed.numel(), norm.dtype) == (torch.float16, 64 * 64 // 4, torch.bfloat16)


# Rounding


def assert_rounds_like_torch(function, device, sizes):
    torch.manual_seed(0)
    sources = [torch.randn(size) * 10.0 ** torch.randint(-42, 38, [size]) for size in sizes]
    sources.append(torch.tensor([0.0, -0.0, 1.0, torch.inf, -torch.inf, 3.39e38, 1e-45]).repeat(9))
    expected, targets = ([source.to(to, torch.bfloat16).fill_(7) for source in sources] for to in ("cpu", device))
    rounding.round_with_dither(expected, sources)
    function(targets, [source.to(device) for source in sources])
    for target, plain in zip(targets, expected, strict=True):
        assert torch.equal(target.cpu().view(torch.int16), plain.view(torch.int16))


def test_the_kernel_rounds_to_the_plain_bits(kernel):
    assert rounding.select_rounding(torch.device("cpu")) is kernel.round_with_dither
    assert_rounds_like_torch(kernel.round_with_dither, "cpu", [1, 0, 4096, 65_536, 150_001])


def test_the_kernel_keeps_the_nan_that_a_gpu_computes(kernel):
    source, target = torch.full([9], 0x7FFFFFFF, dtype=torch.int32).view(torch.float32), torch.zeros(9).bfloat16()
    kernel.round_with_dither([target], [source])
    assert target.isnan().all()


def test_a_kernel_is_checked_again_after_running_out_of_memory(kernel, monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(torch.OutOfMemoryError):
        patches.setattr(kernel, "round_with_dither", Mock(side_effect=torch.OutOfMemoryError))
        rounding.select_rounding(torch.device("cpu"))
    assert rounding.select_rounding(torch.device("cpu")) is kernel.round_with_dither


def test_a_wrong_kernel_is_replaced_with_one_line(kernel, monkeypatch):
    monkeypatch.setattr(kernel, "DITHER_STEP", 3)
    with pytest.warns(UserWarning, match="triton.optimizer are not used on cpu.*differ") as caught:
        assert rounding.select_rounding(torch.device("cpu")) is rounding.round_with_dither
    assert len([each for each in caught if each.category is UserWarning]) == 1


@pytest.mark.slow
def test_the_kernel_compiles_once_for_each_card(tmp_path):
    pytest.importorskip("triton")
    environment = compiling_environment()
    command = [sys.executable, Path(__file__).with_name("compile_rounding.py")]
    output = subprocess.check_output(command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, text=True)
    assert output.splitlines() == [f"sm_{generation}: 1" for generation in (75, 80, 89, 90)]


# The update


class Count(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.total += function.namespace == "aten" and not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("precision", "stored"), [("bf16", torch.bfloat16), ("fp16", torch.float32)])
def test_the_update_takes_as_many_operations_for_any_number_of_tensors(precision, stored, kernel, tmp_path):
    """From the end of the last backward pass to the end of the step."""

    def operations(layers):
        mode, launch, marks = Count(), kernel.launch, []

        def launch_as_one(*arguments, **constants):
            mode.total += 1
            with _disable_current_modes():
                launch(*arguments, **constants)

        class Marking(SFTTrainer):
            def run_batch(self, batch, backward):
                terms = super().run_batch(batch, backward)
                mode.total = 0
                return terms

        args = SFTConfig(**tiny.settings(tmp_path, max_steps=2, batch_size=1, **{precision: True}))
        model, callback = (
            tiny.model(num_hidden_layers=layers).to(stored),
            tiny.At(2, lambda _: marks.append(mode.total)),  # The first update also allocates the moments.
        )
        trainer = Marking(model, args, None, tiny.completion_rows(1), None, tiny.tokenizer(), callbacks=[callback])
        with mode, patch.object(kernel, "launch", launch_as_one):
            trainer.train()
        return marks[0]

    assert operations(1) == operations(3) < 30


@pytest.mark.parametrize("is_custom", [False, True])
def test_moments_have_the_strides_of_their_weight(is_custom, tmp_path):
    """The fused AdamW of CUDA refuses any others, and that of a CPU pairs the values by their place in memory."""
    strides = set()

    def record(optimizer, *arguments):
        strides.update(value.stride() for value in optimizer.state[master].values() if value.ndim)

    for resumes in (False, True):
        model = tiny.model()
        weight = model.model.layers[0].mlp.up_proj.weight
        weight.data = weight.data.T.contiguous().T
        custom = torch.optim.AdamW(model.parameters(), fused=True) if is_custom else None
        settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        more = {"optimizers": (custom, None), "callbacks": [runs.crash_after(2)] * (not resumes)}
        trainer = steps.make("SFT", model, tmp_path, tiny.completion_rows(), settings, **more)
        master = trainer._weights.masters["model.layers.0.mlp.up_proj.weight"]
        with suppress(runs.Crash), register_optimizer_step_post_hook(record):
            trainer.train(resume_from_checkpoint=resumes)
    assert strides == {(1, 48)}


@contextmanager
def counting_queued_updates():
    queue = MixedPrecisionOptimizer._queue_update
    with patch.object(MixedPrecisionOptimizer, "_queue_update", autospec=True, side_effect=queue) as queued:
        yield queued


class Watch(TrainerCallback):
    def on_pre_optimizer_step(self, *arguments, **context):
        """With this, the host reads the norm before the update."""


def spoiled_run(name, folder, spoil, callbacks, **settings):
    """A run in which `spoil` changes the loss of step 2."""
    trainer = runs.make(name, folder, callbacks=callbacks, max_steps=4, save_strategy="no", dropout=0.0, **settings)
    loss_terms = trainer.loss_terms

    def spoiled(batch, scores):
        terms = loss_terms(batch, scores)
        total = spoil(terms["loss"].total) if trainer.state.global_step == 1 else terms["loss"].total
        return terms | {"loss": Term(total, terms["loss"].per)}

    trainer.loss_terms = spoiled
    with counting_queued_updates() as queued:
        trainer.train()
    return trainer, queued.call_count


SPOILS = {
    "gradient": ("sft", lambda loss: loss + (0 * loss).sqrt(), {}, 3),
    "loss": ("sft", lambda loss: loss + torch.inf, {"max_grad_norm": 0}, 3),
    "overflow": ("sft in fp16", lambda loss: 64 * loss, {"max_grad_norm": 0.5}, 4),
    "unclipped overflow": ("sft in fp16", lambda loss: 64 * loss, {"max_grad_norm": 0}, 4),
}


def assert_device_decides_as_host(case, folder, **more):
    name, spoil, settings, applied = SPOILS[case]
    on_device, queued = spoiled_run(name, folder / "device", spoil, [], **settings | more)
    on_host, not_queued = spoiled_run(name, folder / "host", spoil, [Watch()], **settings | more)
    assert not_queued == 0 and (queued > 4 if "overflow" in case else queued == 4)
    assert len(tiny.logged(on_device)) == applied
    tolerance = 2e-3 if "fp16" in name else 1e-5  # A master's last bit can decide how it is rounded.
    for metric in ("loss", "grad_norm", "learning_rate"):
        torch.testing.assert_close(tiny.logged(on_device, metric), tiny.logged(on_host, metric), atol=0, rtol=tolerance)
    torch.testing.assert_close(runs.weights(on_device), runs.weights(on_host), atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", tiny.quick(SPOILS, "loss", "overflow"))
def test_the_device_clips_skips_and_repeats_steps_as_the_host_does(case, kernel, tmp_path):
    assert_device_decides_as_host(case, tmp_path)


@pytest.mark.parametrize("name", tiny.quick(["sft in fp16", "dpo with a synced reference", "kto"], "kto"))
def test_a_run_whose_updates_are_queued_resumes_exactly(name, kernel, tmp_path):
    with counting_queued_updates() as queued:
        unbroken = runs.make(name, tmp_path / "unbroken", max_steps=4)
        unbroken.train()
    assert queued.call_count >= 4
    with suppress(runs.Crash):
        runs.make(name, tmp_path / "broken", callbacks=[runs.crash_after(3)], max_steps=4).train()
    resumed = runs.make(name, tmp_path / "broken", max_steps=4)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0, equal_nan=True)


# Waiting for the device

SPLIT = {"micro_batch_tokens": 30}
CASES = {name: (name, {}) for name in runs.RUNS if "16" not in name and name != "dpo with a synced reference"}
CASES |= {
    "dpo that sorts": ("dpo", SPLIT | {"loss_type": ["aot", "sft"]}),
    "dpo with weights": ("dpo", SPLIT | {"loss_type": ["sigmoid", "sft"], "use_weighting": True}),
    "dpo that discounts length": ("dpo", {"ld_alpha": 0.5}),
    "grpo with a split quantile": ("grpo with adaptive entropy", {"micro_batch_tokens": 8, "batch_size": 4}),
    "grpo with vespo": ("grpo", {"loss_type": "vespo", "off_policy_mask_threshold": 0.1}),
    "split experts": ("sft of experts", SPLIT),
    "matryoshka saes": ("topk saes", {"architecture": "matryoshka_batchtopk"}),
    "standard saes": ("topk saes", {"architecture": "standard", "l1_coefficient": 0.1}),
}


@forks.same_server
@needs_second_device
@pytest.mark.parametrize("case", tiny.quick(CASES, "kto", "grpo with a split quantile"))
def test_the_host_waits_for_the_device_once_a_step(case, tmp_path):
    forks.run("waits", "wait_once_a_step", tmp_path, *CASES[case])


@forks.same_server
@needs_second_device
@pytest.mark.slow
def test_rows_find_their_teachers_without_a_wait(tmp_path):
    forks.run("waits", "route_to_teachers", tmp_path)


@forks.same_server
@needs_second_device
@pytest.mark.parametrize("name", tiny.quick(["sft", "sft in bf16", "sft with lora"], "sft"))
def test_no_micro_batch_waits_for_an_optimizer_on_the_host(name, tmp_path):
    forks.run("waits", "offload_the_optimizer", tmp_path, name)


@forks.same_server
@needs_second_device
def test_gradients_on_the_host_are_summed_exactly():
    forks.run("waits", "sum_on_the_host")


def test_pinned_gradients_share_a_few_blocks(monkeypatch):
    blocks = []
    monkeypatch.setattr(transfers, "_pinned", lambda shape, dtype: blocks.append(torch.zeros(shape)) or blocks[-1])
    shapes = [(2331, 10), *[(137, 10), (137, 10), (137, 10), (24, 10), (24, 10), (3,)] * 28]
    tensors = transfers.pinned_like(list(map(torch.empty, shapes)))
    assert [tensor.add_(1).shape for tensor in tensors] == shapes and {tensor._version for tensor in tensors} == {1}
    total = sum(map(torch.numel, tensors))
    assert sum(block.count_nonzero() for block in blocks) == total and sum(map(len, blocks)) < 1.02 * total
    assert all(len(block).bit_count() == 1 for block in blocks)


def test_small_tensors_are_reduced_in_buckets(monkeypatch):
    sizes, tensors = [], [torch.arange(size * 2.0).view(-1, 2) for size in (1, 2, 0, 2, 8, 3, 1)]
    expected = [2 * tensor for tensor in tensors]
    monkeypatch.setattr(world, "_BUCKET", 10)
    monkeypatch.setattr(world.dist, "all_reduce", lambda tensor, group: sizes.append(tensor.mul_(2).numel()))
    torch.testing.assert_close(world.RankGroup(size=2).all_reduce(tensors), expected, atol=0, rtol=0)
    assert sizes == [10, 16, 8]


@pytest.mark.parametrize("threshold", [0, 0.2, 2 / 3, 1])
def test_the_entropy_mask_follows_the_quantile_of_the_masked_tokens(threshold):
    entropies = torch.rand(4, 9, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) < torch.tensor([9, 1, 0, 7])[:, None]
    expected = mask & (entropies >= entropies[mask].quantile(threshold))
    assert torch.equal(GRPOTrainer.get_high_entropy_mask(None, entropies, mask.long(), threshold), expected)
    assert not GRPOTrainer.get_high_entropy_mask(None, entropies, 0 * mask, threshold).any()


# On a GPU


@pytest.mark.gpu
@needs_cuda
def test_a_gpu_rounds_in_the_kernel_and_to_the_plain_bits():
    device = torch.device("cuda", torch.cuda.current_device())
    fused = rounding.select_rounding(device)
    assert fused is not rounding.round_with_dither
    assert_rounds_like_torch(fused, device, [1, 0, 4096, 65_536, 150_001, 20_000_003])


@pytest.mark.gpu
@needs_cuda
@pytest.mark.skipif(torch_version() < (2, 11), reason="torch may refuse an fp32 sum for a 16-bit product")
def test_a_gpu_adds_weight_gradients_to_their_sum_without_rounding():
    torch.manual_seed(0)
    grads, inputs = (torch.randn(2, 37, width, device="cuda").half() for width in (24, 40))
    buffer = GradientBuffer(torch.full((24, 40), torch.nan, device="cuda"))
    for pair in zip(grads, inputs, strict=True):
        assert weight_gradient(*pair, buffer) is None
    expected = (grads.double().mT @ inputs.double()).sum(0)
    torch.testing.assert_close(buffer.total().double(), expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("case", SPOILS)
def test_a_gpu_clips_skips_and_repeats_steps_as_the_host_does(case, tmp_path):
    assert_device_decides_as_host(case, tmp_path, use_cpu=False)


def synchronizations(trainer):
    """Train, and return where CUDA reports a wait in step 3. It does not report the one for the metrics' event."""
    only_packs = not isinstance(trainer, OnlineTrainer | SAETrainer)  # Sampling and capturing activations do wait.

    class Debug(TrainerCallback):
        def on_step_begin(self, args, state, control, **context):
            torch.cuda.set_sync_debug_mode("warn" if state.global_step == 2 else "default")

        def on_step_end(self, args, state, control, **context):
            torch.cuda.set_sync_debug_mode("warn" if state.global_step == 2 and only_packs else "default")

    trainer.add_callback(Debug())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.train()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(
    "name",
    ["sft", "sft with lora", "dpo", "kto", "orpo", "reward", "grpo", "rloo", "online dpo", "distillation", "topk saes"],
)
def test_a_step_on_a_gpu_does_not_synchronize(name, tmp_path):
    trainer = runs.make(name, tmp_path, dropout=0.0, use_cpu=False, max_steps=3, save_strategy="no")
    with counting_queued_updates() as queued:
        assert synchronizations(trainer) == []
    assert queued.call_count == (0 if "saes" in name else 3)


@pytest.mark.gpu
@needs_cuda
def test_an_optimizer_on_the_host_gets_a_gpus_gradient_through_pinned_memory(tmp_path):
    class Pinned(TrainerCallback):
        def on_optimizer_step(self, *arguments, **context):
            assert all(gradient.is_pinned() for gradient in host._weights.gradients)

    settings = {"dropout": 0.0, "use_cpu": False, "max_steps": 3, "save_strategy": "no", "batch_size": 4}
    host, device = (runs.make("sft", tmp_path / str(on), optimizer_offloading=on, **settings) for on in (True, False))
    assert synchronizations(host) == []
    device.train()
    torch.testing.assert_close(tiny.logged(host, "grad_norm"), tiny.logged(device, "grad_norm"), atol=0, rtol=1e-4)
    host.add_callback(Pinned())
    host.train()
