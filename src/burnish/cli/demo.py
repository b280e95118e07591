"""`burnish demo`: teach a small model to answer as a ship's radio operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import burnish
from burnish.cli.demo_data import UNSEEN_QUESTIONS, training_rows
from burnish.cli.flags import parse
from burnish.config.settings import Count, Location, Settings, option
from burnish.core.console import say, show


@dataclass(kw_only=True)
class DemoConfig(Settings):
    model_name_or_path: Location = option("HuggingFaceTB/SmolLM2-135M-Instruct", "A chat model.")
    output_dir: Location | None = option(None, "Keep the tuned model in this folder.")
    max_steps: Count = option(30, "Optimizer steps.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    (demo,) = parse(name, summary, [DemoConfig], arguments)
    with TemporaryDirectory(prefix="burnish-demo-") as scratch:
        args = burnish.SFTConfig(
            demo.output_dir or scratch,
            max_steps=demo.max_steps,
            learning_rate=1e-4,
            logging_steps=5,
            save_strategy="no",
        )
        say(f"Teaching {demo.model_name_or_path} to answer as a ship's radio operator.")
        trainer = burnish.SFTTrainer(demo.model_name_or_path, args, train_dataset=training_rows())
        before = [_answer(trainer, question) for question in UNSEEN_QUESTIONS]
        trainer.train()
        show("\nAnswers to questions that are not in the training rows:")
        for question, old in zip(UNSEEN_QUESTIONS, before, strict=True):
            show(f"\n{question}\n  Before: {old}\n  After:  {_answer(trainer, question)}")
        if demo.output_dir is not None:
            trainer.save_model()
            say(f"Saved to {demo.output_dir}.")


def _answer(trainer: Any, question: str) -> str:
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    ids = model.generate(**inputs.to(model.device), max_new_tokens=40, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    text = " ".join(tokenizer.decode(ids, skip_special_tokens=True).split())
    return text if ids[-1].item() in model.generation_config.eos_token_id else f"{text} ..."
