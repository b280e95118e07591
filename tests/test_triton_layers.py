"""Fused layers against the plain ones: in Triton's interpreter, compiled for each card, on a real one, and in C."""

import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from marks import compiling_environment, interpreted, needs_triton, on_gpu
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.models.llama import modeling_llama

from burnish.kernels import plain as formulas
from burnish.kernels.lora import LoRALinear
from burnish.models.layer_forms import mlp_form, norm_form, rotary_form
from burnish.models.layers import TrainedLinears
from burnish.utils.modules import GradientBuffer, GradientBuffers

import plain
import steps
import tiny

pytestmark = needs_triton
on_both = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("gpu", marks=on_gpu)], indirect=True
)
on_all = pytest.mark.parametrize(
    ("device", "kernels"),
    [("cpu", "native"), pytest.param("cpu", "triton", marks=interpreted), pytest.param("gpu", "triton", marks=on_gpu)],
    indirect=True,
)
EVERY_PATH = ["norms", "rotary embeddings", "gated activations"]
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}


@pytest.fixture
def device(request):
    return torch.accelerator.current_accelerator() if request.param == "gpu" else torch.device("cpu")


@pytest.fixture
def kernels(request):
    return import_module(f"burnish.kernels.{getattr(request, 'param', 'triton')}.layers")


@pytest.fixture
def calls(kernels, monkeypatch):
    """Give a CPU the fused layers of a GPU and nothing else of it, and count their backward passes."""
    counts = Counter()
    monkeypatch.setattr("burnish.models.causal_lm.has_triton", lambda device: True)
    monkeypatch.setattr(kernels, "_TILE", 1 << 14)  # The interpreter's time goes by the number of programs.

    def count(function, backward, *arguments):
        counts[function.__name__] += 1
        return backward(*arguments)

    for function in (kernels._RMSNorm, kernels._Rotate, kernels._Gated, LoRALinear):
        monkeypatch.setattr(function, "backward", partial(count, function, function.backward))
    return counts


def assert_same(kernel, formula, inputs, dtype, device):
    """Both give the same output and gradients, to the rounding of the kernel's results."""
    results = []
    for function, precision, place in ((kernel, dtype, device), (formula, torch.float64, "cpu")):
        leaves = [values.to(dtype).to(place, precision).requires_grad_() for values in inputs]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        results.append([output, *torch.autograd.grad(output, leaves, upstream.to(output))])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == dtype and actual.shape == expected.shape
        assert (actual.cpu() - expected).norm() <= max(2 * torch.finfo(dtype).eps, 1e-6) * expected.norm()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@on_all
@pytest.mark.parametrize(
    ("dtype", "shape", "offset"), tiny.covering(DTYPES, [(2, 13, 3, 80), (5, 2100), (0, 16)], [0.0, 1.0]), ids=str
)
def test_a_norm_equals_its_formula(dtype, shape, offset, device, kernels, monkeypatch):
    monkeypatch.setattr(kernels, "_NORM_PROGRAMS", 2, raising=False)
    functions = (partial(source.rms_norm, epsilon=0.01, offset=offset) for source in (kernels, formulas))
    assert_same(*functions, [300 * randn(*shape), randn(shape[-1])], dtype, device)  # The squares overflow fp16.


@on_all
@pytest.mark.parametrize(
    ("dtype", "shape", "angles"),
    tiny.covering(DTYPES, [(2, 3, 6, 80), (2, 3, 20, 128)], [(1, 3, 80), (2, 3, 20)]),
    ids=str,
)
def test_a_rotation_equals_its_formula(dtype, shape, angles, device, kernels):
    cos, sin = randn(2, *angles).to(dtype)

    def rotate(source, states):
        return source.rotate(states.transpose(1, 2), cos.to(states), sin.to(states))

    assert_same(partial(rotate, kernels), partial(rotate, formulas), [randn(*shape)], dtype, device)


@on_all
@pytest.mark.parametrize(
    ("dtype", "width", "activation", "projects"),
    tiny.covering(DTYPES, [40, 1100], ["silu", "gelu_tanh"], [False, True]),
    ids=str,
)
def test_a_gate_equals_its_formula(dtype, width, activation, projects, device, kernels):
    def gate(source, joined, *weight):
        return source.gated(*joined.chunk(2, dim=-1), activation, *weight)

    joined = randn(1, 5, 2 * width) * torch.tensor([0.1, 1, 1, 3, 30])[:, None]
    inputs = [joined, randn(24, width) / width] if projects else [joined]
    assert_same(partial(gate, kernels), partial(gate, formulas), inputs, dtype, device)


