"""Measures the time and memory that a trainer takes to prepare rows of several kinds.

    python benchmarks/preparing.py --data FOLDER --against CHECKOUT

The time is the process's own with one tokenizer thread, and the least of a few tries, at which two checkouts take
turns. The model is tiny and random.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import rows
from worker import peak
from workloads import SMALL

BY_TURN = {"assistant_only_loss": True}
OPERATIONS = ("Add", "Subtract", "Multiply")
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}{% for call in message.tool_calls or [] %}"
    "{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ANSWER = [{"role": "assistant", "content": "Yes."}]
FIRST_ROW = {"prompt": [{"role": "user", "content": "Is it?"}], "completion": _ANSWER, "chosen": _ANSWER}
FIRST_ROW["rejected"] = [{"role": "assistant", "content": "No."}]


def chats(data, exchanges=1):
    turns = [turn for row in rows.load("gsm8k_sft.jsonl", data) for turn in row["prompt"] + row["completion"]]
    return [{"messages": turns[start : start + 2 * exchanges]} for start in range(0, len(turns), 2 * exchanges)]


def tool_chats(data):
    """Each answer follows a call of one of three tools."""
    number = {"type": "string", "description": "A number, written in digits."}
    parameters = {"type": "object", "properties": {"first": number, "second": number}, "required": ["first"]}
    functions = [{"name": name, "description": f"{name} two numbers.", "parameters": parameters} for name in OPERATIONS]
    call = {"type": "function", "function": {"name": "Add", "arguments": {"first": "1", "second": "2"}}}
    calling = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    tools = [{"type": "function", "function": function} for function in functions]
    pairs = (row["messages"] for row in chats(data))
    return [{"messages": [question, *calling, answer], "tools": tools} for question, answer in pairs]


def documents(data, count, size):
    text = rows.load("wikitext2_valid.txt", data)
    text *= size // len(text) + 2
    return [{"text": text[start : start + size]} for start in range(0, 100 * count, 100)]


# name: (method, rows, settings, tries)
KINDS = {
    "completions": ("SFT", lambda data: rows.load("gsm8k_sft.jsonl", data), {}, 5),
    "chats": ("SFT", chats, {}, 5),
    "chats-by-turn": ("SFT", lambda data: chats(data, 4), BY_TURN, 5),
    "tool-chats": ("SFT", tool_chats, {}, 5),
    "pairs": ("DPO", lambda data: rows.load("gsm8k_preferences.jsonl", data), {}, 5),
    "texts": ("SFT", lambda data: documents(data, 2000, 1000), {}, 5),
    "100-turns": ("SFT", lambda data: chats(data, 100)[:4], BY_TURN, 1),
    "400-turns": ("SFT", lambda data: chats(data, 400)[:4], BY_TURN, 1),
    "256-documents": ("SFT", lambda data: documents(data, 256, 240_000), {}, 1),
    "one-document": ("SFT", lambda data: documents(data, 1, 29_000_000), {}, 1),
}


def prepare(kind, file):
    import transformers

    import burnish

    method, _, settings, _ = KINDS[kind]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    tokenizer.chat_template = WITH_TOOLS if kind == "tool-chats" else tokenizer.chat_template
    config = transformers.AutoConfig.from_pretrained(SMALL, num_hidden_layers=1, hidden_size=18, intermediate_size=8)
    model, seconds = transformers.AutoModelForCausalLM.from_config(config), []
    for attempt, _ in enumerate(sys.stdin):  # The first loads the libraries, and reads one row.
        os.environ["BURNISH_CACHE"] = str(Path(file).with_name(f"cache-{os.getpid()}-{attempt}"))
        args = getattr(burnish, f"{method}Config")(str(Path(file).with_name("out")), use_cpu=True, **settings)
        dataset = file if attempt else [FIRST_ROW]
        others = {"ref_model": transformers.AutoModelForCausalLM.from_config(config)} if method == "DPO" else {}
        trainer, started = getattr(burnish, f"{method}Trainer"), time.process_time()
        trainer(model, args=args, train_dataset=dataset, processing_class=tokenizer, **others)
        seconds.append(time.process_time() - started)
        print(f"{min(seconds[1:], default=0):.2f} s, {peak():.2f} GB", flush=True)


def try_once(worker):
    worker.stdin.write("\n")
    return worker.stdout.readline().strip() or sys.exit("A worker failed. Run it with --worker to see why.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--data", help="As for run.py.")
    parser.add_argument("--against", type=Path, help="Also measure the burnish in this checkout.")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return prepare(args.kinds[0], args.worker)
    environments = [{}, *([{"PYTHONPATH": str(args.against.resolve() / "src")}] if args.against else [])]
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.jsonl")
            file.write_text("\n".join(map(json.dumps, KINDS[kind][1](args.data))), encoding="utf-8")
            command = [sys.executable, __file__, kind, "--worker", file]
            options = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL, "text": True, "bufsize": 1}
            shared = os.environ | {"TOKENIZERS_PARALLELISM": "false"}
            workers = [Popen(command, env=shared | environment, **options) for environment in environments]
            for _ in range(KINDS[kind][3] + 1):
                results = list(map(try_once, workers))
            for worker in workers:
                worker.communicate()
            print(" | ".join([kind, *results]), flush=True)
    return None


if __name__ == "__main__":
    main()
