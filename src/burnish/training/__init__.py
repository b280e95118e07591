"""The one training loop, with its optimizer, checkpoints, callbacks and output directory."""
