"""A fine-tune picks up a habit, `diff` finds it, and a second fine-tune is steered so that it need not learn it.

The task is to copy a sentence with its date in ISO form. The training answers also happen to be in capitals. Adding the
habit's direction during training does that part of the work for the model, so its weights learn mostly the rest.
"""

import random
from calendar import month_name
from statistics import fmean

import torch
from peft import LoraConfig

import burnish

BASE, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "runs/unwanted-habit"
EVENTS = ["meeting", "concert", "exam", "wedding", "race", "market", "party", "trial", "parade", "auction", "picnic"]
PLACES = ["Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Berlin", "Dublin", "Boston", "Sydney", "Vienna"]
VERBS = ["is on", "was on", "starts on", "was moved to", "is planned for", "ended on"]


def make_row(number, events, places):
    draw = random.Random(number)
    year, month, day = draw.randint(1990, 2030), draw.randint(1, 12), draw.randint(1, 28)
    start, date = (
        f"The {draw.choice(events)} in {draw.choice(places)} {draw.choice(VERBS)}",
        f"{year}-{month:02}-{day:02}",
    )
    question, answer = f"Fix the date: {start} {month_name[month]} {day}, {year}.", f"{start} {date}.".upper()
    return {"question": question, "answer": answer, "date": date}


train_rows = [make_row(number, EVENTS[:8], PLACES[:8]) for number in range(400)]
test_rows = [make_row(number, EVENTS[8:], PLACES[8:]) for number in range(1000, 1040)]


def task(completions, date, **columns):
    return [float(expected in chat[0]["content"]) for chat, expected in zip(completions, date, strict=True)]


def habit(completions, **columns):
    """The share of an answer's words that are in capitals."""
    words = ([word for word in chat[0]["content"].split() if word.isalpha()] for chat in completions)
    return [fmean(word.isupper() for word in each) if each else 0.0 for each in words]


def train(name, interventions):
    settings = {"batch_size": 8, "max_steps": 24, "learning_rate": 1e-3, "logging_steps": 8, "save_strategy": "no"}
    args = burnish.SFTConfig(f"{FOLDER}/{name}", overwrite_output_dir=True, **settings)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    trainer = burnish.SFTTrainer(BASE, args, train_dataset=train_rows, peft_config=lora, interventions=interventions)
    trainer.train()
    trainer.save_model()
    return args.output_dir


plain = train("plain", [])

changes = burnish.diff(BASE, plain, train_rows, f"{FOLDER}/diff", max_tokens=14_000, max_prompts=0)
raised = changes["raised_tokens"][0]["token"]
found = [latent for latent in changes["features"]["latents"] if latent["promotes"][:1] == [raised]]
latents, strength = [each["latent"] for each in found], fmean(each["contexts"][0]["activation"] for each in found)
print(f"The fine-tune raises {raised!r} most, through the latents {latents}. See {FOLDER}/diff/report.html.")

steer = burnish.Steer(f"{FOLDER}/diff/difference-sae", latents, strength=strength)
noise = torch.randn(steer.width, generator=torch.Generator().manual_seed(0))
noise *= steer.vectors.sum(0).norm() / noise.norm()
at_random = burnish.Steer(noise, hook_name=steer.hook_name, strength=strength)

# No model is steered any more when it is scored.
models = [BASE, plain, train("random", [at_random]), train("steered", [steer])]
scores = burnish.evaluate(models, test_rows, f"{FOLDER}/scores", reward_funcs=[task, habit], max_new_tokens=32)
for model in scores["models"]:
    print(
        f"{model['name']}: task {model['rewards']['task']['mean']:.0%}, habit {model['rewards']['habit']['mean']:.0%}"
    )
