"""Turns files and datasets into tokenized examples."""
