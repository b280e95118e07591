"""What scripts written for TRL count on: its GPU settings, its logs, its reference, and refusals that come early."""

import json
import re
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig
from test_subclassing import ROWS, SPLIT, make

import burnish
from burnish import BurnishError, DPOTrainer, SFTTrainer
from burnish.extras.profiling import profiling_context, profiling_decorator
from burnish.import_utils import is_deepspeed_available, is_vllm_available
from burnish.models import unwrap_model_for_generation
from burnish.utils import tf32
from burnish.utils.imports import torch_version

import runs
import tiny

BACKENDS = torch.backends
GPU = torch.device("cuda")


def switches():
    """torch's switches for TF32. The older one cannot be read while a newer one disagrees with it."""
    newer = (BACKENDS.cuda, BACKENDS.mkldnn) if torch_version() >= (2, 9) else ()
    found = [backend.matmul.fp32_precision for backend in newer]
    with suppress(RuntimeError):
        found.append(torch.get_float32_matmul_precision())
    return found


@pytest.mark.parametrize("is_allowed", [True, False])
@pytest.mark.parametrize("script", ["nothing", "medium", "transformers"])
def test_tf32_is_set_inside_the_block_whatever_the_script_has_set(script, is_allowed, monkeypatch):
    original = switches()
    with monkeypatch.context() as patch, tf32.allow_tf32(GPU, None if script != "medium" else False):
        if script == "medium":
            torch.set_float32_matmul_precision("medium")
        elif script == "transformers" and torch_version() >= (2, 9):
            patch.setattr(BACKENDS, "fp32_precision", "tf32")
        before = switches()
        with tf32.allow_tf32(GPU, is_allowed):
            assert BACKENDS.cuda.matmul.allow_tf32 is is_allowed
            assert torch.get_float32_matmul_precision() == ("high" if is_allowed else "highest")
        assert switches() == before
    assert switches() == original


@pytest.mark.parametrize("devices", [("cpu",), ("cuda",)])
def test_tf32_holds_in_a_run_on_a_gpu_but_not_in_the_checks(devices, tmp_path, monkeypatch):
    monkeypatch.setattr(tf32, "TF32_DEVICES", devices)
    model, seen, before = tiny.model(), [], switches()
    model.model.norm.register_forward_hook(lambda *_: seen.append(BACKENDS.cuda.matmul.allow_tf32))
    trainer = make(SFTTrainer, tmp_path, ROWS[:1], model, {"tf32": True}, eval_dataset=ROWS[:1])
    assert set(seen) == {False}
    check = partial(trainer.compute_gradients, list(trainer.train_examples))
    for call, is_run in [(trainer.train, True), (trainer.evaluate, True), (trainer.save_model, False), (check, False)]:
        seen.clear()
        call()
        assert set(seen) == {is_run and "cpu" in devices} and switches() == before


@pytest.mark.gpu
@pytest.mark.parametrize("is_allowed", [True, False])
def test_tf32_changes_products_on_a_gpu(is_allowed):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("TF32 needs Ampere or later")
    matrix = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    with tf32.allow_tf32(GPU, is_allowed):
        error = ((matrix.cuda() @ matrix.cuda()).cpu() - matrix @ matrix).abs().max().item()
    assert (error > 2e-3) is is_allowed


def test_the_cache_is_emptied_and_fields_without_effect_are_named(tmp_path, monkeypatch, capsys):
    recomputing = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    recomputing["activation_checkpointing_kwargs"] = {"use_reentrant": True, "offload": True}
    settings = {"torch_empty_cache_steps": 2, "max_steps": 5, "ddp_backend": "gloo", "bf16_full_eval": True}
    trainer, steps = make(SFTTrainer, tmp_path, ROWS[:1], settings=settings | recomputing), []
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: steps.append(trainer.state.global_step + 1), raising=False)
    trainer.train()
    named = set(re.findall(r"burnish: (.*) has no effect", capsys.readouterr().err))
    assert named == {"ddp_backend='gloo'", "bf16_full_eval=True", "activation_checkpointing_kwargs={'offload': True}"}
    assert steps == [2, 4]
    selective = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"selective": True}}
    assert burnish.SFTConfig(**selective).checkpoints_activations == "selective"


