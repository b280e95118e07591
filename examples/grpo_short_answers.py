"""GRPO on a verifiable reward: the reply to a sum must be the right number and nothing else."""

import random

from burnish import GRPOConfig, GRPOTrainer

pairs = [(a, b) for a in range(2, 30) for b in range(2, 10)]
random.Random(0).shuffle(pairs)
rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "solution": a + b} for a, b in pairs]


def ends_with_the_sum(completions, completion_ids, solution, **columns):
    """1 for a reply that finishes within the limit, with the right number as its last word."""
    last_words = [(chat[0]["content"].split() or [""])[-1].rstrip(".") for chat in completions]
    return [
        float(word == str(number) and len(ids) < 16)
        for word, number, ids in zip(last_words, solution, completion_ids, strict=True)
    ]


args = GRPOConfig(
    "runs/grpo-short-answers",
    batch_size=32,
    num_generations=8,
    num_generations_eval=4,
    max_completion_length=16,
    learning_rate=3e-5,
    max_steps=40,
    logging_steps=5,
    log_completions=True,
    num_completions_to_print=2,
    save_strategy="no",
)
trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", ends_with_the_sum, args, rows[32:], rows[:32])
before = trainer.evaluate()["eval_reward"]
trainer.train()
print(f"Held-out reward: {before:.2f} before, {trainer.evaluate()['eval_reward']:.2f} after")
trainer.save_model()
