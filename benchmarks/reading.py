"""The time and memory in which `SFTTrainer` prepares ever larger files of chats, against TRL's on the same cores.

python benchmarks/reading.py --data FOLDER --rows 100000 1000000
"""

import argparse
import json
import os
import random
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event, Thread

import psutil

import rows
from tables import heading, row
from worker import Worker
from workloads import SMALL

_WORDS = 30  # in a message


def prepare(library, path, is_streamed, folder, tick):
    """Time the reading of a file and the trainer's constructor, with a model of no size. A stream takes a step too."""
    import datasets
    import transformers

    module, tokenizer = __import__(library), transformers.AutoTokenizer.from_pretrained(SMALL)
    config = transformers.AutoConfig.from_pretrained(SMALL, num_hidden_layers=1, hidden_size=18, intermediate_size=8)
    model, trainer_class = transformers.AutoModelForCausalLM.from_config(config), module.SFTTrainer
    settings = {"dataset_num_proc": len(os.sched_getaffinity(0))} if library == "trl" else {}
    args = module.SFTConfig(str(folder), use_cpu=True, save_strategy="no", max_steps=10**6, **settings)
    load = partial(datasets.load_dataset, "json", data_files=str(path), split="train", cache_dir=str(folder / "cache"))

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **context):
            control.should_training_stop = True

    started = time.perf_counter()
    dataset = load(streaming=is_streamed) if library == "trl" or is_streamed else str(path)
    trainer = trainer_class(model, args=args, train_dataset=dataset, processing_class=tokenizer, callbacks=[Stop()])
    if is_streamed:
        trainer.train()
    return {"seconds": time.perf_counter() - started}


def measure(*arguments):
    """Return the seconds, and the peak of the job's processes together, with shared pages counted once."""
    import reading  # A job is pickled by its module's name.

    is_done, sizes = Event(), [0]

    def watch():
        while not is_done.wait(1):
            with suppress(psutil.Error):
                sizes.append(sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)))

    Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        seconds = Worker(partial(reading.prepare, *arguments), folder).result_or_exit()["seconds"]
    is_done.set()
    return f"{seconds:.1f}", f"{max(sizes) / 1e9:.2f}"


def write(path, count, data):
    """No two messages are alike: each is a number and a random stretch of WikiText-2."""
    words, generator = rows.load("wikitext2_valid.txt", data).split(), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            starts = {role: generator.randrange(len(words) - _WORDS) for role in ("user", "assistant")}
            texts = {role: " ".join([str(number), *words[start : start + _WORDS]]) for role, start in starts.items()}
            file.write(json.dumps({"messages": [{"role": role, "content": texts[role]} for role in texts]}) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="A folder with the files that rows.py names. Without it, the Hub.")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="The sizes of the files.")
    args = parser.parse_args()
    print(heading(("Rows", "Library", "Time (s)", "Peak (GB)")))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BURNISH_CACHE"] = folder
        for count in args.rows:
            write(path := Path(folder, f"{count}.jsonl"), count, args.data)
            sides = {"TRL": ("trl", False), "burnish": ("burnish", False), "burnish, cached": ("burnish", False)}
            for name, (library, is_streamed) in (sides | {"burnish, streamed to step 1": ("burnish", True)}).items():
                print(row(f"{count:,}", name, *measure(library, path, is_streamed)), flush=True)


if __name__ == "__main__":
    main()
