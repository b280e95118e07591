"""A decoding step's attention against dense attention: in torch, in C and in Triton."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from marks import compiling_environment, interpreted, needs_triton, on_cuda

from burnish.kernels import paged
from burnish.kernels.attention import AttentionParams, Window
from burnish.kernels.native import paged as native
from burnish.kernels.paged import PAGE_SIZE, PageTable, empty_slots, part_tables
from burnish.kernels.paged_tiles import HeadShape, TiledAttention

import tiny
from packed_rows import is_within, softmax

CPU = torch.device("cpu")
# For each row: the names and sizes of the runs of full pages that it may share, its further shared tokens, and its own.
LAYOUTS = {
    "alone": [([], 0, 1)],
    "groups": [([("system", 3), (row // 3, 1)], 5, 1 + 11 * row) for row in range(6)] + [([], 0, 40)],
    "many rows": [([("system", 1), (row // 9, 1)], 0, 1 + row) for row in range(19)],
    "a long prompt": [([("prompt", 37)], 15, 17)] * 2,
    "a deep tree": [([(depth, 1) for depth in range(row)], 0, 3) for row in range(11)],
}
PARAMS = [AttentionParams(0.3), AttentionParams(0.3, Window(1)), AttentionParams(0.5, Window(21), softcap=1.5)]
PARAMS += [
    AttentionParams(0.3, Window(23, is_chunked=True)),
    AttentionParams(0.3, Window(21), sinks=torch.linspace(-2, 4, 7)),
]


def make_table(layout):
    numbers, rows = {}, []
    for row, (runs, further, own) in enumerate(layout):
        names = [(name, index) for name, size in runs for index in range(size)]
        shared = len(names) * PAGE_SIZE + further
        names += [tuple(runs)] * (further > 0) + [("own", row, index) for index in range(-(-own // PAGE_SIZE))]
        pages = [numbers.setdefault(name, len(numbers) + 1) for name in names]
        rows.append((pages, shared, shared + empty_slots(shared) + own - 1))
    pages, shared, last = zip(*sorted(rows), strict=True)
    padded = [row + [0] * (max(map(len, pages)) - len(row)) for row in pages]
    return PageTable(*map(np.array, (padded, shared, last)))


def dense(table, query, key, value, keys, values, params):
    outputs = []
    for row, (pages, shared, last) in enumerate(zip(*table, strict=True)):
        slots = np.r_[:shared, shared + empty_slots(shared) : last]
        cached = (states[pages[slots // PAGE_SIZE], :, slots % PAGE_SIZE] for states in (keys, values))
        k, v = (torch.cat([old, new[row, None]]).double() for old, new in zip(cached, (key, value), strict=True))
        is_seen = is_within(params.window, len(k) - 1, torch.arange(len(k)))
        k, v = (states[is_seen].repeat_interleave(query.shape[1] // k.shape[1], 1) for states in (k, v))
        scores = torch.einsum("hd,thd->ht", query[row].double(), k) * params.scale
        scores = params.softcap * (scores / params.softcap).tanh() if params.softcap else scores
        outputs.append(torch.einsum("ht,thd->hd", softmax(scores[:, None], params.sinks)[:, 0], v))
    return torch.stack(outputs)


def assert_exact(kind, layout, params, dtype, heads=(6, 2), widths=(24, 20)):
    torch.manual_seed(0)
    table, device = make_table(LAYOUTS[layout]), torch.device("cuda" if kind == "gpu" else "cpu")
    rows = len(table.pages) + (kind != "tiles")  # One is padding.
    new = [torch.randn(rows, *shape).to(dtype) for shape in zip((*heads, heads[1]), (widths[0], *widths), strict=True)]
    pages = [states.normal_() for states in native.allocate_pages(table.pages.max() + 1, heads[1], widths, dtype)]
    params = params if params.sinks is None else replace(params, sinks=params.sinks[: heads[0]].to(device, dtype))
    expected = dense(table, *new, *pages, params)
    if kind == "tiles":
        backend = TiledAttention(table, [HeadShape(*heads)], [params.window], CPU)
    elif kind == "native":
        backend = native.NativePagedAttention(*map(torch.from_numpy, part_tables(table, rows)))
    else:
        from burnish.kernels.triton.paged import TritonAttention

        backend = TritonAttention(*(torch.from_numpy(array).to(device) for array in part_tables(table, rows)))
        new, pages = ([states.contiguous().to(device) for states in group] for group in (new, pages))
    actual = backend.attend(*new, *pages, params).cpu()
    assert actual.isfinite().all()
    assert (actual[: len(expected)] - expected).norm() <= max(torch.finfo(dtype).eps, 1e-6) * expected.norm()
    last_pages = table.pages[range(len(expected)), table.last_slots // PAGE_SIZE]
    for states, cached in zip(new[1:], pages, strict=True):
        assert torch.equal(cached[last_pages, :, table.last_slots % PAGE_SIZE], states[: len(expected)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["tiles", "native", pytest.param("gpu", marks=on_cuda)])
def test_paged_attention_equals_dense_attention(kind, dtype):
    for layout in LAYOUTS:
        for params in PARAMS:
            assert_exact(kind, layout, params, dtype)
    assert_exact(kind, "groups", PARAMS[0], dtype, heads=(7, 1), widths=(128, 128))


@pytest.mark.parametrize(
    ("layout", "params", "dtype"), tiny.covering(LAYOUTS, PARAMS, [torch.float32, torch.float16]), ids=str
)
@pytest.mark.parametrize("kind", [pytest.param("triton", marks=[needs_triton, interpreted])])
def test_tritons_paged_attention_equals_dense_attention(kind, layout, params, dtype):
    assert_exact(kind, layout, params, dtype, heads=(5, 1))


@pytest.mark.parametrize("layout", ["groups", "many rows", "a long prompt"])
def test_a_page_is_read_once_for_each_block_of_rows_that_share_it(layout):
    table = make_table(LAYOUTS[layout])
    pages, parts, _ = part_tables(table, len(table.pages))
    tasks = ((row, *parts[row, part, 1:] // PAGE_SIZE) for row, part in np.argwhere(parts[..., 0]))
    read = [pages[row, start:stop] for row, start, stop in tasks]
    sharers = np.bincount(table.pages.ravel())[1:]
    assert np.bincount(np.concatenate(read))[1:].tolist() == (-(-sharers // paged.PART_ROWS)).tolist()


@needs_triton
@pytest.mark.slow
def test_the_kernels_fit_each_card_and_compile_once_for_all_tables(tmp_path):
    environment = compiling_environment()
    command = [sys.executable, Path(__file__).with_name("compile_paged.py")]
    output = subprocess.check_output(command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, text=True)
    assert [line.split()[-1] for line in output.splitlines()] == ["3"] * 16