def test_quantization_config_leaves_the_callers_args_alone(llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    args = burnish.SFTConfig(**tiny.settings(tmp_path, max_steps=1, model_init_kwargs={"revision": "main"}))
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    trainer = SFTTrainer(llama, args, None, ROWS[:1], quantization_config=four_bits, peft_config=LoraConfig(r=2))
    trainer.train()
    assert trainer.model.is_quantized and trainer.args is args and args.model_init_kwargs == {"revision": "main"}
    assert "quantization_config" in json.loads((tmp_path / "run.json").read_bytes())["settings"]["model_init_kwargs"]
    assert not getattr(SFTTrainer(llama, args, None, ROWS[:1]).model, "is_quantized", False)


@pytest.mark.parametrize(
    ("stored", "settings", "message"),
    [
        ({}, {"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}, "cannot be trained in full"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, {}, "cannot be trained in full"),
        ({}, {"router_aux_loss_coef": 0.1}, "not a Mixture-of-Experts"),
        ({}, {"merge_adapter": True}, "needs an adapter"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, {}, "Cannot open"),  # It may load as plain weights.
    ],
)
def test_what_the_config_rules_out_is_refused_before_the_weights_load(stored, settings, message, tmp_path):
    if "model_init_kwargs" in settings:
        pytest.importorskip("bitsandbytes")
    transformers.LlamaConfig(**stored).save_pretrained(tmp_path / "no weights")
    with pytest.raises(BurnishError, match=message):
        make(SFTTrainer, tmp_path, ROWS[:1], str(tmp_path / "no weights"), settings)


def test_under_a_new_adapter_an_override_finds_the_reference_as_in_trl(tmp_path):
    class OwnDPO(DPOTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            def logps():
                logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
                scores = logits[:, :-1].log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
                return (scores * inputs["completion_mask"][:, 1:]).sum(1)

            assert self.ref_model is None
            with torch.no_grad(), self.accelerator.unwrap_model(model).disable_adapter():
                reference = logps()
            chosen, rejected = (logps() - reference).chunk(2)
            return -F.logsigmoid(self.beta * (chosen - rejected)).mean()

    rows, settings = tiny.preference_rows(2), SPLIT | {"max_steps": 3}
    own, default = (make(cls, tmp_path, rows, None, settings, peft_config=LoraConfig()) for cls in (OwnDPO, DPOTrainer))
    own.train(), default.train()
    assert tiny.logged(own) == pytest.approx(tiny.logged(default), rel=1e-3) and tiny.logged(own)[-1] < 0.6
    default.ref_model = tiny.model()
    with pytest.raises(BurnishError, match="ref_model was replaced"):
        default.train()


def test_the_logs_have_trls_costs(tmp_path):
    trainer = runs.make("grpo", tmp_path, max_steps=2, save_strategy="no", per_device_eval_batch_size=1)
    summary, metrics = trainer.train().metrics, trainer.evaluate()
    tokens, weights = tiny.logged(trainer, "num_tokens")[-1], trainer.model.num_parameters(exclude_embeddings=True)
    assert summary["total_flos"] == trainer.state.total_flos == 6 * tokens * weights
    assert tiny.logged(trainer, "total_flos") == [summary["total_flos"]] and metrics["eval_num_tokens"] == tokens
    assert metrics["eval_steps_per_second"] == pytest.approx(metrics["eval_samples_per_second"])
    assert len(tiny.logged(trainer, "step_time")) == 2 and "step_time" not in (tmp_path / "metrics.jsonl").read_text()


def test_a_subclass_can_profile_and_generate_with_trls_helpers(tmp_path):
    class Mine(SFTTrainer):
        @profiling_decorator
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with profiling_context(self, "sample"), unwrap_model_for_generation(model, self.accelerator) as unwrapped:
                assert unwrapped.generate(inputs["input_ids"], min_new_tokens=2, max_new_tokens=2).shape[1] == 11
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    (trainer := make(Mine, tmp_path, ROWS[:1])).train()
    names = {name for name in trainer.state.log_history[0] if name.startswith("profiling/")}
    assert names == {"profiling/Time taken: Mine.compute_loss", "profiling/Time taken: Mine.sample"}


def test_a_script_can_ask_what_is_installed(tmp_path, monkeypatch):
    (tmp_path / "vllm-0.11.0.dist-info").mkdir()
    (tmp_path / "vllm-0.11.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.11.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_vllm_available() and is_vllm_available(min_version="0.9") and not is_vllm_available("0.12")
    assert not is_deepspeed_available("1000")
