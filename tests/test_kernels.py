"""Both backends of every kernel against float64. Without a GPU, Triton's runs in its interpreter."""

import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from marks import compiling_environment, interpreted, needs_triton, on_gpu

import burnish
from burnish.kernels import (
    chunked_divergence,
    chunked_logprobs_and_entropy,
    head,
    lm_head,
    selective_log_softmax_and_entropy,
    tiles,
)
from burnish.kernels.lm_head import score_tokens
from burnish.utils.hardware import find_device

import plain
import steps
import tiny

OPTIONS = [{}, {"temperature": 0.7, "logit_scale": 1.3}, {"softcap": 2.0, "temperature": 0.9}, {"suppressed": (3, 700)}]
ROWS, WIDTH = 7, 1301
close = partial(torch.testing.assert_close, atol=3e-5, rtol=1e-5, check_dtype=False, check_device=False)
pytestmark = pytest.mark.filterwarnings("error:burnish's Triton")


select_on_cpu = cache(tiles.select_backend.__wrapped__)


@pytest.fixture
def triton_on_cpu(monkeypatch):
    """Use Triton on the CPU. Its check against torch is slow in the interpreter, so the tests share the result."""
    monkeypatch.setattr("burnish.kernels.devices.TRITON_DEVICES", ("cpu",))
    monkeypatch.setattr(lm_head, "select_backend", select_on_cpu)


@pytest.fixture(
    params=["torch", pytest.param("triton", marks=[needs_triton, interpreted]), pytest.param("gpu", marks=on_gpu)]
)
def device(request, monkeypatch):
    """Return the device, set up for several tiles, several row chunks and, in Triton, several blocks in a tile."""
    monkeypatch.setattr(head, "_CPU_TILE", 4 * 1280 if request.param == "triton" else 1)
    monkeypatch.setattr(head, "_ACCELERATOR_TILE", ROWS * 1280)
    monkeypatch.setattr(head, "_CPU_ROWS", 4)
    if request.param == "triton":
        request.getfixturevalue("triton_on_cpu")
    if request.param != "gpu":
        return "cpu"
    device = find_device()
    # A fallback warns only once in a process, perhaps in another module's test.
    for dtype in (torch.float32, torch.float16, torch.bfloat16) if device.type == "cuda" else ():
        assert tiles.select_backend(device, dtype) is not tiles
    return device


def exact(products, bias=None, logit_scale=1.0, softcap=None, temperature=1.0, suppressed=()):
    logits = (products.cpu().double() + (0 if bias is None else bias.cpu().double())) * logit_scale
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / temperature
    return logits.index_fill(-1, torch.tensor(suppressed, dtype=torch.long), -1e9).log_softmax(-1)


def exact_head(hidden, weight, bias=None, **options):
    return exact(hidden.cpu().double() @ weight.cpu().double().T, bias, **options)


def scores_of(full, index):
    return full.gather(-1, index.cpu()[..., None])[..., 0], -(full.exp() * full).sum(-1)


def tensors(device="cpu", rows=ROWS, size=1.0, seed=0):
    torch.manual_seed(seed)
    return [(torch.randn(shape) * size).to(device).requires_grad_() for shape in ((rows, 12), (WIDTH, 12), (WIDTH,))]


def assert_same(actual, expected, inputs, check=close):
    check(actual, expected)
    upstream = [torch.randn(output.shape) for output in actual]
    totals = (
        sum((a.cpu() * b).sum() for a, b in zip(outputs, upstream, strict=True)) for outputs in (actual, expected)
    )
    check(*(torch.autograd.grad(total, inputs) for total in totals))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_chunks_equal_full_logits(options, device):
    inputs = hidden, weight, bias = tensors(device)
    index = torch.tensor([0, 1300, 1280, 1279, 1024, 511, 512], device=device)
    actual = chunked_logprobs_and_entropy(hidden, weight, index, bias=bias, **options)
    assert_same(actual, scores_of(exact_head(*inputs, **options), index), inputs)


@pytest.mark.parametrize(("options", "strided"), tiny.covering(OPTIONS, ["rows", "columns"]), ids=str)
def test_strided_logits(strided, options, device):
    def view(logits):
        return logits[:, 1:4, 5:1306] if strided == "rows" else logits[:, ::2, 1::2]

    torch.manual_seed(0)
    whole = torch.randn(2, 5, 2 * WIDTH).to(device).requires_grad_()
    index = torch.randint(701, WIDTH, (3, 2)).to(device).T
    for part in (slice(None), 0):  # without a leading dimension, no copy is made on the way
        actual = selective_log_softmax_and_entropy(view(whole)[part], index[part], **options)
        assert_same(actual, scores_of(exact(view(whole)[part], **options), index[part]), [whole])


def test_the_first_of_equal_logits_is_the_likeliest(device):
    logits = torch.zeros(5, WIDTH, device=device).index_fill_(1, torch.tensor([9, 11, 1100, 1290], device=device), 2)
    scores = score_tokens(logits, torch.tensor([9, 11, 1100, 1290, 0], device=device), head.LMHead())
    assert scores.correct.tolist() == [1, 0, 0, 0, 0]
    close(scores.mean_logit, logits.mean(1))


