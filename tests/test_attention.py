"""Attention over packed batches against dense attention, and how batches are packed and split."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import compiling_environment, needs_cuda
from peft import LoraConfig, get_peft_model

from burnish.data.sequence import TokenSequence
from burnish.kernels import flex
from burnish.kernels.attention import AttentionParams, Window, segment_attention
from burnish.models import sdpa
from burnish.models.batch import TokenBatch, TokenBudget, split_into_micro_batches
from burnish.models.causal_lm import CausalLM
from burnish.rollout.requests import SamplingParams, SamplingRequest
from burnish.rollout.sampler import LocalSampler
from burnish.utils.hardware import find_device, prefers_fp16

import plain
import steps
import tiny
from packed_rows import dense, forest, is_within, packed

CPU = torch.device("cpu")
token_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8)


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr("burnish.kernels.attention._LONG_ROW", 145)


def inputs(batch):
    torch.manual_seed(0)
    return [torch.randn(len(batch), heads, 16, requires_grad=True) for heads in (6, 2, 2)]


PARAMS = [
    AttentionParams(0.3),
    AttentionParams(0.3, Window(50)),
    AttentionParams(0.3, Window(1)),
    AttentionParams(0.3, Window(70, is_chunked=True)),
    AttentionParams(0.5, Window(130), softcap=1.5),
    AttentionParams(0.3, Window(50), sinks=torch.linspace(-2, 4, 6).requires_grad_()),
]


@pytest.mark.parametrize("params", PARAMS)
def test_segments_equal_dense_attention(params):
    batch = forest()
    tensors = inputs(batch)
    actual, expected = segment_attention(*tensors, batch.segments, params), dense(batch, *tensors, params)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    tensors += [] if params.sinks is None else [params.sinks]
    gradients = (torch.autograd.grad(output, tensors, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-5)


def test_dropout_has_the_gradient_of_the_mask_it_drew():
    batch = TokenBatch.of([TokenSequence.from_ids(ids, 1) for ids in ([1, 2, 3, 4], [1, 2, 5])], CPU)
    tensors = inputs(batch)

    def attend(*tensors):
        torch.manual_seed(1)
        return segment_attention(*tensors, batch.segments, AttentionParams(0.3, dropout=0.4))

    assert not torch.allclose(attend(*tensors), dense(batch, *tensors, AttentionParams(0.3)), atol=0.1)
    assert torch.autograd.gradcheck(attend, [tensor.double() for tensor in tensors], atol=1e-4, fast_mode=True)


@pytest.mark.parametrize("chunk", [100, 2048])
@pytest.mark.parametrize("params", PARAMS[:4])
def test_masked_sdpa_equals_dense_attention(params, chunk, monkeypatch):
    monkeypatch.setattr(sdpa, "_CHUNK", chunk)
    batch = forest()
    tensors = inputs(batch)
    actual, expected = (
        sdpa.MaskedAttention(batch.segments, CPU).attend(*tensors, params),
        dense(batch, *tensors, params),
    )
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, tensors, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-5)


def test_without_flex_an_accelerator_calls_sdpa_once_a_layer(tmp_path, monkeypatch, caplog):
    """FlexAttention fails here as it would without a compiler."""
    monkeypatch.setattr("burnish.models.runner._TILED_DEVICES", ())
    monkeypatch.setattr("burnish.models.probes.has_flex_attention", lambda device: True)
    monkeypatch.setattr(flex, "_kernel_options", lambda *_: 1 / 0)
    step = steps.sft(tiny.model(), tmp_path, {"micro_batch_tokens": 10_000})
    assert caplog.text.count("FlexAttention is not usable here (division by zero)") == 1
    with patch.object(sdpa, "_attend", wraps=sdpa._attend) as calls:
        plain.assert_same_step(*step)
    assert calls.call_count == 2 * 2  # Backward repeats each of the two layers' calls.


@settings(max_examples=25, deadline=None, derandomize=True)
@given(token_lists, st.sampled_from([None, Window(1), Window(50), Window(200), Window(50, True), Window(140, True)]))
def test_flexs_mask_and_its_blocks_show_each_query_its_own_sequence(lists, window):
    batch = packed([np.repeat(ids, 37).tolist() for ids in lists])
    length = -(-len(batch) // 128) * 128
    expected = np.eye(length, dtype=bool)
    for segment in batch.segments:
        path = segment.sequence(torch.arange(len(batch))).numpy()
        for place in range(segment.context, len(path)):
            expected[path[place], path[: place + 1][is_within(window, place, np.arange(place + 1))]] = True
    first_keys, query_stops, *tables = flex._mask(batch.segments, window, length)
    keys, queries = np.arange(length), np.arange(length)[:, None]
    assert np.array_equal((first_keys[:, None] <= keys) & (keys <= queries) & (queries < query_stops), expected)

    # A kernel skips the blocks that are not listed, and does not mask the full ones.
    partial, full, *transposed = (
        np.argsort(order[0, 0]) < counts[0, 0, :, None] for counts, order in zip(tables[::2], tables[1::2], strict=True)
    )
    blocks = expected.reshape(-1, 128, length // 128, 128)
    assert (blocks.any((1, 3)) <= partial ^ full).all() and (full <= blocks.all((1, 3))).all()
    assert np.array_equal(transposed, [partial.T, full.T])


def run_flex(folder, *arguments, is_interpreted=True):
    pytest.importorskip("triton")
    environment = compiling_environment()
    environment |= {"TORCHINDUCTOR_CACHE_DIR": str(folder)} | ({"TRITON_INTERPRET": "1"} if is_interpreted else {})
    command = [sys.executable, Path(__file__).with_name("flex_on_cpu.py"), *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True)


@pytest.mark.slow
def test_flexs_kernels_equal_dense_attention_and_compile_once_for_all_rows(tmp_path):
    assert run_flex(tmp_path, "gradients").split() == ["4"]


@pytest.mark.slow
def test_flex_trains_with_the_plain_gradient_and_compiles_once(tmp_path):
    assert run_flex(tmp_path, "training", tmp_path / "run").split()[-1] == "1"


@pytest.mark.slow
def test_flex_trains_with_sinks_and_chunks(tmp_path):
    run_flex(tmp_path, "todays_models", tmp_path / "run")


@pytest.mark.slow
def test_a_second_run_finds_flex_in_the_cache(tmp_path):
    assert [run_flex(tmp_path, "cache").split() for _ in range(2)] == [["2", "0"], ["0", "2"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generation", "dtype"), [(75, "float16"), (80, "bfloat16"), (89, "bfloat16"), (89, "float32"), (90, "bfloat16")]
)
def test_flexs_kernels_fit_each_cards_shared_memory(generation, dtype, tmp_path):
    output = run_flex(tmp_path, "fit", generation, dtype, 64, 128, 256, is_interpreted=False)
    assert len(output.splitlines()) == 3


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize(("width", "softcap"), [(64, None), (128, None), (256, 5.0)])
def test_flex_on_a_gpu_equals_dense_attention_at_real_widths_and_compiles_once(width, softcap):
    device, graphs = find_device(), []
    dtype = torch.float16 if prefers_fp16(device) else torch.bfloat16
    torch.manual_seed(0)
    for batch, window in ((packed([[1, 2, 3], [1, 2, 4]]), None), (forest(), 200), (packed([[1] * 1280]), None)):
        params = AttentionParams(width**-0.5, window and Window(window), softcap)
        *tensors, upstream = (
            torch.randn(len(batch), heads, width).to(dtype).requires_grad_() for heads in (6, 2, 2, 6)
        )
        actual = flex.FlexAttention(batch.segments, device).attend(*(each.to(device) for each in tensors), params)
        outputs = actual.cpu().float(), dense(batch, *tensors, params)
        results = ((output, *torch.autograd.grad(output, tensors, upstream.float())) for output in outputs)
        for found, expected in zip(*results, strict=True):
            assert (found - expected).float().norm() <= 4 * torch.finfo(dtype).eps * expected.float().norm()
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[-1] > 0


def model_with_large_biases(bias=64):
    """As in Qwen2, they lie on each head's slowest rotary pair, and add thousands to every score."""
    model = tiny.model("qwen2", hidden_size=128, num_attention_heads=2, num_key_value_heads=1, intermediate_size=64)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.view(-1, 64)[:, [31, 63]] = bias
    return model.bfloat16()