@pytest.mark.slow
@pytest.mark.parametrize("generation", [75, 80, 89, 90])
def test_kernels_compile_once_for_all_lengths_and_then_come_from_the_cache(generation, tmp_path):
    environment = compiling_environment()
    command = [sys.executable, Path(__file__).with_name("compile_layers.py"), str(generation)]
    written = []
    for _ in range(2):
        done = subprocess.run(
            command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        written.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")})
    assert len(written[0]) == int(done.stdout) and written[1] == written[0]


@interpreted
@pytest.mark.parametrize(
    ("method", "architecture", "adapter", "switch"),
    tiny.covering(
        ["sft", "dpo"], ["llama", "qwen3", "gemma2"], [False, True],
        [{}, {"activation_checkpointing": True, "activation_offloading": True}, {"padded": True}],
    ),
    ids=str,
)  # fmt: skip
def test_fused_layers_give_the_plain_gradient(method, architecture, adapter, switch, calls, tmp_path):
    trainer, *expected = steps.METHODS[method](steps.build(method, architecture, adapter), tmp_path, switch)
    assert trainer.model_wrapper.runner.fused.paths == EVERY_PATH + ["LoRA layers"] * adapter
    calls.clear()
    plain.assert_same_step(trainer, *expected)
    assert len(calls) == 3 + adapter


@interpreted
@pytest.mark.parametrize("precision", tiny.quick(["fp16", "bf16"], "fp16"))
@pytest.mark.parametrize("adapter", tiny.quick([False, True], True))
def test_fused_layers_are_close_to_the_plain_gradient_in_half_precision(adapter, precision, calls, tmp_path):
    step = steps.sft(steps.build("sft", adapter=adapter), tmp_path, {precision: True})
    calls.clear()
    plain.assert_same_step(*step, tolerance=0.1 if precision == "bf16" else 0.01)
    assert len(calls) == 3 + adapter


@interpreted
@pytest.mark.parametrize(
    ("architecture", "changes", "paths"),
    [
        ("phi3", GROUPED | {"partial_rotary_factor": 0.5}, EVERY_PATH),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("olmo2", GROUPED, EVERY_PATH),
                ("olmo", GROUPED | {"clip_qkv": 0.5}, EVERY_PATH[1:]),
                ("gemma3_text", GROUPED | {"head_dim": 16}, EVERY_PATH),
                ("llama", {"attention_bias": True, "mlp_bias": True}, EVERY_PATH),
                ("llama", {"hidden_act": "gelu"}, EVERY_PATH[:2]),
                ("hybrid", {}, EVERY_PATH),
                ("experts", {}, EVERY_PATH[:2]),
                ("gpt_neox", {"intermediate_size": 48}, ["rotary embeddings"]),
                ("cohere", GROUPED, ["gated activations"]),
                ("glm4", GROUPED | {"head_dim": 16}, ["norms", "gated activations"]),
                ("gpt2", {}, []),
            ]
        ),
    ],
    ids=str,
)
def test_other_architectures_fuse_what_they_share(architecture, changes, paths, calls, tmp_path):
    trainer, *expected = steps.sft(tiny.model(architecture, **changes), tmp_path, {})
    assert trainer.model_wrapper.runner.fused.paths == paths
    calls.clear()
    plain.assert_same_step(trainer, *expected)
    assert len(calls) == len(paths)


def test_modules_that_only_look_alike_are_not_recognized():
    layer = tiny.model().model.layers[0]
    norm, mlp = layer.input_layernorm, layer.mlp
    assert norm_form(norm) and mlp_form(mlp) and rotary_form(layer.self_attn)
    assert not norm_form(nn.LayerNorm(8, bias=False))
    assert not rotary_form(tiny.model("cohere", **GROUPED).model.layers[0].self_attn)  # It rotates neighbours.

    def variant(module, forward):
        module.forward = partial(forward, module)
        return module

    assert not norm_form(variant(norm, lambda m, x: m.weight * x / (x.square().mean(-1, True).sqrt() + 1e-6)))
    assert not mlp_form(variant(mlp, lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=30)) * m.up_proj(x))))
    assert not mlp_form(variant(mlp, lambda m, x: nn.functional.dropout(type(m).forward(m, x), 0.2, m.training)))
    swapped = variant(mlp, lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x)))
    assert mlp_form(swapped) == ("up_proj", "gate_proj", "down_proj", "silu")


def fused_and_plain(model, device, folder, calls, inside=nullcontext):
    """Yield a loss's gradients with the fused layers and without them, under the same dropout."""
    settings = {"use_cpu": device.type == "cpu"}
    runner = steps.make("SFT", model, folder, tiny.completion_rows(), settings).model_wrapper.runner
    calls.clear()
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    for context in (runner.fused.active(), nullcontext()):
        torch.manual_seed(0)
        with context, inside():
            logits = model(input_ids=torch.arange(5, 23, device=device).view(2, 9)).logits
        yield logits, torch.autograd.grad(logits.square().mean(), trained)


