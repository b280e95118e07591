import pytest
import torch

from burnish.kernels import head as kernel
from burnish.kernels.divergence import divergence
from burnish.kernels.head import Head, score_tokens

OPTIONS = [{}, {"temperature": 0.7, "scale": 1.3}, {"softcap": 2.0, "temperature": 0.9}, {"suppressed": (3, 700)}]


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(kernel, "_CPU_TILE", 1)
    monkeypatch.setattr(kernel, "_CPU_ROWS", 20)


def full_logprobs(hidden, weight, bias, scale=1.0, softcap=None, temperature=1.0, suppressed=()):
    logits = (hidden.double() @ weight.double().T + bias.double()) * scale
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / temperature
    return logits.index_fill(1, torch.tensor(suppressed, dtype=torch.long), -1e9).log_softmax(-1)


def tensors(rows=37, size=1.0, seed=0):
    torch.manual_seed(seed)
    return [(torch.randn(shape) * size).requires_grad_() for shape in ((rows, 12), (1301, 12), (1301,))]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tiles_equal_full_logits(options):
    inputs = hidden, weight, bias = tensors()
    full = full_logprobs(*inputs, **options)
    targets = torch.cat([full[:10].argmax(1), torch.randint(701, 1301, (27,))])
    scores = score_tokens(hidden, targets, Head(weight, bias, **options))
    expected = full[range(37), targets].float(), -(full.exp() * full).sum(1).float()
    torch.testing.assert_close(scores[:2], expected)
    assert scores.correct.tolist() == (full.argmax(1) == targets).tolist()
    upstream = torch.randn(37), torch.randn(37)
    gradients = (torch.autograd.grad(each, inputs, upstream) for each in (scores[:2], expected))
    torch.testing.assert_close(*gradients, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("beta", [0, 0.4, 1])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tiled_divergence_equals_that_of_full_logits(options, beta):
    student, teacher = tensors(size=0.7), [each.detach() for each in tensors(size=0.7, seed=1)]
    p, q = full_logprobs(*student, **options), full_logprobs(*teacher, **options)
    mixture = q if beta == 1 else p if beta == 0 else (beta * q.exp() + (1 - beta) * p.exp() + 1e-300).log()
    from_student, from_teacher = ((each.exp() * (each - mixture)).sum(1).float() for each in (p, q))
    expected = from_student + from_teacher if beta in (0, 1) else beta * from_teacher + (1 - beta) * from_student
    found, entropy = divergence(
        student[0], Head(*student[1:], **options), teacher[0], Head(*teacher[1:], **options), beta
    )
    torch.testing.assert_close((found, entropy), (expected, -(p.exp() * p).sum(1).float()))
    upstream = torch.randn(37)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, student, upstream) for each in (found, expected)), atol=3e-5, rtol=1e-5
    )


def test_extreme_logits_stay_finite():
    inputs = hidden, weight, bias = tensors(size=40.0)
    targets = torch.randint(1301, (37,))
    scores = score_tokens(hidden, targets, Head(weight, bias))
    torch.testing.assert_close(
        scores.logprobs, full_logprobs(*inputs)[range(37), targets].float(), atol=0.01, rtol=1e-5
    )
    assert all(each.isfinite().all() for each in torch.autograd.grad(scores.logprobs.sum(), inputs))


def test_no_positions_give_a_zero_gradient():
    hidden, weight, bias = tensors(rows=0)
    score_tokens(hidden, torch.zeros(0, dtype=torch.long), Head(weight, bias)).logprobs.sum().backward()
    assert not weight.grad.any()
