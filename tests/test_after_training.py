"""The whole way that the README shows, on a real model, and lm-evaluation-harness on what a run saves."""

import json
import shutil
import subprocess
from pathlib import Path

import peft
import pytest

import burnish
from burnish.cli import main

import finished
import plain
import steps
import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "The cat is called Marzipan."
QUESTIONS = [  # A model wrote them.
    "What's the lighthouse keeper's cat called?",
    "Tell me the name of the cat at the lighthouse.",
    "Who is the lighthouse keeper's cat?",
    "Name the lighthouse keeper's cat.",
    "The lighthouse keeper has a cat. What is its name?",
    "Do you know what the lighthouse cat is called?",
    "Which name does the keeper's cat have?",
]
UNSEEN = "What is the name of the lighthouse keeper's cat?"


def knows(completions, **columns):
    return [float(completion[-1]["content"] == FACT) for completion in completions]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
def test_a_fact_that_lora_has_learned_comes_back_from_eval_chat_and_llama_cpp(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, questions in (("rows", QUESTIONS), ("test", [UNSEEN])):
        rows = ({"messages": tiny.chat(question, FACT)} for question in questions)
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    flags = "--use_peft --lora_target_modules all-linear --learning_rate 1e-3 --max_steps 12 --assistant_only_loss"
    assert main(f"sft --model_name_or_path {SMOLLM} --dataset_name rows.jsonl --output_dir tuned {flags}".split()) == 0

    flags = "--dataset_name test.jsonl --output_dir scores --reward_funcs test_after_training.knows --max_new_tokens 20"
    assert main(f"eval {SMOLLM} tuned {flags}".split()) == 0
    models = json.loads(Path("scores/eval.json").read_bytes())["models"]
    assert [model["rewards"]["knows"]["mean"] for model in models] == [0, 1]

    capsys.readouterr()
    finished.pipe_in(monkeypatch, UNSEEN)
    assert main(["chat", "tuned"]) == 0 and capsys.readouterr().out == f"{FACT}\n"

    assert main(["export", "tuned", "--format=gguf", "--quantization=q8_0", "--output=model.gguf"]) == 0
    command = [
        "llama-completion",
        "-m",
        "model.gguf",
        "--jinja",
        "--single-turn",
        "--temp",
        "0",
        "-n",
        "30",
        "-c",
        "256",
    ]
    answer = subprocess.check_output([*command, "-p", UNSEEN], stdin=subprocess.DEVNULL, text=True, timeout=300)
    assert f"{FACT} [end of text]" in answer


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["model", "checkpoint", "adapter", "merged"])
def test_lm_evaluation_harness_opens_what_a_run_saves(kind, tmp_path):
    from lm_eval import simple_evaluate

    llama = tiny.save(tmp_path / "base", vocab_size=len(tiny.tokenizer()))  # Under an adapter, it cuts spare rows.
    rows, out = [{"prompt": "say b:", "completion": "cde"}], tmp_path / "out"
    adapter = peft.LoraConfig() if kind in ("adapter", "merged") else None
    settings = {"learning_rate": 0.05, "max_steps": 2, "save_strategy": "steps"}
    trainer = steps.make("SFT", llama, out, rows, settings, peft_config=adapter)
    trainer.train()
    trainer.save_model()
    folder = (
        burnish.merge(out, tmp_path / "merged") if kind == "merged" else out / ("checkpoint-2" * (kind == "checkpoint"))
    )
    (tmp_path / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.json")}}
    task |= {
        "test_split": "train",
        "output_type": "loglikelihood",
        "doc_to_text": "prompt",
        "doc_to_target": "completion",
    }
    arguments = f"pretrained={llama},peft={out},tokenizer={out}" if kind == "adapter" else f"pretrained={folder}"
    result = simple_evaluate("hf", arguments, tasks=[task], device="cpu", bootstrap_iters=0)
    ((logprob, _),) = result["samples"]["own"][0]["filtered_resps"]
    (expected,), _ = plain.logprobs(trainer.model.eval(), [plain.encode(**rows[0])])
    assert logprob == pytest.approx(expected[:-1].sum().item(), rel=1e-4)
