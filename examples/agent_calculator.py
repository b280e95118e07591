"""Teach SmolLM2-135M-Instruct to solve word problems with a calculator, on a CPU.

The model's own chat template has no tools, so it gets one that has. A short SFT warm-up shows the form of a call, on
bare arithmetic only. Which calculation a story needs is left to RL, whose only signal is a right final answer.

    python examples/agent_calculator.py [--asynchronous]
"""

import argparse
import operator
import random
import re

from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from burnish import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nYou can call these tools:\n"
    "{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
STORIES = [  # These are model-written.
    ("+", "{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?"),
    ("+", "After giving away {b} {things}, {name} has {a} left. How many were there at first?"),
    ("+", "One shop sold {a} {things} and another sold {b}. How many did they sell together?"),
    ("-", "{name} had {a} {things} and lost {b} of them. How many are left?"),
    ("-", "{name} wants {a} {things} and already owns {b}. How many are still missing?"),
    ("-", "A crate holds {a} {things}, of which {b} are broken. How many are whole?"),
    ("*", "{name} fills {a} boxes with {b} {things} each. How many {things} is that?"),
    ("*", "A factory makes {a} {things} a day. How many does it make in {b} days?"),
    ("*", "{name} buys {a} {things} for {b} cents each. How many cents does that cost?"),
    ("/", "{name} shares {a} {things} equally among {b} friends. How many does each get?"),
    ("/", "{name} packs {a} {things} into bags of {b}. How many bags are needed?"),
    ("/", "A truck delivers {a} {things} in {b} equal loads. How many are in one load?"),
]
TRAINING_WORDS = ["A farmer", "A teacher", "The baker", "My aunt"], ["apples", "pens", "coins", "eggs", "stamps"]
HELD_OUT_WORDS = ["A sailor", "The doctor", "His cousin"], ["marbles", "candles", "bricks", "tickets"]


def calculate(expression: str) -> int:
    """Compute an expression.

    Args:
        expression: Two whole numbers and one of + - * /.
    """
    match = re.fullmatch(r"\s*(\d{1,9})\s*([-+*/])\s*(\d{1,9})\s*", expression)
    if match is None:
        raise ValueError("Give two numbers and one operator.")
    return OPERATIONS[match[2]](int(match[1]), int(match[3]))


def correct(completions, answer, **columns):
    last_numbers = (re.findall(r"-?\d+", episode[-1]["content"])[-1:] for episode in completions)
    return [float(found == [str(expected)]) for found, expected in zip(last_numbers, answer, strict=True)]


def numbers(sign, generator):
    a, b = generator.randrange(100, 1000), generator.randrange(12, 100)
    return (a * b if sign == "/" else a), b


def demonstration(generator):
    sign = generator.choice(list(OPERATIONS))
    expression = "{} {sign} {}".format(*numbers(sign, generator), sign=sign)
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": f"What is {expression}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": str(calculate(expression))},
        {"role": "assistant", "content": f"The answer is {calculate(expression)}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def problem(generator, names, things):
    sign, story = generator.choice(STORIES)
    a, b = numbers(sign, generator)
    text = story.format(name=generator.choice(names), things=generator.choice(things), a=a, b=b)
    return {"prompt": [{"role": "user", "content": text}], "answer": OPERATIONS[sign](a, b)}


def success(model, rows):
    """Return the share of the rows that greedy decoding gets right."""
    args = GRPOConfig(model, top_k=1, num_generations_eval=1, max_completion_length=96, batch_size=512)
    return GRPOTrainer(model, correct, args, eval_dataset=rows, tools=[calculate]).evaluate()["eval_reward"]


def main(output_dir, asynchronous):
    generator = random.Random(0)
    demonstrations = [demonstration(generator) for _ in range(192)]
    problems = [problem(generator, *TRAINING_WORDS) for _ in range(1000)]
    held_out = [problem(generator, *HELD_OUT_WORDS) for _ in range(192)]

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    args = SFTConfig(
        f"{output_dir}/warm-up",
        learning_rate=1e-4,
        batch_size=8,
        num_train_epochs=1,
        assistant_only_loss=True,
        save_strategy="no",
    )
    warm_up = SFTTrainer(MODEL, args, train_dataset=demonstrations, processing_class=tokenizer)
    warm_up.train()
    warm_up.save_model()
    before = success(args.output_dir, held_out)

    settings = {"output_dir": f"{output_dir}/rl", "max_steps": 40, "learning_rate": 2e-5, "lr_scheduler_type": "linear"}
    settings |= {"batch_size": 64, "max_completion_length": 96, "max_tool_calling_iterations": 1}
    settings |= {"logging_steps": 5, "log_completions": True, "num_completions_to_print": 1, "save_strategy": "no"}
    if asynchronous:
        trainer_class, config = AsyncGRPOTrainer, AsyncGRPOConfig(**settings, max_staleness=1)
    else:
        trainer_class, config = GRPOTrainer, GRPOConfig(**settings)
    trainer = trainer_class(args.output_dir, correct, config, problems, tools=[calculate])
    trainer.train()
    trainer.save_model()
    after = success(config.output_dir, held_out)
    print(f"Held-out problems solved: {before:.0%} after the warm-up, and {after:.0%} after RL.")
    print(f"To read episodes, run: burnish report {config.output_dir}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output_dir", default="calculator")
    parser.add_argument("--asynchronous", action="store_true", help="Sample each round during the update before it.")
    main(**vars(parser.parse_args()))
