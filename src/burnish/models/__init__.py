"""All that knows transformers' models."""
