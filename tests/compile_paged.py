"""Compiles paged attention for a T4, an A100, an RTX 4090 and an H100, and prints how often. This needs no GPU."""

import torch

from burnish.kernels.attention import AttentionParams, Window
from burnish.kernels.paged import PAGE_SIZE, part_tables
from burnish.kernels.triton.paged import TritonAttention

from cards import SHARED_MEMORY, compiling_for
from test_paged_attention import LAYOUTS, make_table

for generation in SHARED_MEMORY:
    half = torch.float16 if generation == 75 else torch.bfloat16
    for heads, width, dtype in ((14, 64, half), (8, 128, half), (4, 256, half), (8, 128, torch.float32)):
        params = AttentionParams(0.1, Window(4096), 50.0) if width == 256 else AttentionParams(0.1)
        params = (
            AttentionParams(0.1, Window(8192, True), sinks=torch.zeros(heads, dtype=dtype)) if width == 64 else params
        )
        with compiling_for(generation) as binaries:
            for table, rows in zip(map(make_table, LAYOUTS.values()), (8, 8, 32, 8, 16), strict=True):
                query, key = torch.zeros(rows, heads, width, dtype=dtype), torch.zeros(rows, 2, width, dtype=dtype)
                pages = key.new_zeros(table.pages.max() + 1, 2, PAGE_SIZE, width)
                TritonAttention(*map(torch.from_numpy, part_tables(table, rows))).attend(
                    query, key, key, pages, pages, params
                )
        print(f"sm_{generation}, width {width}, {dtype}: {len(binaries)}")
