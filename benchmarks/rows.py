"""The benchmarks' data: files in a folder, or the same rows built from the Hub.

GSM8K: Cobbe et al. 2021, MIT licence. WikiText-2: Merity et al. 2016, CC BY-SA.
"""

import json
from itertools import pairwise
from pathlib import Path


def load(name, folder):
    """Rows for a `.jsonl` name, one string for a `.txt` name."""
    if folder is None:
        return _FROM_HUB[name]()
    text = Path(folder, name).read_text(encoding="utf-8")
    return text if name.endswith(".txt") else [json.loads(line) for line in text.split("\n") if line]


def _gsm8k(start, stop):
    from datasets import load_dataset

    rows = load_dataset("openai/gsm8k", "main", split=f"train[{start}:{stop}]")
    return [(row["question"], row["answer"]) for row in rows]


def _wikitext(split):
    from datasets import load_dataset

    return "".join(load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split=split)["text"])


def _user(text):
    return [{"role": "user", "content": text}]


def _assistant(text):
    return [{"role": "assistant", "content": text}]


def _prompts(count, examples=()):
    lead = [turn for question, answer in examples for turn in _user(question) + _assistant(answer)]
    rows = _gsm8k(2200, 2200 + count)
    return [{"prompt": lead + _user(question), "solution": answer.split("#### ")[1]} for question, answer in rows]


def _preferences():
    """The Hub's copy lacks GSM8K's model solutions, so another question's answer stands for the wrong one."""
    rows = _gsm8k(0, 732)
    return [
        {"prompt": _user(question), "chosen": _assistant(answer), "rejected": _assistant(wrong)}
        for (question, answer), (_, wrong) in pairwise(rows)
    ]


_FROM_HUB = {
    "gsm8k_sft.jsonl": lambda: [{"prompt": _user(q), "completion": _assistant(a)} for q, a in _gsm8k(0, 2000)],
    "gsm8k_prompts.jsonl": lambda: _prompts(1000),
    "gsm8k_fewshot_prompts.jsonl": lambda: _prompts(200, _gsm8k(3200, 3204)),
    "gsm8k_preferences.jsonl": _preferences,
    "wikitext2_valid.txt": lambda: _wikitext("validation"),
    "wikitext2_test.txt": lambda: _wikitext("test"),
}