def test_large_query_and_key_biases_spoil_neither_samples_nor_scores():
    model, prompt = model_with_large_biases(), np.arange(7, 40, dtype=np.int32)
    wrapper = CausalLM(model, torch.bfloat16)
    ((sample,),) = LocalSampler(wrapper).sample([SamplingRequest(prompt, [0], 24)], SamplingParams(top_k=1))
    ids = [*prompt, *sample.ids]
    with torch.no_grad():  # transformers' SDPA has fp32 scores.
        (expected,), _ = plain.logprobs(model, [(ids, len(prompt))])
    for logprobs in (sample.logprobs, wrapper.logprobs(TokenSequence.from_ids(ids, len(prompt)))):
        assert np.abs(logprobs - expected.float().numpy()).max() < 0.1


def test_the_probe_packs_a_model_with_large_biases():
    model = get_peft_model(model_with_large_biases(256), LoraConfig(), autocast_adapter_dtype=False)
    assert CausalLM(model, torch.bfloat16).runner.can_pack


@settings(max_examples=60, deadline=None, derandomize=True)
@given(token_lists)
def test_a_batch_holds_each_sequence_and_each_target(lists):
    batch = TokenBatch.of([TokenSequence.from_ids(ids, 2) for ids in lists], CPU)
    assert [segment.sequence(batch.input_ids).tolist() for segment in batch.segments] == lists
    assert [sequence.ids.tolist() for sequence in batch.sequences] == lists
    assert batch.targets.tolist() == [token for ids in lists for token in ids[2:]]
    assert batch.input_ids[batch.logit_indices].tolist() == [token for ids in lists for token in ids[1:-1]]
    assert batch.positions[batch.logit_indices].tolist() == [place for ids in lists for place in range(1, len(ids) - 1)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(token_lists, st.integers(1, 20))
def test_a_split_keeps_every_group_and_the_limit(lists, limit):
    groups = [[TokenSequence.from_ids(ids, 1)] for ids in lists]
    runs = split_into_micro_batches(groups, TokenBudget(limit, limit))
    assert [group for run in runs for group in groups[run]] == groups
    for run in runs:
        assert len(groups[run]) == 1 or len(TokenBatch.of([group[0] for group in groups[run]], CPU)) <= limit
