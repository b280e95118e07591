"""Computations that need torch alone."""
