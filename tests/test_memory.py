"""Activation checkpointing and offloading leave the gradient as it is."""

import errno
import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError

from burnish import BurnishError
from burnish.memory import (
    OffloadActivations,
    checkpoint,
    checkpointing,
    get_act_offloading_ctx_manager,
    offload,
    stores,
)

import plain
import steps
import tiny


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 48)
        self.register_buffer("scale", torch.rand(2, 40, 16))

    def forward(self, stream):
        query, key, value = self.mix(stream).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)  # views of one storage
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return stream + F.dropout(attended.tanh() * self.scale, 0.3)


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(6)))


def gradients(model, *contexts):
    """Backward runs outside the contexts."""
    torch.manual_seed(1)
    with contexts[0] if contexts else nullcontext(), contexts[1] if contexts[1:] else nullcontext():
        loss = model(torch.randn(2, 40, 16)).float().square().sum()
    return torch.autograd.grad(loss, list(model.parameters()))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def sdpa_flags():
    return [
        getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in ("flash", "mem_efficient", "math", "cudnn")
    ]


def test_recomputation_uses_the_forward_passes_sdpa_backend():
    block, flags = network()[0], sdpa_flags()

    def backward_outside(wrap):
        torch.manual_seed(1)
        with sdpa_kernel([SDPBackend.MATH]):
            loss = wrap(block, torch.randn(2, 40, 16)).sum()
        return torch.autograd.grad(loss, list(block.parameters()))

    with pytest.raises(CheckpointError):
        backward_outside(lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False))
    assert_same(backward_outside(checkpoint), backward_outside(lambda block, stream: block(stream)))
    assert sdpa_flags() == flags


def test_cudnn_attention_is_off_in_both_passes_and_only_there():
    seen = []
    checkpoint(lambda x: seen.append(sdpa_flags()[3]) or x.exp(), torch.ones(1, requires_grad=True)).backward()
    assert seen == [False, False] and sdpa_flags()[3]


@pytest.mark.parametrize("keep_attention", [False, True])
def test_recomputation_has_the_forward_passes_autocast_and_dropout(keep_attention):
    model, calls = network(), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    expected = gradients(model, torch.autocast("cpu"))
    with Counting():
        assert_same(gradients(model, torch.autocast("cpu"), checkpointing(model, keep_attention)), expected)
    assert calls.count(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default) == (
        6 if keep_attention else 12
    )
    assert all("forward" not in vars(block) for block in model)


@pytest.mark.parametrize("in_flight", [0, 2])
def test_offloading_to_disk_frees_the_tensors_and_keeps_the_gradient(in_flight, tmp_path):
    model, storages = network(), []
    expected, offloading = gradients(model), OffloadActivations(max_fwd_stash_size=in_flight, directory=tmp_path)
    for _ in range(2):
        assert_same(gradients(model, offloading), expected)
    model[0].mix.register_forward_hook(
        lambda module, args, output: storages.append(StorageWeakRef(output.untyped_storage()))
    )
    for context, is_freed in ((nullcontext(), False), (offloading, True)):
        with context:
            output = model(torch.randn(2, 40, 16))
        assert storages[-1].expired() == is_freed and output.requires_grad
    assert not list(tmp_path.iterdir())  # the file has no name


def test_what_is_moved_and_what_stays():
    model = nn.Sequential()
    model.body, model.lm_head = nn.Linear(64, 64), nn.Linear(64, 64)
    model.register_buffer("scale", torch.rand(32, 64))
    inputs, offloading = torch.randn(32, 64, requires_grad=True), get_act_offloading_ctx_manager(model)
    with offloading:
        hidden = model.body(inputs) * model.scale  # saves the inputs, a weight and a buffer
        loss = model.lm_head(hidden).sum() + (inputs[:16, 8:] * inputs.T[8:, 16:].T).sum() + inputs[0, :4].exp().sum()
    assert offloading.offloaded_bytes == inputs.nbytes and not model.lm_head._forward_hooks
    plain_loss = model.lm_head(model.body(inputs) * model.scale).sum()
    plain_loss = plain_loss + (inputs[:16, 8:] * inputs[16:, 8:]).sum() + inputs[0, :4].exp().sum()
    torch.testing.assert_close(*(torch.autograd.grad(total, inputs) for total in (loss, plain_loss)))


def test_with_checkpointing_only_the_layers_inputs_move():
    model, offloading = network(), OffloadActivations()
    assert_same(gradients(model, offloading, checkpointing(model)), gradients(model))
    assert offloading.offloaded_bytes == 7 * 2 * 40 * 16 * 4  # and the output, which the loss saves


def test_a_storage_changed_in_place_is_moved_again():
    weight, values = torch.ones(999, requires_grad=True), torch.ones(999)
    with OffloadActivations(max_fwd_stash_size=0):
        first = (weight * values).sum()
        second = (weight * values.mul_(2)).sum()
    assert torch.autograd.grad(first + second, weight)[0].tolist() == [3] * 999