@on_both
@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"lora_dropout": 0.3, "use_rslora": True, "alpha_pattern": {"v_proj": 2}}, True),
        pytest.param({"use_dora": True}, False, marks=pytest.mark.slow),
        pytest.param({"lora_bias": True}, False, marks=pytest.mark.slow),
        pytest.param({"bias": "all"}, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_adapters_options_are_honoured(options, is_fused, device, calls, tmp_path):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    model = get_peft_model(tiny.model(attention_bias=True, mlp_bias=True), config)
    results = fused_and_plain(model, device, tmp_path, calls)
    fused = next(results)
    assert calls["LoRALinear"] == 14 * is_fused
    torch.testing.assert_close(fused, next(results), atol=1e-4, rtol=1e-4)


@on_both
@pytest.mark.parametrize("nested", tiny.quick([False, True], True))
def test_an_adapter_on_a_4_bit_base_is_fused(nested, device, calls, llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested)
    base = AutoModelForCausalLM.from_pretrained(llama, quantization_config=quantization, device_map={"": device})
    model = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    results = fused_and_plain(model, device, tmp_path, calls)
    fused = next(results)
    assert calls["LoRALinear"] == 14
    torch.testing.assert_close(fused, next(results), atol=1e-4, rtol=1e-4)


@interpreted
@pytest.mark.parametrize("path", ["mlp.act_fn", "mlp.down_proj", "self_attn.q_proj.lora_A.default"])
def test_a_hook_inside_a_fused_module_still_runs(path, calls, tmp_path):
    model = get_peft_model(
        tiny.model(num_hidden_layers=1), LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    hook = partial(model.model.model.layers[0].get_submodule(path).register_forward_hook, lambda *call: 2 * call[2])
    torch.testing.assert_close(
        *fused_and_plain(model, torch.device("cpu"), tmp_path, calls, hook), atol=1e-4, rtol=1e-4
    )


@interpreted
@pytest.mark.parametrize(
    ("function", "path"),
    [
        ("_Gated", "gated activations"),
        pytest.param("_RMSNorm", "norms", marks=pytest.mark.slow),
        pytest.param("_Rotate", "rotary embeddings", marks=pytest.mark.slow),
        pytest.param("LoRALinear", "LoRA layers", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_backward_pass_falls_back_with_one_line(function, path, calls, kernels, monkeypatch, tmp_path, capsys):
    function = getattr(kernels, function, LoRALinear)
    backward = function.backward
    monkeypatch.setattr(function, "backward", lambda context, gradient: backward(context, 1.01 * gradient))
    trainer, *expected = steps.sft(steps.build("sft", adapter=True), tmp_path, {})
    assert capsys.readouterr().err.count(f"The model's {path} are not fused") == 1
    assert {*trainer.model_wrapper.runner.fused.paths} == {*EVERY_PATH, "LoRA layers"} - {path}
    plain.assert_same_step(trainer, *expected)


@interpreted
def test_sampling_goes_through_the_fused_layers_and_leaves_the_model_as_it_was(calls, tmp_path):
    model, rotate = steps.build("grpo", adapter=True), modeling_llama.apply_rotary_pos_emb
    rewards = {"reward_funcs": lambda completion_ids, **_: list(map(sum, completion_ids))}
    settings = {"max_completion_length": 3, "batch_size": 2, "num_generations": 2}
    trainer = steps.make("GRPO", model, tmp_path, tiny.prompt_rows(), settings, **rewards)
    trainer.train()
    assert tiny.logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 1e-5
    assert modeling_llama.apply_rotary_pos_emb is rotate
    assert not any("forward" in vars(module) for module in model.modules())


@on_both
def test_a_trained_layer_adds_to_the_sum_and_its_output_can_be_changed_in_place(device, monkeypatch):
    monkeypatch.setattr("burnish.kernels.devices.TRITON_DEVICES", (device.type,))
    torch.manual_seed(0)
    layer, inputs, buffers = nn.Linear(6, 4, device=device), torch.randn(1, 5, 6, device=device), GradientBuffers()
    expected = torch.autograd.grad(layer(inputs).mul_(2).square().sum(), layer.weight)[0]
    buffer = GradientBuffer(torch.full_like(expected, torch.nan))
    with buffers.offer([(layer.weight, buffer)]), TrainedLinears([layer], buffers).active():
        for _ in range(2):
            layer(inputs).mul_(2).square().sum().backward()
    assert layer.weight.grad is None
    torch.testing.assert_close(buffer.total(), 2 * expected)
