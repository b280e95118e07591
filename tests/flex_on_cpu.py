"""FlexAttention's CUDA kernels without a GPU: Inductor lowers CPU tensors through the templates that it has for CUDA.

The kernels run in Triton's interpreter, or compile to cubins, which gives their shared memory. That shows nothing of
speed, races or tensor cores' rounding. torch's private functions are patched for good, so this is a program:

    TRITON_INTERPRET=1 python flex_on_cpu.py gradients | training FOLDER | todays_models FOLDER | cache
    python flex_on_cpu.py fit GENERATION DTYPE WIDTH...
"""

import inspect
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._inductor import choices
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.attention import flex_attention
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from burnish.kernels import flex
from burnish.kernels.attention import AttentionParams, Window

from cards import SHARED_MEMORY
from packed_rows import dense, forest, packed

CPU = torch.device("cpu")


def drop_cpu_case(function):
    """Define a function of torch's again, without its special case for a CPU."""
    function = inspect.unwrap(function)
    exec(inspect.getsource(function).replace('== "cpu"', '== "no device"'), function.__globals__)


@contextmanager
def as_if_on(generation):
    """Let Inductor choose that card's block sizes, and generate Triton code that it does not compile."""
    lowering = "flex.flex_attention" if find_spec("torch._inductor.kernel.flex") else "flex_attention"
    drop_cpu_case(import_module(f"torch._inductor.kernel.{lowering}").flex_attention)
    drop_cpu_case(flex_attention._apply_kernel_options)
    patches = [
        torch._inductor.config.patch(cpu_backend="triton", compile_threads=1),
        # Triton pipelines only aligned loads, so without this the shared memory would come out far too low.
        patch("torch._inductor.graph.should_assume_input_aligned", lambda _: True),
        patch("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None),
        patch("torch.cuda.get_device_capability", lambda *_: divmod(generation, 10)),
        patch.object(choices, "CPUConfigHeuristic", getattr(choices, "CUDAConfigHeuristic", None), create=True),
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "no driver"),
        patch.object(flex_attention, "_validate_device", lambda *_: None),
        patch.object(CachingAutotuner, "precompile", lambda *_, **__: None),
        patch("burnish.models.probes.has_flex_attention", lambda device: True),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


@contextmanager
def interpreted():
    """The interpreter has no libdevice, needs no search for a launch's best options, and is slow with small blocks."""

    def run(kernel, *arguments, **options):
        kernel.configs = kernel.configs[:1]
        return original(kernel, *arguments, **options)

    original = CachingAutotuner.run
    tanh = patch("triton.language.extra.libdevice.tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)
    sizes = dict.fromkeys((f"BLOCK_{name}" for name in ("M", "N", "M1", "N1", "M2", "N2")), 128)
    blocks = patch.object(flex, "_kernel_options", lambda *card, own=flex._kernel_options: own(*card) | sizes)
    with as_if_on(90), tanh, blocks, patch.object(CachingAutotuner, "run", run):
        yield


def compilations():
    return counters["stats"]["unique_graphs"]


def random_inputs(batch, widths, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = zip((2, 1, 1), (widths[0], *widths), strict=True)
    return [torch.randn(len(batch), *shape).to(dtype).requires_grad_() for shape in shapes]


def assert_exact(batch, inputs, params, tolerance=1e-5):
    outputs = flex.FlexAttention(batch.segments, CPU).attend(*inputs, params), dense(batch, *inputs, params)
    found = [[output] for output in outputs]
    if outputs[0].requires_grad:
        upstream, trained = torch.randn_like(outputs[0]), [tensor for tensor in inputs if tensor.requires_grad]
        trained += [] if params.sinks is None else [params.sinks]
        found = [[output, *torch.autograd.grad(output, trained, upstream.to(output))] for output in outputs]
    for actual, expected in zip(*found, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def gradients():
    """One compilation serves all lengths, windows, layouts and gradient modes."""
    with interpreted():
        short, plain = packed([[1, 2, 3], [1, 2, 4]]), AttentionParams(0.3)
        for batch in (short, forest(), packed([[1] * 256]), packed([[1] * 500, [2] * 12])):
            for window in (None, Window(200), Window(140, True)):
                assert_exact(batch, random_inputs(batch, (16, 16)), AttentionParams(0.3, window))
        query, key, value = random_inputs(short, (16, 16))
        assert_exact(short, [query, key.detach(), value], plain)
        assert_exact(short, [query.transpose(0, 1).contiguous().transpose(0, 1), key, value], plain)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert_exact(short, [query, key, value], plain)
        assert compilations() == 1

        assert_exact(forest(), random_inputs(forest(), (24, 8)), AttentionParams(0.5, Window(130), softcap=1.5))
        assert_exact(forest(), random_inputs(forest(), (16, 16), torch.half), AttentionParams(0.4, softcap=2.5), 2e-3)
        sinks = torch.tensor([-1.0, 3.0], requires_grad=True)
        assert_exact(forest(), random_inputs(forest(), (16, 16)), AttentionParams(0.3, Window(50), sinks=sinks))
    print(compilations())


def training(folder):
    """A model with a soft cap and a sliding window gets the plain gradient under each policy, from one compilation."""
    import plain
    import steps

    selective = {"activation_checkpointing": "selective"}
    cases = [
        ("dpo", True, {}, 1),
        ("sft", False, {"activation_checkpointing": True}, 2),
        ("sft", False, selective, 1),
        ("sft", True, selective | {"activation_offloading": True}, 1),
    ]
    with interpreted():
        for method, adapter, switch, passes in cases:
            model = steps.build(method, "gemma2", adapter)
            trainer, *expected = steps.METHODS[method](model, Path(folder), switch | {"micro_batch_tokens": 10_000})
            assert trainer.model_wrapper.runner.capabilities.use_flex_attention
            with patch.object(flex, "_compiled", wraps=flex._compiled) as calls:
                plain.assert_same_step(trainer, *expected)
            assert calls.call_count == 2 * (passes + (method == "dpo"))
    print(compilations())


def todays_models(folder):
    """Sinks and chunks get the plain gradient too, also where checkpointing keeps attention's output."""
    import plain
    import steps

    with interpreted():
        for architecture, switch in (("sinks", "selective"), ("sinks", False), ("chunks", "selective")):
            settings = {"activation_checkpointing": switch, "micro_batch_tokens": 10_000}
            trainer, *expected = steps.sft(steps.build("sft", architecture), Path(folder), settings)
            assert trainer.model_wrapper.runner.capabilities.use_flex_attention
            plain.assert_same_step(trainer, *expected)


def cache():
    """Print how many graphs Inductor had to compile, and how many it found in its cache."""
    with interpreted():
        batch = packed([[1, 2, 3]])
        assert_exact(batch, random_inputs(batch, (16, 16)), AttentionParams(0.3, softcap=2.0))
    print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])


def fit(generation, dtype, *widths):
    """Compile the forward and the backward kernel in place of each launch, and print their shared memory."""

    def build(kernel, *arguments, **options):
        if "_tem_" in kernel.fn.__name__:  # The others are small sums and copies.
            meta, config = kernel.triton_meta, kernel.configs[0]
            source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
            options = {"num_warps": config.num_warps, "num_stages": config.num_stages, "sanitize_overflow": False}
            binary = triton.compile(source, GPUTarget("cuda", int(generation), 32), options)
            assert binary.asm["cubin"]
            sizes.append(binary.metadata.shared)

    # Inductor's cache does not know which card is being imitated.
    with as_if_on(int(generation)), patch.object(CachingAutotuner, "run", build):
        torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
        for width in map(int, widths):
            sizes, batch = [], forest()
            inputs = random_inputs(batch, (width, width), getattr(torch, dtype))
            params = AttentionParams(0.1, softcap=50.0 if width > 128 else None)
            flex.FlexAttention(batch.segments, CPU).attend(*inputs, params).sum().backward()
            print(f"sm_{generation}, {dtype}, width {width}: {sizes} bytes", flush=True)
            assert len(sizes) == 2 and max(sizes) <= SHARED_MEMORY[int(generation)]


if __name__ == "__main__":
    {each.__name__: each for each in (gradients, training, todays_models, cache, fit)}[sys.argv[1]](*sys.argv[2:])
