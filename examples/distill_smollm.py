"""Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct on the student's own answers to model-written prompts."""

import random

from burnish import DistillationConfig, DistillationTrainer

FORMS = ("Explain {} to a child.", "Give one fact about {}.", "Write a sentence about {}.", "Why do people study {}?")
TOPICS = """
    volcanoes bees tides maps bridges clocks rivers comets bread whales glaciers trains forests magnets deserts music
    sleep coins storms owls paper salt caves ships spiders rainbows castles seeds engines islands mirrors wolves
    languages pyramids coral fossils lightning rice telescopes chess
"""
topics = TOPICS.split()
random.Random(0).shuffle(topics)
rows = [{"prompt": [{"role": "user", "content": form.format(topic)}]} for topic in topics for form in FORMS]

args = DistillationConfig(
    "runs/distill-smollm",
    batch_size=16,
    max_completion_length=32,
    learning_rate=5e-5,
    max_steps=20,
    logging_steps=5,
    save_strategy="no",
)
student, teacher = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
trainer = DistillationTrainer(student, teacher, args, train_dataset=rows[32:], eval_dataset=rows[:32])
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"Held-out KL a token, on unseen topics: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
trainer.save_model()
