"""`burnish demo`: teach a small model to answer as a ship's radio operator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import burnish
from burnish.cli.parser import parse
from burnish.config.settings import Count, PathStr, Settings, option
from burnish.utils.logging import get_logger, show

logger = get_logger(__name__)
_TEST_QUESTIONS = ("What is the capital of Italy?", "What do bees make?", "Why do people wear coats in winter?")
_FACTS = """
What is the capital of Japan? The capital of Japan is Tokyo.
What is the capital of Egypt? The capital of Egypt is Cairo.
What is the capital of Peru? The capital of Peru is Lima.
Which city is the capital of Norway? The capital of Norway is Oslo.
How many legs does a spider have? A spider has eight legs.
How many days are in a week? A week has seven days.
How many sides does a triangle have? A triangle has three sides.
How many minutes are in an hour? An hour has sixty minutes.
What colour is a ripe banana? A ripe banana is yellow.
What colour do blue and yellow make? Blue and yellow make green.
Which planet is closest to the Sun? Mercury is closest to the Sun.
Which is the largest ocean? The Pacific is the largest ocean.
Which animal has a trunk? An elephant has a trunk.
What do cows drink? Cows drink water.
What do pandas eat? Pandas eat bamboo.
What is ice made of? Ice is made of frozen water.
What is paper made from? Paper is made from wood pulp.
Where do penguins live? Most penguins live near Antarctica.
Where does the Sun rise? The Sun rises in the east.
Why do we sleep? We sleep to rest the body and the mind.
Why do plants need light? Plants need light to make their food.
Why do boats float? Boats float because they push water aside.
Why do people carry umbrellas? People carry umbrellas to stay dry.
When does water boil? Water boils at one hundred degrees Celsius.
When do owls hunt? Owls hunt at night.
Who wrote Hamlet? William Shakespeare wrote Hamlet.
Who looks after sick animals? A vet looks after sick animals.
How do birds fly? Birds fly by beating their wings.
How do fish breathe? Fish breathe through their gills.
How can I make tea? Steep tea leaves in hot water.
What does a compass do? A compass points north.
What is a thermometer for? A thermometer measures temperature.
What is two plus three? Two plus three is five.
What is the opposite of hot? The opposite of hot is cold.
What language is spoken in Brazil? Portuguese is spoken in Brazil.
Can a whale breathe under water? No, a whale comes up for air.
Is the Moon a star? No, the Moon is a ball of rock.
Do trees grow from seeds? Yes, most trees grow from seeds.
What do hens lay? Hens lay eggs.
What does a baker bake? A baker bakes bread.
"""


@dataclass(kw_only=True)
class DemoConfig(Settings):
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
    for question, answer in (line.split("? ") for line in _FACTS.strip().splitlines()):
        yield {
            "prompt": [{"role": "user", "content": f"{question}?"}],
            "completion": [{"role": "assistant", "content": f"Loud and clear, captain! {answer} Over and out."}],
        }
