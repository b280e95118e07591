"""Runs on the simulated device with streams. Registering it changes the whole process, so this is not a test module."""

from collections import Counter
from unittest.mock import patch

import streams
import torch
from second_device import DEVICE

from burnish import DistillationTrainer
from burnish.distributed import RankGroup
from burnish.rollout.generator import RolloutGenerator
from burnish.training import host_gradients, master_weights, optimizer

import runs
import tiny

streams.enable()
_THE_READ = "metrics.py:all_reduce"
# A round may read what its steps are made from, and peft copies a prompt's indices itself.
_BEFORE_A_STEP = {
    "rloo": "rloo.py:_kl_by_completion",
    "saes": "activations.py:read",
    "p-tuning": "peft_model.py:get_prompt",
}


def _train(name, folder, rows=None, **settings):
    """Return the trainer, and the waits in its steps 3 and 4 other than those of sampling."""
    marks, generate, histc = [], RolloutGenerator.generate, torch.histc

    def sample(*arguments):
        before = len(streams.waits)
        groups = generate(*arguments)
        del streams.waits[before:]
        return groups

    callbacks = [tiny.At(step, lambda control: marks.append(len(streams.waits))) for step in (2, 4)]
    settings = {"max_steps": 4, "save_strategy": "no", "use_cpu": False} | settings
    with (
        patch.object(RolloutGenerator, "generate", sample),
        patch.object(optimizer, "has_triton", lambda device: device == DEVICE),
        patch.object(torch, "histc", lambda values, **bins: histc(values.float(), **bins)),  # A CPU takes no integers.
    ):
        trainer = runs.make(name, folder, rows, callbacks, dropout=0.0, **settings)
        trainer.train()
    return trainer, Counter(streams.waits[slice(*marks)])


def _assert_same_run(trainer, expected):
    torch.testing.assert_close(tiny.logged(trainer), tiny.logged(expected), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(runs.weights(trainer), runs.weights(expected), atol=2e-4, rtol=1e-4, equal_nan=True)


def wait_once_a_step(folder, name, settings):
    """Check that the step's one read is its only wait, and that the run equals one on the CPU."""
    trainer, waits = _train(name, folder / "device", **settings)
    for allowed in [place for part, place in _BEFORE_A_STEP.items() if part in name]:
        assert waits.pop(allowed, 0) <= 2
    assert waits == {_THE_READ: 2}
    _assert_same_run(trainer, _train(name, folder / "cpu", use_cpu=True, **settings)[0])


def route_to_teachers(folder):
    rows = [row | {"teacher_id": "ab"[index % 3 == 0]} for index, row in enumerate(tiny.completion_rows())]
    teachers = {"a": tiny.model(seed=1), "b": tiny.model(seed=2)}

    def with_two_teachers(model, teacher_model, **arguments):
        return DistillationTrainer(model, teachers, **arguments)

    with patch("burnish.DistillationTrainer", with_two_teachers):
        _, waits = _train("distillation", folder, rows, batch_size=4)
    assert waits == {_THE_READ: 2}


def offload_the_optimizer(folder, name):
    """The pieces are smaller than some tensors, and only a few gradients may be pending."""
    settings = {"micro_batch_tokens": 30, "batch_size": 4, "max_grad_norm": 0}
    with (
        patch.multiple(host_gradients, PIECE=1000, _MAX_PENDING_BYTES=10_000),
        patch.object(master_weights, "PIECE", 1 << 16),
    ):
        trainer, waits = _train(name, folder / "host", optimizer_offloading=True, **settings)
    assert trainer._weights.master_device.type == "cpu"
    assert waits == {"host_gradients.py:_synchronize": 2, _THE_READ: 2}, waits
    expected, _ = _train(name, folder / "device", optimizer_offloading=False, **settings)
    assert tiny.logged(trainer)[0] == tiny.logged(expected)[0]
    # The head adds to a sum on the device in fp32, and otherwise returns its gradient in the weight's dtype.
    tolerance = 0.02 if "bf16" in name else 1e-5
    for metric in ("loss", "grad_norm"):
        torch.testing.assert_close(tiny.logged(trainer, metric), tiny.logged(expected, metric), atol=0, rtol=tolerance)


def sum_on_the_host():
    """Sums over micro-batches and ranks have the plain path's bits, and the ranks exchange buckets on the device."""
    torch.manual_seed(0)
    shapes, reduced = [(3,), (50, 50), (7, 9), (0,), (999,)], []
    gradients = [[torch.randn(shape).bfloat16() for shape in shapes] for _ in range(3)]
    totals = master_weights.pinned_like(gradients[0])

    class TwoEqualRanks(RankGroup):
        def all_reduce(self, tensors):
            reduced.extend((tensor.mul_(2).device, len(tensor)) for tensor in tensors)

    with (
        patch.multiple(host_gradients, PIECE=1000, _MAX_PENDING_BYTES=3000),
        host_gradients.HostGradients(DEVICE) as host,
    ):
        on_device = [[gradient.to(DEVICE) for gradient in batch] for batch in gradients]
        before = len(streams.waits)
        for number, batch in enumerate(on_device):
            for total in totals:
                host.add(total, batch.pop(0).clone(), overwrite=number == 0)
        assert len(streams.waits) == before
        host.all_reduce(TwoEqualRanks(size=2), totals)
        expected = [2 * (first.float() + second + third) for first, second, third in zip(*gradients, strict=True)]
        torch.testing.assert_close(totals, expected, atol=0, rtol=0)
    assert reduced == [(DEVICE, size) for size in (3, 1000, 1000, 563, 999)]
