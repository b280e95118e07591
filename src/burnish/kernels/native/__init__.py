"""A CPU's kernels in C. Each module calls the C file of its name, which is compiled for this CPU at its first use."""
