"""Attention over packed batches against dense attention, and how batches are packed and split."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.data.sequence import TokenSequence
from burnish.kernels import attention as flex
from burnish.kernels.attention import AttentionParams, segment_attention
from burnish.models.batch import TokenBatch, TokenBudget, split_into_micro_batches

CPU = torch.device("cpu")
token_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=8)


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr("burnish.kernels.attention._LONG_ROW", 145)


def forest():
    prompt = list(range(150))
    lists = [[7] * 30, prompt + [1] * 120, prompt + [2] * 5, [*prompt[:60], 9], [5], [8] * 140]
    return TokenBatch.of([TokenSequence.from_ids(ids, 1) for ids in lists], CPU)


def dense(batch, query, key, value, params):
    """Each sequence on its own, with a full mask, in float64."""
    outputs = []
    for segment in batch.segments:
        q, k, v = (segment.sequence(tensor).double().transpose(0, 1) for tensor in (query, key, value))
        k, v = (tensor.repeat_interleave(len(q) // len(tensor), 0) for tensor in (k, v))
        scores = q @ k.mT * params.scale
        if params.softcap:
            scores = params.softcap * (scores / params.softcap).tanh()
        distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
        scores = scores.masked_fill((distance < 0) | (distance >= (params.window or 10**6)), -torch.inf)
        outputs.append((scores.softmax(-1) @ v).transpose(0, 1)[segment.context :])
    return torch.cat(outputs).float()


def inputs(batch):
    torch.manual_seed(0)
    return [torch.randn(len(batch), heads, 16, requires_grad=True) for heads in (6, 2, 2)]


PARAMS = [
    AttentionParams(0.3),
    AttentionParams(0.3, window=50),
    AttentionParams(0.3, window=1),
    AttentionParams(0.5, window=130, softcap=1.5),
]


@pytest.mark.parametrize("params", PARAMS)
def test_segments_equal_dense_attention(params):
    batch = forest()
    tensors = inputs(batch)
    actual, expected = segment_attention(*tensors, batch.segments, params), dense(batch, *tensors, params)
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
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


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("params", PARAMS)
def test_flex_attention_equals_dense_attention(params, monkeypatch):
    monkeypatch.setattr(flex, "_compiled_flex", lambda: flex.flex_attention)
    batch = forest()
    tensors = [tensor.detach() for tensor in inputs(batch)]
    row = flex.FlexAttention(batch.segments, batch.positions)
    torch.testing.assert_close(row.attend(*tensors, params), dense(batch, *tensors, params))

    # Uncompiled, FlexAttention reads the mask function alone; a kernel trusts the block lists.
    mask = row.mask(params.window)
    index = torch.arange(mask.shape[-1])
    blocks = mask.mask_mod(0, 0, index[:, None], index).unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    assert (mask.to_dense()[0, 0].bool() >= blocks.any(3).any(1)).all()
    for query, (count, keys) in enumerate(zip(mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0], strict=True)):
        assert blocks[query][:, keys[:count]].all()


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
