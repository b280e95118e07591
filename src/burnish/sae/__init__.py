"""Sparse autoencoders: their architectures, saved format, training activations and evaluation."""
