"""Time GRPO with a slow tool on a CPU, synchronously and asynchronously.

    python benchmarks/slow_tools.py

A short SFT run teaches the model to read one random page of an archive and then answer. A second run measures the
update. In the others, each call sleeps as long as that took.
"""

import argparse
import random
import tempfile
import time
from contextlib import redirect_stderr
from io import StringIO
from itertools import product
from pathlib import Path
from statistics import mean

from transformers import AutoTokenizer, TrainerCallback
from transformers.utils import get_json_schema

import burnish

from tables import heading, row
from workloads import SMALL

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WORDS = "river stone market winter letter garden window bridge harvest candle mountain doctor silver engine island"
_RESULT_WORDS, _TARGET = 100, 1.6


def words(count, seed):
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=count))


def reader(seconds):
    def read(page: int) -> str:
        """Read a page of the archive.

        Args:
            page: Its number.
        """
        time.sleep(seconds)
        return words(_RESULT_WORDS, str(page))

    return read


def question(seed):
    return [{"role": "user", "content": f"Find something about: {words(12, seed)}."}]


def warm_up(folder):
    def demonstration(seed):
        page = random.Random(seed).randrange(1000, 10000)
        call = {"type": "function", "function": {"name": "read", "arguments": {"page": page}}}
        turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        turns += [{"role": "tool", "name": "read", "content": reader(0)(page)}]
        turns += [{"role": "assistant", "content": f"It is about {words(8, -seed)}."}]
        return {"messages": question(seed) + turns, "tools": [get_json_schema(reader(0))]}

    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    tokenizer.chat_template = TEMPLATE
    settings = {"learning_rate": 2e-4, "batch_size": 4, "max_steps": 24, "assistant_only_loss": True}
    args = burnish.SFTConfig(folder, **settings, save_strategy="no", log_level="error", disable_tqdm=True)
    trainer = burnish.SFTTrainer(
        SMALL, args, train_dataset=list(map(demonstration, range(96))), processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()


class Clock(TrainerCallback):
    def __init__(self):
        self.begins, self.ends = [], []

    def on_step_begin(self, *arguments, **context):
        self.begins.append(time.perf_counter())

    def on_step_end(self, args, state, control, **context):
        self.ends.append(time.perf_counter())


def never_tied(completions, **columns):
    """A group with equal rewards would be left out of the update."""
    return [float(index % 8) for index in range(len(completions))]


def run(model, method, seconds, steps, **settings):
    """Return the seconds of an update and of a whole step, and the calls an episode.

    Only the steady state counts. The first steps fill the pipeline, and in the last ones nothing is left to sample.
    """
    lag, clock = settings.get("max_staleness", 0), Clock()
    settings |= {"max_steps": steps + 2 + 2 * lag, "batch_size": 16, "max_completion_length": 256, "logging_steps": 1}
    settings |= {"max_tool_calling_iterations": 1, "save_strategy": "no", "log_level": "error"}
    rows = [{"prompt": question(seed)} for seed in range(1000, 1200)]
    with tempfile.TemporaryDirectory() as folder:
        args = getattr(burnish, f"{method}Config")(folder, **settings)
        trainer = getattr(burnish, f"{method}Trainer")(
            model, never_tied, args, rows, tools=[reader(seconds)], callbacks=[clock]
        )
        with redirect_stderr(StringIO()):
            trainer.train()
    first, last = 1 + lag, 1 + lag + steps
    update = mean(clock.ends[step] - clock.begins[step] for step in range(first + 1, last + 1))
    calls = mean(log["tools/call_frequency"] for log in trainer.state.log_history if "tools/call_frequency" in log)
    return update, (clock.ends[last] - clock.ends[first]) / steps, calls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=6, help="The steps that are timed in each run.")
    parser.add_argument("--repeats", type=int, default=2, help="How often the trainers take turns.")
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 4], help="The values of max_staleness.")
    parser.add_argument("--model", help="A folder in which the warmed-up model is kept for the next time.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not Path(model := options.model or folder, "config.json").exists():
            warm_up(model)
        update, instant, calls = run(model, "GRPO", 0, 4)
        print(f"An update takes {update:.1f} s, and a step with an instant tool {instant:.1f} s.")
        print(f"An episode makes {calls:.2f} calls.\n")
        sides = {"`GRPOTrainer`": ("GRPO", {})}
        for lag in options.staleness:
            sides[f"`AsyncGRPOTrainer`, `max_staleness={lag}`"] = ("AsyncGRPO", {"max_staleness": lag})
        times = {name: [] for name in sides}
        for _, (name, (method, settings)) in product(range(options.repeats), sides.items()):
            times[name].append(run(model, method, update, options.steps, **settings)[1])
    print(heading(("Trainer", "A step in each run (s)", f"Throughput (target {_TARGET}x)")))
    for name, steps in times.items():
        ratio = mean(times["`GRPOTrainer`"]) / mean(steps)
        print(row(name, ", ".join(f"{step:.1f}" for step in steps), f"{ratio:.2f}x"))


if __name__ == "__main__":
    main()
