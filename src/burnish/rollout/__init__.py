"""From prompts to rewarded samples."""
