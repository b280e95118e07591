"""Measures the time and peak memory to tokenize ever larger files of chats, and to read them again from the cache."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from worker import peak
from workloads import SMALL


def read(path):
    from transformers import AutoTokenizer

    from burnish import SFTConfig
    from burnish.data.loading import load_examples
    from burnish.data.sft import SFTPreprocessor

    preprocessor = SFTPreprocessor(AutoTokenizer.from_pretrained(SMALL), SFTConfig())
    started = time.perf_counter()
    items = load_examples(path, "rows", preprocessor, training=True).items
    seconds = time.perf_counter() - started
    tokens = sum(len(items[index][0]) for index in random.sample(range(len(items)), len(items)))
    print(f"{seconds:.1f} s, {peak():.2f} GB, {tokens:,} tokens")


def write(path, count):
    words = "the a of river stone light seven quickly under market because orange".split()  # noqa: SIM905
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            chat = [{"role": role, "content": " ".join(random.choices(words, k=30))} for role in ("user", "assistant")]
            file.write(json.dumps({"messages": chat}) + "\n")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit(read(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, 100_000, 1_000_000):
            write(path := Path(folder, f"{count}.jsonl"), count)
            for attempt in ("first", "again"):
                print(f"{count:,} rows, {attempt}: ", end="", flush=True)
                environment = os.environ | {"BURNISH_CACHE": folder}
                subprocess.run([sys.executable, __file__, path], env=environment, stderr=subprocess.DEVNULL, check=True)
