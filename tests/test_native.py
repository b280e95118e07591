"""A CPU's kernels in C against plain torch, their cache, and a run without them."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import TrainerCallback

from burnish import BurnishError, SFTTrainer
from burnish.kernels import rounding, sparse, tiles
from burnish.kernels.attention import AttentionParams, Window
from burnish.kernels.native import attention, head, layers, library, matmul, optimizer, topk
from burnish.models.causal_lm import CausalLM
from burnish.utils.seeds import random_tensors

import plain
import steps
import tiny
from packed_rows import dense, forest, packed

CPU = torch.device("cpu")
PARAMS = [
    AttentionParams(0.3),
    AttentionParams(0.3, Window(1)),
    AttentionParams(0.3, Window(70, is_chunked=True)),
    AttentionParams(0.5, Window(130), softcap=1.5),
    AttentionParams(0.3, softcap=50.0),
    AttentionParams(0.3, Window(50), sinks=torch.linspace(-2, 4, 6)),
]


@pytest.fixture
def products():
    if not matmul.suits(*torch.ones(2, 1, dtype=torch.bfloat16)):
        pytest.skip("This CPU leaves its products to oneDNN.")


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * max(expected.norm(), actual.numel() ** 0.5)


@pytest.mark.parametrize(
    ("shape", "order", "dtype", "adds"),
    tiny.covering(
        [(1, 1, 1), (9, 34, 33), (70, 63, 100), (1100, 900, 40), (35, 4300, 37), (300, 320, 96)],
        ["nn", "nt", "tn", "tt"], [torch.bfloat16, torch.float32], [False, True], together=2,
    ),
    ids=str,
)  # fmt: skip
def test_a_product_is_the_exact_one_and_writes_nothing_else(shape, order, dtype, adds, products, two_threads):
    torch.manual_seed(0)

    def inside_nans(rows, columns, is_transposed):
        whole = torch.full((columns + 2, rows + 4) if is_transposed else (rows + 2, columns + 4), torch.nan).bfloat16()
        part = whole[1:-1, 1:-3].normal_()
        return part.T if is_transposed else part

    left, right = inside_nans(*shape[:2], order[0] == "t"), inside_nans(*shape[1:], order[1] == "t")
    bias, whole = torch.randn(shape[2]), torch.randn(shape[0] + 2, shape[2]).to(dtype)
    expected, before = whole.double(), whole.clone()
    expected[1:-1] = 0.5 * left.double() @ right.double() + bias + adds * expected[1:-1]
    matmul.matmul(left, right, bias, whole[1:-1], 0.5, adds)
    torch.testing.assert_close(whole.double(), expected, atol=2e-4, rtol=torch.finfo(dtype).eps)
    whole[1:-1] = before[1:-1]
    assert torch.equal(whole, before)


def test_a_product_refuses_shapes_that_do_not_fit(products):
    with pytest.raises(RuntimeError, match=r"Matrices of \[2, 3\] and \[2, 3\] do not fit"):
        matmul.matmul(*torch.ones(2, 2, 3, dtype=torch.bfloat16))


@pytest.mark.parametrize(("rows", "width", "outputs"), [(1, 2, 1), (8, 48, 64), (19, 70, 45), (0, 16, 16)])
def test_a_packed_product_rounds_the_exact_one(rows, width, outputs, products):
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(size).bfloat16() for size in ((1, rows, width), (width, outputs), outputs))
    expected = inputs.float() @ weight.float() + bias
    for size in (7, 32, 10**6):  # Parts are joined first, packed one by one, or whole.
        layer = matmul.PackedLinear(weight.T.split(size), bias)
        torch.testing.assert_close(layer(inputs).float(), expected, atol=1e-5, rtol=2**-8)


def assert_attends(batch, params, dtype=torch.float32, heads=(6, 2), widths=(16, 16)):
    torch.manual_seed(0)
    shapes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    tensors = [torch.randn(len(batch), *shape).to(dtype).requires_grad_() for shape in shapes]
    if not attention.NativeAttention.suits(tensors[0], params):
        assert dtype != torch.float32
        pytest.skip("This CPU has no instructions for bf16.")
    sinks = [] if params.sinks is None else [params.sinks.clone().requires_grad_()]
    params = replace(params, sinks=next(iter(sinks), None))
    outputs = attention.NativeAttention(batch.segments).attend(*tensors, params), dense(batch, *tensors, params)
    upstream = torch.randn_like(outputs[0])
    results = ([output, *torch.autograd.grad(output, tensors + sinks, upstream.to(output))] for output in outputs)
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected.double(), 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("params", "dtype", "heads", "widths"),
    tiny.covering(PARAMS, [torch.float32, torch.bfloat16], [(6, 2), (6, 6), (6, 1)], [(16, 16), (64, 64), (40, 9)]),
    ids=str,
)
def test_attention_equals_dense_attention(params, dtype, heads, widths, two_threads):
    assert_attends(forest(), params, dtype, heads, widths)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8), st.integers(1, 13))
def test_attention_follows_any_tree(lists, repeats):
    assert_attends(packed([[token for token in ids for _ in range(repeats)] for ids in lists]), PARAMS[repeats % 6])


def test_attention_hands_on_a_nan_and_refuses_another_rows_states():
    batch, states = packed([[1, 2, 3]]), torch.ones(3, 3, 1, 8)
    states[1, 1] = torch.nan
    backend = attention.NativeAttention(batch.segments)
    assert backend.attend(*states, PARAMS[0]).isnan().all(2).flatten().tolist() == [False, True, True]
    with pytest.raises(ValueError, match="do not match each other or the row"):
        backend.attend(*torch.ones(3, 40, 1, 8), PARAMS[0])


@pytest.mark.parametrize("dtype", library.DTYPES)
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("qwen3", {}), ("gemma2", {}), ("phi3", {"intermediate_size": 48, "partial_rotary_factor": 0.5})],
    ids=str,
)
def test_the_layers_round_as_the_models_own_do(architecture, changes, dtype, monkeypatch):
    model, ids, calls = tiny.model(architecture, **changes).to(dtype), torch.arange(7, 30)[None], set()
    fused = CausalLM(model, dtype).runner.fused
    for name in ("rms_norm", "rotate", "gated"):
        own = getattr(layers, name)
        monkeypatch.setattr(layers, name, lambda *args, own=own: calls.add(own) or own(*args))
    with torch.no_grad():
        expected = model(ids).logits.float()
        with fused.active():
            actual = model(ids).logits.float()
    assert len(calls) == 3 and not any("forward" in vars(module) for module in model.modules())
    assert (actual - expected).norm() <= max(torch.finfo(dtype).eps, 2e-6) * expected.norm()


def test_a_cpu_gets_the_head_and_the_rounding_in_c():
    assert all(tiles.select_backend(CPU, dtype) is head for dtype in library.DTYPES)
    assert rounding.select_rounding(CPU) is optimizer.round_with_dither


class Watcher(TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **context):
        self.norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).float().norm()


@pytest.mark.parametrize("bf16", [False, True])
def test_adamw_in_one_pass_gives_torchs_weights(bf16, tmp_path):
    def train(**arguments):
        switch = {"max_steps": 1, "bf16": bf16, "learning_rate": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.05}
        trainer = steps.make(
            "SFT", tiny.model().bfloat16().float(), tmp_path, tiny.completion_rows(), switch, **arguments
        )
        rounded = {}
        keep = tiny.At(1, lambda control: rounded.update({n: p.clone() for n, p in trainer.model.named_parameters()}))
        trainer.add_callback(keep)
        with patch.object(optimizer, "adamw_step", wraps=optimizer.adamw_step) as calls:
            trainer.train()
        for name, weight in rounded.items():
            assert torch.equal(weight, trainer._weights.round_into(name, torch.empty_like(weight.detach())))
        return trainer._weights.masters, calls.call_count > 0

    watcher, (masters, is_native) = Watcher(), train()
    torch.testing.assert_close(train(callbacks=[watcher]), (masters, True), atol=0, rtol=0)
    assert is_native and watcher.norm == pytest.approx(0.05, rel=0.01)
    with register_optimizer_step_post_hook(lambda *_: None):  # torch's step must call it.
        torch.testing.assert_close(train(), (masters, False), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_step_in_bf16_runs_every_kernel_and_is_close_to_the_plain_one(adapter, products, tmp_path):
    step = steps.sft(steps.build("sft", adapter=adapter), tmp_path, {"bf16": True, "micro_batch_tokens": 60})
    assert (
        step[0].model_wrapper.runner.fused.paths
        == ["norms", "rotary embeddings", "gated activations"] + ["LoRA layers"] * adapter
    )
    with (
        patch.object(attention, "_run", wraps=attention._run) as attended,
        patch.object(matmul, "matmul", wraps=matmul.matmul) as multiplied,
    ):
        plain.assert_same_step(*step, tolerance=0.1)
    assert {call.args[0] for call in attended.call_args_list} == {"forward", "backward"}
    sums = {call.kwargs["adds"] for call in multiplied.call_args_list if "adds" in call.kwargs}
    assert sums == ({True} if adapter else {False, True})


@pytest.mark.parametrize(
    ("method", "adapter", "switch"),
    [("sft", False, {}), ("dpo", True, {"activation_checkpointing": True}), ("sft", False, {"bf16": True})],
    ids=str,
)
def test_without_a_compiler_a_step_is_the_same_and_the_run_says_so(
    method, adapter, switch, no_compiler, tmp_path, caplog
):
    with no_compiler():
        step = steps.METHODS[method](steps.build(method, adapter=adapter), tmp_path, switch)
        plain.assert_same_step(*step, **({"tolerance": 0.1} if "bf16" in switch else {}))
    fused = step[0].model_wrapper.runner.fused
    assert fused.covers_norms_and_mlps and not fused.paths
    assert caplog.text.count("slower") == caplog.text.count("The CPU's kernels need a C compiler") == 1


@pytest.mark.parametrize(
    ("owner", "name", "what"),
    [(attention.NativeAttention, "attend", "attention"), (head, "_run", "the output head")],
)
def test_a_wrong_kernel_is_left_out_with_one_line(owner, name, what, fresh_kernels, monkeypatch, tmp_path, caplog):
    own = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: 1.01 * own(*arguments))
    plain.assert_same_step(*steps.sft(tiny.model(), tmp_path, {}))
    assert caplog.text.count(f"The kernel in C for {what} is not used") == 1


def test_a_wrong_product_is_left_to_torch(products, fresh_kernels, monkeypatch, caplog):
    multiply = matmul.PackedLinear.__call__
    monkeypatch.setattr(matmul.PackedLinear, "__call__", lambda *arguments: multiply(*arguments).flip(-1))
    assert not matmul.PackedLinear.suits(torch.ones(2, 2, dtype=torch.bfloat16))
    assert caplog.text.count("The kernel in C for matrix products is not used") == 1


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged_or_anothers(fresh_kernels, tmp_path, monkeypatch):
    def is_compiled():
        fresh_kernels()
        library.macros()
        with patch.object(library, "_run_compiler", wraps=library._run_compiler) as compiler:
            assert library.library("optimizer", torch.bfloat16).adamw
        return compiler.called

    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "first"))
    assert [is_compiled(), is_compiled()] == [True, False]
    with patch.object(os, "getuid", lambda: -1):
        assert is_compiled()
    with monkeypatch.context() as windows:
        windows.delattr(os, "getuid")
        assert not is_compiled()
    (file,) = (tmp_path / "first").iterdir()
    (tmp_path / file.name).write_text("damaged", encoding="utf-8")
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path))
    assert [is_compiled(), is_compiled()] == [True, False]
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / file.name / "cannot be made"))
    assert [is_compiled(), is_compiled()] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-march=haswell", "-march=x86-64"])
def test_the_kernels_are_right_with_narrower_vectors(flags, tmp_path):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("The other tests already have narrow vectors.")
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\nexec cc "$@" {flags}\n', encoding="utf-8")
    compiler.chmod(0o755)
    command = [sys.executable, "-m", "pytest", "-q", __file__, __file__.replace("native", "triton_layers")]
    command += ["-k", "native"]
    subprocess.run(command, env=os.environ | {"CC": str(compiler)}, check=True)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_norm_of_a_decoding_step_is_that_of_training(offset):
    inputs, weight = torch.randn(3, 70, generator=torch.Generator().manual_seed(0)), torch.linspace(-1, 2, 70)
    with torch.inference_mode():
        decoded = layers.rms_norm(inputs, weight, 0.01, offset)
    torch.testing.assert_close(decoded, layers.rms_norm(inputs, weight, 0.01, offset), atol=0, rtol=1e-6)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("override", ["compute_loss", "loss_terms"])
def test_a_gradient_that_an_override_asks_for_is_not_added_to_the_steps(override, bf16, tmp_path):
    def ask(loss, model):
        weights = [model.model.norm.weight, model.model.layers[0].input_layernorm.weight]
        torch.autograd.grad(loss, weights, retain_graph=True)

    def compute_loss(self, model, *arguments, **options):
        ask(loss := SFTTrainer.compute_loss(self, model, *arguments, **options), model)
        return loss

    def loss_terms(self, batch, scores):
        ask(scores.logprobs.sum(), self.model)
        return SFTTrainer.loss_terms(self, batch, scores)

    asking = type("Asking", (SFTTrainer,), {override: compute_loss if override == "compute_loss" else loss_terms})
    model, rows = tiny.model(), tiny.completion_rows()
    copy = plain.copy_of(model)
    trainer = steps.make(asking, model, tmp_path, rows, {"bf16": bf16})
    plain.assert_same_step(trainer, copy, plain.sft_loss(copy, rows), **({"tolerance": 0.1} if bf16 else {}))


def test_a_gate_survives_a_backward_pass_under_autocast():
    *inputs, upstream = random_tensors((9, 24), (9, 24), (16, 24), (9, 16))
    gate, up, weight = (each.requires_grad_() for each in inputs)
    output = layers.gated(gate, up, "silu", weight)
    expected = torch.autograd.grad(output, inputs, upstream, retain_graph=True)
    with torch.autocast("cpu"):
        for actual, exact in zip(torch.autograd.grad(output, inputs, upstream), expected, strict=True):
            assert_near(actual, exact, 0.02)


def test_a_backward_pre_hook_inside_a_fused_mlp_is_called(tmp_path):
    model, calls = tiny.model(), []
    step = steps.sft(model, tmp_path, {})
    model.model.layers[0].mlp.down_proj.register_full_backward_pre_hook(lambda *_: calls.append(None))
    plain.assert_same_step(*step)
    assert calls


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_second_derivative_is_right_or_refused(is_fused, tmp_path):
    def penalty(loss, model):
        (gradient,) = torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight, create_graph=True)
        return loss + gradient.norm()

    class Penalized(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return penalty(model(**inputs).loss, model)

    model, rows = plain.copy_of(tiny.model()), tiny.completion_rows()
    copy = plain.copy_of(model)
    trainer = steps.make(
        Penalized, model, tmp_path, rows, {"disabled_fast_paths": [] if is_fused else ["fused_layers"]}
    )
    with pytest.raises(BurnishError, match="no second derivative") if is_fused else nullcontext():
        plain.assert_same_step(trainer, copy, penalty(plain.sft_loss(copy, rows), copy))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("latents", "k"), [(5, 5), (100, 1), (1000, 32)])
def test_an_sae_selects_the_same_values_with_and_without_a_compiler(latents, k, dtype, no_compiler):
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randint(-3, 4, shape).float() for shape in ((70, 8), (latents, 8), (latents,)))
    scores = inputs @ weight.T + bias  # They are exact in both precisions, and have many ties.
    assert topk.suits(torch.zeros(1, 32, dtype=dtype), 2)
    selections = [sparse.topk(inputs, weight, bias, k, dtype)]
    assert (
        not sparse.topk(inputs, weight, bias.index_fill(0, torch.tensor(3), torch.nan), k, dtype)
        .values.isfinite()
        .all()
    )
    with no_compiler():
        selections.append(sparse.topk(inputs, weight, bias, k, dtype))
    for each in selections:
        assert torch.equal(each.values.view(-1, k).sort(descending=True).values, scores.topk(k).values)
        assert torch.equal(scores[each.rows, each.latents], each.values)
        assert len((each.rows * latents + each.latents).unique()) == 70 * k


def test_a_row_with_few_finite_values_selects_no_column_twice():
    row = torch.full((1, 16), -torch.inf).index_copy(1, torch.tensor([1, 2]), torch.tensor([[1.0, 2.0]]))
    assert topk.suits(row, 4)
    values, indices = topk.topk(row, 4)
    assert sorted(indices[0].tolist()) == [0, 1, 2, 3] and torch.equal(row.gather(1, indices), values)


def test_a_large_result_is_aligned_and_can_be_changed_in_place():
    inputs = torch.randn(2048, 1024, dtype=torch.bfloat16, requires_grad=True)
    output = layers.rms_norm(inputs, torch.ones(1024, dtype=torch.bfloat16), 1e-6, 0.0)
    assert output.data_ptr() % 64 == 0 and not output.untyped_storage().resizable()
    expected = torch.autograd.grad((output * 2).sum(), inputs, retain_graph=True)
    assert torch.equal(torch.autograd.grad(output.mul_(2).sum(), inputs)[0], expected[0])
