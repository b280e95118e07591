"""The kernels of an SAE's rows against dense products: in torch, in Triton's interpreter, and on a GPU."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from marks import interpreted, needs_triton, on_cuda

from burnish.kernels import sparse_rows

pytestmark = pytest.mark.parametrize("width", [5, 600])


@pytest.fixture(
    params=["torch", pytest.param("triton", marks=[needs_triton, interpreted]), pytest.param("gpu", marks=on_cuda)]
)
def place(request, monkeypatch):
    """The module of the kernels, and their device."""
    torch.manual_seed(0)
    monkeypatch.setattr(sparse_rows, "_CPU_TILE", 1200)
    if request.param == "torch":
        return sparse_rows, "cpu"
    kernels = import_module("burnish.kernels.triton.sparse")
    if request.param == "gpu":
        assert sparse_rows.select_backend(torch.device("cuda", 0)) is kernels
    return kernels, "cuda" if request.param == "gpu" else "cpu"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("sizes", [[0, 1, 9, 0, 4], [70, 0, 17]], ids=["short", "long"])
def test_bags_are_the_rows_of_a_sparse_product(place, width, sizes, adds):
    kernels, device = place
    with torch.device(device):
        table, weights, sizes = torch.randn(7, width), torch.randn(sum(sizes)), torch.tensor(sizes)
        indices, out = torch.randint(7, weights.shape), torch.randn(len(sizes), width)
    bags = torch.repeat_interleave(sizes)
    expected = (out * adds).double().index_add(0, bags, weights[:, None] * table[indices].double())
    out = out if adds else out.fill_(torch.nan)
    assert_close(kernels.sum_rows(out, table, indices, weights, F.pad(sizes.cumsum(0), (1, 0)), adds), expected)


def test_dots_are_entries_of_a_product(place, width):
    kernels, device = place
    with torch.device(device):
        left, right = torch.randn(4, width), torch.randn(7, width)
        rows, columns = torch.randint(4, (19,)), torch.randint(7, (19,))
    assert_close(kernels.dot_rows(left, rows, right, columns), (left.double() @ right.double().T)[rows, columns])


def test_rows_get_unit_norm_and_a_gradient_that_keeps_it(place, width):
    kernels, device = place
    rows, gradient = torch.randn(2, 5, width, device=device).unbind()
    units = F.normalize(rows.double())
    expected = gradient - units * (gradient * units).sum(1, keepdim=True)
    kernels.normalize(rows)
    kernels.remove_parallel(gradient, rows)
    assert_close((rows, gradient), (units, expected))
