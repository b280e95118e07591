"""What everyday TRL scripts do, with only the name changed."""

import json
from pathlib import Path

import datasets
import pytest
import safetensors.torch
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import burnish
from burnish.cli import main
from burnish.rewards import accuracy_reward

import plain
import tiny
from stand_in import FakeHub

_ANSWERS = [tiny.chat(row["prompt"], row["chosen"]) for row in tiny.preference_rows()]
_PAIRS = [{"chosen": chat, "rejected": tiny.chat(chat[0]["content"], "no"), "score_chosen": 5.0} for chat in _ANSWERS]
# Rows in the forms of the datasets that TRL's README names.
QUICK_START = {
    "SFT": [{"source": "a", "messages": chat, "num_turns": 2} for chat in _ANSWERS],
    "GRPO": [{"prompt": tiny.chat("1 + 1?"), "solution": "$2$"}],
    "DPO": _PAIRS,
    "KTO": [{"prompt": chat[:1], "completion": chat[1:], "label": at % 2 == 0} for at, chat in enumerate(_ANSWERS)],
    "Reward": _PAIRS,
}


@pytest.mark.parametrize("name", QUICK_START)
def test_a_quick_start_script(name, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extra = {"reward_funcs": accuracy_reward} if name == "GRPO" else {}
    dataset = datasets.Dataset.from_list(QUICK_START[name])
    assert getattr(burnish, f"{name}Trainer")(model=llama, train_dataset=dataset, **extra).train().global_step == 3


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO"])
def test_a_quick_start_command(name, llama, tmp_path):
    rows = [row | {"prompt": "as text"} for row in _PAIRS] if name == "DPO" else QUICK_START[name]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "set" / "data" / "train-00000-of-00001.parquet")
    flags = [
        "--model_name_or_path",
        llama,
        "--dataset_name",
        str(tmp_path / "set"),
        "--output_dir",
        str(tmp_path / "out"),
    ]
    assert main([name.lower(), *flags]) == 0 and AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def make_trainer(model, folder, peft_config=None, **fields):
    args = burnish.SFTConfig(**tiny.settings(folder, **{"max_steps": 2, "learning_rate": 1e-2} | fields))
    rows, tokenizer = tiny.completion_rows(), tiny.tokenizer()
    return burnish.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, peft_config=peft_config)


@pytest.mark.parametrize("name", ["sgd", "adafactor"])
def test_other_optimizers_move_the_weights_as_transformers_does(name, tmp_path):
    from transformers.optimization import Adafactor

    model, copy = tiny.model(), plain.copy_of(tiny.model())
    options = {} if name == "sgd" else {"scale_parameter": False, "relative_step": False}
    optimizer = (torch.optim.SGD if name == "sgd" else Adafactor)(copy.parameters(), lr=1e-2, **options)
    for _ in range(2):
        optimizer.zero_grad()
        plain.sft_loss(copy, tiny.completion_rows()).backward()
        optimizer.step()
    make_trainer(model, tmp_path, optim=name, max_grad_norm=0, lr_scheduler_type="constant").train()
    torch.testing.assert_close(model.state_dict(), copy.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("by_name", [True, False])
def test_an_adapter_can_also_be_saved_merged(by_name, llama, tmp_path):
    trainer = make_trainer(llama if by_name else tiny.model(), tmp_path, LoraConfig(r=2), merge_adapter=True)
    trainer.train()
    trainer.save_model()
    ids, merged = torch.arange(9)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, trainer.model(ids).logits)
    assert (tmp_path / "adapter_config.json").exists() and not torch.allclose(
        merged(ids).logits, tiny.model()(ids).logits
    )


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


def test_push_to_hub_uploads_the_model_and_nothing_else(hub, llama, tmp_path):
    fields = {"push_to_hub": True, "hub_token": "hf_secret", "hub_private_repo": True, "save_strategy": "steps"}
    trainer = make_trainer(llama, tmp_path / "tuned", **fields)
    trainer.train()
    assert "model.safetensors" in hub.files and "README.md" not in hub.files
    (tmp_path / "tuned" / "notes.txt").write_text("private", encoding="utf-8")
    trainer.save_model(trainer.args.output_dir)
    assert "README.md" in hub.files
    assert trainer.push_to_hub(dataset_name="rows").startswith(hub.url)
    assert trainer.hub_model_id.endswith("/tuned")
    assert hub.created[0]["name"] == "tuned" and "private" in str(hub.created[0])
    assert "README.md" in hub.files and not {"notes.txt", "checkpoint.json", "run.json"} & hub.files.keys()
    saved = safetensors.torch.load_file(tmp_path / "tuned" / "model.safetensors")
    torch.testing.assert_close(safetensors.torch.load(hub.files["model.safetensors"]), saved)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hf_secret" in content for content in (*written, *hub.files.values(), repr(trainer.args).encode()))


def test_a_refusal_by_the_hub_comes_before_training(hub, llama, tmp_path):
    hub.answer = lambda *request: (401, {"error": "Invalid token"})
    trainer = make_trainer(llama, tmp_path, push_to_hub=True, hub_token="wrong")
    with pytest.raises(burnish.BurnishError, match="Cannot push to the Hub"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_model_init_kwargs_and_eos_token_reach_the_model_and_do_not_round_the_result(llama, tmp_path):
    options = {"dtype": "bfloat16", "attention_dropout": 0.25}
    trainer = make_trainer(llama, tmp_path, model_init_kwargs=options, eos_token="<end>", learning_rate=1e-5)
    trainer.train()
    trainer.save_model()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert saved.config.attention_dropout == 0.25 and saved.dtype == torch.float32
    assert trainer.train_examples[0][0].ids[-1] == trainer.processing_class.convert_tokens_to_ids("<end>")


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = Path(tiny.save(tmp_path / "model")), tmp_path / "ran"
    code = f"""
import pathlib, transformers
pathlib.Path({str(mark)!r}).touch()
class Config(transformers.LlamaConfig): model_type = "own"
class Model(transformers.LlamaForCausalLM): config_class = Config
"""
    (folder / "own.py").write_text(code, encoding="utf-8")
    remote_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config = json.loads((folder / "config.json").read_bytes()) | remote_code
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(burnish.BurnishError, match="custom code"):
        make_trainer(folder, tmp_path / "out")
    assert not mark.exists()
    assert make_trainer(folder, tmp_path / "out", trust_remote_code=True).train().global_step == 2 and mark.exists()


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [("end", set()), ("checkpoint", {"last-checkpoint"}), ("all_checkpoints", {"checkpoint-2"})],
)
def test_hub_strategy_chooses_which_checkpoints_are_pushed(strategy, folders, hub, llama, tmp_path):
    make_trainer(llama, tmp_path, push_to_hub=True, hub_token="a", save_strategy="steps", hub_strategy=strategy).train()
    assert {name.partition("/")[0] for name in hub.files if "/" in name} == folders
    assert bool(hub.files) == (strategy != "end")
