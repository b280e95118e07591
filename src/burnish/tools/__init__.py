"""The tools that inspect runs, models and the machine."""
