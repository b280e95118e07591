"""Sparse autoencoders: their forms, their activations and their evaluation."""
