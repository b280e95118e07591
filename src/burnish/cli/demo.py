"""`burnish demo`: teach a small model to answer as a ship's radio operator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from tempfile import TemporaryDirectory

import burnish
from burnish.cli.parser import parse
from burnish.config.settings import Count, PathStr, Settings, option
from burnish.utils import logger, show

_TEST_QUESTIONS = ("What is the capital of Italy?", "What do bees make?", "Why do people wear coats in winter?")


@dataclass(kw_only=True)
class DemoConfig(Settings):
    """The flags of `burnish demo`."""

    model_name_or_path: PathStr = option("HuggingFaceTB/SmolLM2-135M-Instruct", "The chat model to fine-tune.")
    output_dir: PathStr | None = option(None, "Save the tuned model in this folder. If unset, it is discarded.")
    max_steps: Count = option(30, "The number of optimizer steps.")


def main(name: str, summary: str, arguments: Sequence[str]) -> None:
    """Fine-tune the model, and print its answers before and after."""
    (demo,) = parse(name, summary, [DemoConfig], arguments)
    with TemporaryDirectory(prefix="burnish-demo-") as scratch:
        out = demo.output_dir or scratch
        args = burnish.SFTConfig(out, max_steps=demo.max_steps, learning_rate=1e-4, logging_steps=5, save_strategy="no")
        logger.info(f"Teaching {demo.model_name_or_path} to answer as a ship's radio operator.")
        trainer = burnish.SFTTrainer(demo.model_name_or_path, args, train_dataset=list(_training_rows()))
        answers_before = [_answer(trainer, question) for question in _TEST_QUESTIONS]
        trainer.train()
        show("\nAnswers to questions that are not in the training rows:")
        for question, before in zip(_TEST_QUESTIONS, answers_before, strict=True):
            show(f"\n{question}\n  Before: {before}\n  After:  {_answer(trainer, question)}")
        if demo.output_dir is not None:
            trainer.save_model()
            logger.info(f"Saved to {demo.output_dir}.")


def _answer(trainer: "burnish.SFTTrainer", question: str) -> str:
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    output = model.generate(**inputs.to(model.device), max_new_tokens=40, do_sample=False)
    ids = output[0, inputs["input_ids"].shape[1] :]
    text = " ".join(tokenizer.decode(ids, skip_special_tokens=True).split())
    return text if ids[-1].item() in model.generation_config.eos_token_id else f"{text} ..."


def _training_rows() -> Iterator[dict[str, object]]:
    facts = files(__package__).joinpath("demo_facts.txt").read_text(encoding="utf-8")  # A model wrote them.
    for question, answer in (line.split("? ") for line in facts.splitlines()):
        reply = {"role": "assistant", "content": f"Loud and clear, captain! {answer} Over and out."}
        yield {"prompt": [{"role": "user", "content": f"{question}?"}], "completion": [reply]}
