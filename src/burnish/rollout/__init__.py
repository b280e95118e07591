"""Sampling completions for prompts and scoring them with reward functions."""
