"""Exporting a model as a GGUF file for llama.cpp and Ollama, and checking that file."""