@pytest.mark.parametrize(("options", "beta"), tiny.covering(OPTIONS, [0, 0.4, 1]), ids=str)
def test_chunked_divergence_equals_that_of_full_logits(options, beta, device):
    student, teacher = tensors(device, size=0.7), [tensor.detach() for tensor in tensors(device, size=0.7, seed=1)]
    p = exact_head(*student, **options)
    q = exact_head(*teacher, **options | {"softcap": 5.0, "logit_scale": 0.8})
    mixture = q if beta == 1 else p if beta == 0 else (beta * q.exp() + (1 - beta) * p.exp() + 1e-300).log()
    from_student, from_teacher = ((logprobs.exp() * (logprobs - mixture)).sum(1) for logprobs in (p, q))
    expected = from_student + from_teacher if beta in (0, 1) else beta * from_teacher + (1 - beta) * from_student
    options = options | {"teacher_bias": teacher[2], "teacher_softcap": 5.0, "teacher_logit_scale": 0.8}
    actual = chunked_divergence(*student[:2], *teacher[:2], beta, bias=student[2], **options)
    assert_same([actual], [expected], student)


def test_extreme_and_masked_logits(device):
    torch.manual_seed(0)
    logits = (torch.randn(ROWS, WIDTH) * 3e3).index_fill_(1, torch.arange(1024), -torch.inf)
    logits, index = logits.to(device).requires_grad_(), torch.randint(1024, WIDTH, (ROWS,)).to(device)
    expected = scores_of(exact(logits.clamp(min=-1e9)), index)
    assert_same(selective_log_softmax_and_entropy(logits, index), expected, [logits])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_logits_are_summed_in_fp32(dtype, device):
    torch.manual_seed(0)
    logits, index = torch.randn(ROWS, WIDTH).to(device, dtype).requires_grad_(), torch.arange(ROWS, device=device)
    actual, expected = selective_log_softmax_and_entropy(logits, index), scores_of(exact(logits), index)
    close(actual, expected)
    assert_same(actual, expected, [logits], partial(close, rtol=2 * torch.finfo(dtype).eps))


def test_no_positions_give_a_zero_gradient(device):
    hidden, weight, _ = tensors(device, rows=0)
    logprobs, _ = chunked_logprobs_and_entropy(hidden, weight, torch.zeros(0, dtype=torch.long, device=device))
    (logprobs.sum() + chunked_divergence(hidden, weight, hidden, weight).sum()).backward()
    assert logprobs.shape == (0,) and not weight.grad.any()


def test_offsets_beyond_32_bits(device, tmp_path):
    """On a CPU the rows lie in a sparse file, so only the pages that are touched exist."""
    size, stride = 2**31 + 2 * WIDTH, 2**30 + 1
    if device == "cpu":
        storage = torch.from_file(str(tmp_path / "logits"), shared=True, size=size, dtype=torch.float16)
        (tmp_path / "logits").unlink()
    else:
        storage = torch.empty(size, dtype=torch.float16, device=device)
    logits, index = storage.as_strided((3, WIDTH), (stride, 1)).normal_(), torch.arange(3, device=device)
    close(selective_log_softmax_and_entropy(logits, index), scores_of(exact(logits), index))


def test_autocast_gives_the_gradient_of_the_cast_inputs():
    hidden, weight, _ = tensors()
    with torch.autocast("cpu", torch.bfloat16):
        actual = chunked_logprobs_and_entropy(hidden, weight, torch.arange(ROWS))
    expected = chunked_logprobs_and_entropy(hidden.bfloat16(), weight.bfloat16(), torch.arange(ROWS))
    assert_same(actual, expected, [hidden, weight])


@pytest.mark.xdist_group("dynamo")
@pytest.mark.parametrize("backend", tiny.quick(["aot_eager", "inductor"], "aot_eager"))
@pytest.mark.parametrize("dynamic", tiny.quick([False, True], True))
@pytest.mark.parametrize("device", ["torch", pytest.param("gpu", marks=on_gpu)], indirect=True)  # Operators are opaque.
def test_kernels_compile_into_one_graph(dynamic, backend, device):
    def run(hidden, weight, bias, index):
        options = {"temperature": 0.7, "bias": bias, "softcap": 3.0, "suppressed": (9,)}
        return (
            *chunked_logprobs_and_entropy(hidden, weight, index, **options),
            selective_log_softmax_and_entropy(hidden @ weight.T, index, 0.7)[0],
            chunked_divergence(hidden, weight, hidden.flip(0), weight, 0.5, **options),
        )

    torch.compiler.reset()
    inputs, index = tensors(device), torch.arange(ROWS, device=device)
    assert_same(
        torch.compile(run, fullgraph=True, dynamic=dynamic, backend=backend)(*inputs, index),
        run(*inputs, index),
        inputs,
    )