def test_a_dtensor_comes_back_as_one(tmp_path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        values = distribute_tensor(torch.rand(40, 40), init_device_mesh("cpu", (1,)), [Shard(0)]).requires_grad_()
        with OffloadActivations(max_fwd_stash_size=0) as offloading:
            loss = values.exp().sum()
        assert offloading.offloaded_bytes == 6400
        assert_same(torch.autograd.grad(loss, values)[0].full_tensor(), values.full_tensor().exp())
    finally:
        # torch 2.6 joins gloo's threads with the GIL held, which one of them may still need to free a tensor.
        time.sleep(0.5)
        torch.distributed.destroy_process_group()


def test_a_full_disk_is_a_clear_error(monkeypatch, tmp_path):
    def full(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = SimpleNamespace(seek=lambda place: None, write=full, close=lambda: None)
    monkeypatch.setattr(stores.tempfile, "TemporaryFile", lambda **options: file)
    with pytest.raises(BurnishError, match=r"Cannot offload activations to .*: No space left on device"):
        gradients(network(), OffloadActivations(directory=tmp_path))


class LateStreams(TorchDispatchMode):
    """A device whose side stream copies only when someone waits, and whose freed memory is overwritten at once."""

    def __init__(self):
        super().__init__()
        self.queue, self.queued, self.done, self.most_pending, self.has_waited = [], 0, 0, 0, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten.copy_.default:
            return function(*args, **kwargs or {})
        assert self.has_waited, "a copy may overtake the work that fills its source"
        self.queue.append([(StorageWeakRef(tensor.untyped_storage()), len(tensor)) for tensor in args[:2]])
        self.queued, self.has_waited = self.queued + 1, False
        self.most_pending = max(self.most_pending, len(self.queue))
        return args[0] if any(copy[0][0] == self.queue[-1][0][0] for copy in self.queue[:-1]) else args[0].fill_(255)

    def wait_event(self, event):
        while self.done < event:
            storages = [(torch.UntypedStorage._new_with_weak_ptr(weak.cdata), size) for weak, size in self.queue.pop(0)]
            target, source = (data and torch.empty(0, dtype=torch.uint8).set_(data)[:size] for data, size in storages)
            assert target is not None, "a copy writes to freed memory"
            target.fill_(255) if source is None else target.copy_(source)
            self.done += 1

    def install(self, monkeypatch):
        side = SimpleNamespace(
            wait_stream=lambda _: setattr(self, "has_waited", True), record_event=lambda: self.queued
        )
        module = SimpleNamespace(
            Stream=lambda device: side, stream=lambda stream: self, current_stream=lambda device: self
        )
        monkeypatch.setattr(torch, "get_device_module", lambda device: module)
        monkeypatch.setattr(offload, "shares_host_memory", lambda device: False)
        return self


def test_streams_whose_copies_complete_late(monkeypatch):
    model, streams, offloading = network(), LateStreams().install(monkeypatch), OffloadActivations(max_fwd_stash_size=3)
    expected = gradients(model)
    assert_same(gradients(model, offloading), expected)
    (store,) = offloading._stores.values()
    buffers = set(map(id, store._free))
    assert_same(gradients(model, offloading), expected)
    assert buffers == set(map(id, store._free))
    assert 3 <= streams.most_pending <= 8


@pytest.mark.parametrize("method", ["release", "get"])
def test_the_simulation_exposes_a_missing_wait(method, monkeypatch):
    model, original = network(), getattr(stores.StoredCopy, method)
    expected = gradients(model)
    LateStreams().install(monkeypatch)

    def careless(copy):
        with monkeypatch.context() as patch:
            patch.setattr(LateStreams, "wait_event", lambda streams, event: None)
            return original(copy)

    monkeypatch.setattr(stores.StoredCopy, method, careless)
    assert not all(map(torch.equal, gradients(model, OffloadActivations()), expected))


def test_a_device_without_streams_copies_at_once(monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda device: SimpleNamespace())
    monkeypatch.setattr(offload, "shares_host_memory", lambda device: False)
    assert_same(gradients(network(), OffloadActivations()), gradients(network()))


@pytest.mark.parametrize("failing_call", [2, 3], ids=["forward", "recomputation"])
def test_an_exception_in_a_step_leaves_nothing_behind(failing_call, tmp_path):
    model, calls = tiny.model(), iter(range(1, 99))
    switch = {"activation_checkpointing": True, "activation_offloading": True, "micro_batch_tokens": 9999}
    trainer, *_ = steps.sft(model, tmp_path, switch)

    def fail(module, args):
        if next(calls) == failing_call:
            raise KeyError

    with (
        model.model.layers[0].mlp.register_forward_pre_hook(fail),
        model.model.layers[1].mlp.register_forward_pre_hook(fail),
        pytest.raises(KeyError),
    ):
        trainer.train()
    with torch.autograd.graph.disable_saved_tensors_hooks("a hook is left"):  # which raises if there is one
        assert all(sdpa_flags())
    plain.assert_same_step(*steps.sft(model, tmp_path, {}))
