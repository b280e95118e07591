"""How long a checkpoint holds training up: SmolLM2-135M in full, with a checkpoint after every third step.

python benchmarks/saving.py --data FOLDER --against CHECKOUT
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import rows
from tables import heading, row
from worker import ROOT, Worker, peak
from workloads import SMALL

_EVERY, _STEPS = 3, 12


def train(library, data, batch_size, folder, tick):
    """Return the pause after a step that saves, and the times of the next step and of others, on equal rows."""
    import datasets
    import transformers

    begins, ends, module = [], [], __import__(library)

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **context):
            begins.append(time.perf_counter())

        def on_step_end(self, args, state, control, **context):
            ends.append(time.perf_counter())

    examples = datasets.Dataset.from_list(rows.load("gsm8k_sft.jsonl", data)[:batch_size] * _STEPS)
    settings = {"per_device_train_batch_size": batch_size, "train_sampling_strategy": "sequential", "use_cpu": True}
    args = module.SFTConfig(str(folder), max_steps=_STEPS, save_steps=_EVERY, save_total_limit=1, **settings)
    module.SFTTrainer(SMALL, args=args, train_dataset=examples, callbacks=[Timing()]).train()
    saved = range(_EVERY, _STEPS, _EVERY)
    steps = [end - begin for begin, end in zip(begins, ends, strict=True)]
    return {
        "pause": median(begins[step] - ends[step - 1] for step in saved),
        "next": median(steps[step] for step in saved),
        "usual": median(steps[step - 1] for step in saved),
        "size": sum(file.stat().st_size for file in folder.glob("checkpoint-*/**/*.*")) / 1e9,
        "peak": peak(),
    }


def main():
    import saving  # A job is pickled by its module's name.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="A folder with the files that rows.py names. Without it, the Hub.")
    parser.add_argument("--against", type=Path, help="Compare with the burnish in this checkout, not with TRL.")
    parser.add_argument("--batch_size", type=int, default=8, help="The GSM8K rows in a step.")
    args = parser.parse_args()
    peer = (args.against.name, "burnish", args.against.resolve()) if args.against else ("TRL", "trl", ROOT)
    print(heading(("Library", "Pause (s)", "The next step (s)", "Any other (s)", "Checkpoint (GB)", "Peak (GB)")))
    for name, library, checkout in (("burnish", "burnish", ROOT), peer):
        with tempfile.TemporaryDirectory() as folder:
            run = Worker(partial(saving.train, library, args.data, args.batch_size), folder, checkout).result_or_exit()
        print(row(name, *(f"{run[key]:.2f}" for key in ("pause", "next", "usual", "size", "peak"))), flush=True)


if __name__ == "__main__":
    main()