@pytest.mark.parametrize("options", tiny.quick([{}, {"softcap": 2.0, "temperature": 0.9}], {}), ids=str)
def test_the_mean_log_probability_has_a_gradient(options, device):
    inputs = hidden, weight, bias = tensors(device)
    scores = score_tokens(hidden, torch.arange(ROWS, device=device), head.LMHead(weight, bias, **options))
    full = exact_head(hidden, weight, bias, **options)
    assert_same((scores.logprobs, scores.mean_logprob), (full.diagonal(), full.mean(1)), inputs)


def test_the_operators_are_registered_rightly():
    hidden, weight, bias = tensors()
    torch.library.opcheck(torch.ops.burnish.scores, (hidden, weight, bias, 1.0, None, 0.7, [], torch.arange(ROWS)))
    teacher = hidden.detach().flip(0), weight.detach(), None, 1.0, 2.0
    torch.library.opcheck(torch.ops.burnish.divergences, (hidden, weight, None, 1.0, None, 0.7, [3], *teacher, 0.5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"index": torch.full((ROWS,), -100)}, "An index is -100"),
        ({"index": torch.zeros(2, dtype=torch.long)}, "in the shape"),
        ({"temperature": 0}, "must be positive"),
        ({"suppressed": [WIDTH]}, "suppressed holds"),
        ({"weight": torch.zeros(WIDTH, 5)}, "weight must be"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    hidden, weight, _ = tensors()
    with pytest.raises(burnish.BurnishError, match=message):
        chunked_logprobs_and_entropy(**{"hidden": hidden, "weight": weight, "index": torch.arange(ROWS)} | changes)


@needs_triton
@interpreted
@pytest.mark.parametrize("name", ["statistics", "score_gradient", "divergence_sums", "divergence_gradient"])
def test_a_wrong_kernel_warns_and_is_not_used(name, triton_on_cpu, monkeypatch):
    from burnish.kernels.triton import head as triton

    monkeypatch.setattr(lm_head, "select_backend", cache(select_on_cpu.__wrapped__))
    original = getattr(triton, name)
    monkeypatch.setattr(triton, name, lambda *inputs: 1.01 * original(*inputs))
    inputs = hidden, weight, _ = tensors()
    with pytest.warns(UserWarning, match="differ from torch's"):
        actual = chunked_logprobs_and_entropy(hidden, weight, torch.arange(ROWS))
    assert_same(actual, scores_of(exact_head(hidden, weight), torch.arange(ROWS)), inputs[:2])


@needs_triton
@interpreted
@pytest.mark.parametrize("method", tiny.quick(["sft", "distillation"], "sft"))
def test_trainers_get_the_plain_gradient_from_triton(method, triton_on_cpu, tmp_path):
    hits = select_on_cpu.cache_info().hits
    plain.assert_same_step(*steps.METHODS[method](steps.build(method, "gemma2"), tmp_path, {}))
    assert select_on_cpu.cache_info().hits > hits
    assert "triton" in select_on_cpu(torch.device("cpu"), torch.float32).__name__


@needs_triton
@pytest.mark.parametrize("generation", tiny.quick([75, 80, 89, 90], 90))
def test_every_kernel_of_the_head_compiles(generation):
    environment = compiling_environment()
    script = Path(__file__).with_name("compile_programs.py")
    done = subprocess.run([sys.executable, script, str(generation)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"sm_{generation}: 10\n"


def head_trainer(method, tied, folder):
    """Return a trainer, its LM head's weight and name, and the plain gradients of its one step."""
    model = tiny.model("llama", tie_word_embeddings=tied)
    trainer, copy, loss = steps.METHODS[method](model, folder, {})
    name = "model.embed_tokens.weight" if tied else "lm_head.weight"
    return trainer, model.lm_head.weight, name, plain.gradients(copy, loss)


@pytest.fixture
def direct_writes(monkeypatch):
    """Record, for every backward pass of the head, whether it adds straight to the loop's gradient buffer."""
    calls, initialize = [], head.HeadGradient.__init__

    def record(self, *arguments):
        calls.append(arguments[-1] is not None)
        initialize(self, *arguments)

    monkeypatch.setattr(head.HeadGradient, "__init__", record)
    return calls


@pytest.mark.parametrize("hook", [None, "register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("method", ["sft", "distillation"])
def test_the_head_bypasses_autograd_unless_its_weight_has_hooks(method, tied, hook, direct_writes, tmp_path):
    trainer, weight, name, expected = head_trainer(method, tied, tmp_path)
    seen = []

    def triple(gradient):
        seen.append(gradient.clone())
        return 3 * gradient

    if hook == "register_hook":
        weight.register_hook(triple)
    elif hook:
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", triple(weight.grad)))
    _, gradients = plain.trained_gradients(trainer)
    assert set(direct_writes) == {hook is None}
    if hook:
        close(sum(seen), expected[name])
        expected[name] = 3 * expected[name]
    close(gradients, expected)
