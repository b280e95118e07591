"""Every trainer's export is checked and opens as the trained model, in any precision and on several ranks."""

import json
import threading
from pathlib import Path
from unittest.mock import patch

import peft
import psutil
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from test_parallel import LAYOUTS, cases, two  # noqa: F401

import burnish
from burnish import BurnishError, SFTConfig, SFTTrainer
from burnish.models import export_check
from burnish.models.export import Exporter
from burnish.sae import files as sae_files
from burnish.utils.hardware import trim_heap_above

import forks
import runs
import seeing
import tiny

pytestmark = forks.same_server
IDS = torch.tensor([[9, 40, 77, 41, 120, 5, 200, 33]])
METHODS = ["sft", "dpo", "kto", "orpo", "reward", "grpo", "rloo", "online dpo", "distillation"]
PRECISIONS = ["fp32", "bf16", "fp16", "4-bit"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It is stored in bf16, as most are, and is wide enough for 4-bit blocks."""
    return tiny.save(tmp_path_factory.mktemp("base"), dtype=torch.bfloat16, hidden_size=64, intermediate_size=128)


def trained(method, base, folder, lora, precision="fp32", **fields):
    kind, rows, own = runs.RUNS[method]
    fields |= {"max_steps": 2, "batch_size": 4, "learning_rate": 1e-2, "merge_adapter": lora}
    fields |= {precision: True} if precision in ("bf16", "fp16") else {}
    if precision == "4-bit":
        fields["model_init_kwargs"] = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    arguments = {"peft_config": LoraConfig(r=2)} if lora else {}
    arguments |= {"reward_funcs": runs.noisy_reward} if kind in ("GRPO", "RLOO", "OnlineDPO") else {}
    arguments |= {"teacher_model": tiny.model(seed=1)} if kind == "Distillation" else {}
    args = getattr(burnish, f"{kind}Config")(**tiny.settings(folder, **own | fields))
    trainer = getattr(burnish, f"{kind}Trainer")(base, args=args, train_dataset=rows(), **arguments)
    trainer.train()
    return trainer


def save_and_count_checks(trainer):
    with patch.object(export_check, "check_logits", wraps=export_check.check_logits) as check:
        trainer.save_model()
    return check.call_count


def opened(method, folder, adapter=None):
    if method == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype="float32")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return model if adapter is None else PeftModel.from_pretrained(model, adapter)


def assert_same(model, other, tolerance=1e-4, inputs=None):
    with torch.no_grad():
        actual, expected = (each.eval()(**inputs or {"input_ids": IDS}).logits for each in (model, other))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("method", "lora", "precision"),
    tiny.covering(METHODS, [False, True], PRECISIONS, unless=lambda _, lora, kind: kind == "4-bit" and not lora),
)
def test_an_export_is_checked_and_holds_the_master_weights(method, lora, precision, base, tmp_path):
    trainer = trained(method, base, tmp_path, lora, precision, dtype="float32")
    assert save_and_count_checks(trainer) == 1 + lora
    saved = opened(method, base, tmp_path) if lora else opened(method, tmp_path)
    for name, master in trainer._weights.masters.items():
        assert torch.equal(saved.get_parameter(name), master)
    if lora:
        assert_same(opened(method, tmp_path / "merged"), saved)


@pytest.mark.parametrize("lora", [False, True])
def test_a_requested_half_precision_passes_the_check(lora, base, tmp_path):
    assert save_and_count_checks(trained("sft", base, tmp_path, lora, dtype="bfloat16")) == 1 + lora
    assert {values.dtype for values in load_file(next(tmp_path.glob("*.safetensors"))).values()} == {torch.bfloat16}


def test_weights_that_transformers_keeps_in_fp32_are_saved_so(tmp_path):
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "moe_intermediate_size": 16}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2}
    trainer = trained("sft", tiny.save(tmp_path / "base", "glm4_moe", **sizes), tmp_path, False, dtype="bfloat16")
    trainer.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, weight in saved.named_parameters():
        assert torch.equal(weight, trainer.model.get_parameter(name).to(weight.dtype))


@pytest.mark.parametrize(("architecture", "lora"), tiny.covering(seeing.ARCHITECTURES, [False, True]))
def test_a_vision_model_opens_as_it_was_trained(architecture, lora, tmp_path):
    seeing.model(architecture).save_pretrained(tmp_path / "base")
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=1, learning_rate=1e-2, merge_adapter=lora))
    rows, config = seeing.completion_rows(3), LoraConfig(r=2, target_modules="all-linear") if lora else None
    trainer = SFTTrainer(
        str(tmp_path / "base"), args, None, rows, None, seeing.processor(architecture), peft_config=config
    )
    trainer.train()
    assert save_and_count_checks(trainer) == 1 + lora
    load, inputs = transformers.AutoModelForImageTextToText.from_pretrained, seeing.inputs(architecture, rows[1])
    assert_same(load(tmp_path / "merged" if lora else tmp_path), trainer.model, inputs=inputs)
    if lora:
        assert_same(PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path), trainer.model, inputs=inputs)


class WithArgument(transformers.LlamaForCausalLM):
    def __init__(self, config, note):
        super().__init__(config)


def test_a_class_that_its_folder_cannot_open_is_saved_with_a_warning(tmp_path, capsys):
    model, args = WithArgument(tiny.model().config, "note"), SFTConfig(**tiny.settings(tmp_path))
    SFTTrainer(model, args, None, tiny.completion_rows(2), None, tiny.tokenizer()).save_model()
    assert "WithArgument needs more than its folder" in capsys.readouterr().err
    assert_same(opened("sft", tmp_path), model)


def test_an_adapter_is_saved_whatever_its_base_holds(tmp_path, capsys):
    trainer = runs.make("sft with lora", tmp_path)
    norm = trainer.model.get_base_model().model.norm
    norm.kept = 2 * torch.ones(1, requires_grad=True)
    assert save_and_count_checks(trainer) == 1
    norm.lock = threading.Lock()
    trainer.save_model(tmp_path / "again")
    assert "its base cannot be copied" in capsys.readouterr().err
    assert_same(PeftModel.from_pretrained(tiny.model(), tmp_path / "again"), trainer.model)


@pytest.mark.slow
def test_a_model_that_cannot_run_layer_by_layer_is_saved_with_a_warning(tmp_path, capsys):
    """RWKV rescales all its layers in place before its first pass in evaluation mode."""
    base = tiny.save(tmp_path / "base", "rwkv", intermediate_size=48, attention_hidden_size=32)
    trained("sft", base, tmp_path, True).save_model()
    assert capsys.readouterr().err.count("the logits are not compared") == 2
    assert_same(opened("sft", tmp_path / "merged"), opened("sft", base, tmp_path))


@pytest.mark.parametrize("method", tiny.quick(["IA3", "OSF", "LNTuning", "LoHa", "Vera"], "OSF"))
def test_other_methods_of_peft_pass_the_check(method, llama, tmp_path):
    """OSF decomposes the base's weights when it is opened."""
    targets = {} if method in ("IA3", "LNTuning") else {"target_modules": ["q_proj", "v_proj"]}
    args = SFTConfig(**tiny.settings(tmp_path, max_steps=1, learning_rate=1e-2))
    config = getattr(peft, f"{method}Config")(**targets)
    trainer = SFTTrainer(llama, args, None, tiny.completion_rows(2), peft_config=config)
    trainer.train()
    assert save_and_count_checks(trainer)
    assert_same(opened("sft", llama, tmp_path), trainer.model)


def test_an_sae_that_opens_as_another_is_an_error(tmp_path, monkeypatch):
    def write(folder, form, tensors):
        sae_files.write_sae(folder, sae_files.SAEFormat(form.activation, k=1), tensors)

    monkeypatch.setattr("burnish.trainers.sae.write_sae", write)
    with pytest.raises(BurnishError, match=r"SAE is not the trained one.*rescued-1"):
        runs.make("topk saes", tmp_path).save_model()
    assert (tmp_path / "rescued-1/trained_weights.safetensors").exists() and not list(tmp_path.glob("*/cfg.json"))


def saved_then_spoiled(method, base, folder, lora, precision, layout):
    """Save well, then save with a wrong config. Return the number of checks and the second save's error."""
    file, change = ("adapter_config.json", {"lora_alpha": 800}) if lora else ("config.json", {"rms_norm_eps": 1.0})

    def export(self, staged, exact, original=Exporter.export):
        original(self, staged, exact)
        Path(staged, file).write_text(json.dumps(json.loads((staged / file).read_bytes()) | change), encoding="utf-8")

    trainer = trained(method, base, folder, lora, precision, dtype="float32", **layout)
    checks = save_and_count_checks(trainer)
    with patch.object(Exporter, "export", export):
        try:
            trainer.save_model()
        except BurnishError as error:
            return checks, str(error)
    return checks, ""


ON_RANKS = [
    (layout, method, lora, precision)
    for layout in ("replicated", "fsdp", "fsdp, offloaded", "tensor", "context")
    for method, precision in (("sft", "bf16"), ("dpo", "fp32"), ("reward", "fp32"), ("grpo", "fp32"))
    for lora in (False, True)
]


@pytest.mark.parametrize(("layout", "method", "lora", "precision"), cases(*ON_RANKS, slow=True))
def test_two_ranks_check_their_export(layout, method, lora, precision, two, base, tmp_path):  # noqa: F811
    results = two.call(saved_then_spoiled, method, base, tmp_path / "ranks", lora, precision, LAYOUTS[layout])
    (checks, error), (_, others_error) = results
    assert checks == 1 + lora and "is not the trained one" in error
    assert others_error == ("" if layout in ("replicated", "context") else error)  # It saves whole weights alone.
    saved = opened(method, base, tmp_path / "ranks") if lora else opened(method, tmp_path / "ranks")
    for name, weight in load_file(tmp_path / "ranks/rescued-1/trained_weights.safetensors").items():
        assert torch.equal(saved.get_parameter(name), weight)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_the_check_holds_no_second_model(lora, tmp_path):
    shape = {"vocab_size": 49152, "hidden_size": 1536, "intermediate_size": 5120, "num_attention_heads": 24}
    with torch.device("meta"):
        model = tiny.model(num_hidden_layers=48, num_key_value_heads=8, **shape).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():  # Drawing every value would take minutes.
        weight.data.copy_((torch.randn(weight.shape[-1]) * 0.02).bfloat16())
    model.get_input_embeddings().weight.data[: tiny.VOCABULARY].normal_(std=0.02)
    model.save_pretrained(tmp_path / "base"), tiny.tokenizer().save_pretrained(tmp_path / "base")
    stored = 2 * model.num_parameters()
    del model
    args, config = (
        SFTConfig(**tiny.settings(tmp_path, bf16=True, memory_budget="100GB")),
        LoraConfig() if lora else None,
    )
    trainer = SFTTrainer(str(tmp_path / "base"), args, None, tiny.completion_rows(1), peft_config=config)
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            sizes.append(psutil.Process().memory_info().rss)

    def check(folder, original=trainer._check_export):
        freed = [torch.ones(1 << 22) for _ in range(200)]  # Training leaves holes like these in the heap.
        del freed[:-1]
        trim_heap_above(0)
        sizes.append(psutil.Process().memory_info().rss)
        threading.Thread(target=watch, daemon=True).start()
        try:
            original(folder)
        finally:
            done.set()

    trainer._check_export = check
    trainer.save_model()
    added = max(sizes) - sizes[0]
    print(f"The base has {stored / 1e9:.2f} GB. The check adds {added / 1e9:.2f} GB to {sizes[0] / 1e9:.2f}.")
    assert len(sizes) > 1 and added < stored / 3
