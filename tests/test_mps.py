"""What a Mac needs, on stand-ins for `torch.mps`."""

import pytest
import torch
from torch.utils.checkpoint import DefaultDeviceType

from burnish.memory import checkpoint
from burnish.utils import hardware


def test_recomputation_draws_the_same_masks_and_leaves_the_generator_alone(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(DefaultDeviceType, "_default_device_type", "cpu")  # torch would remember the stand-in.
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)

    def layer(inputs):
        return (inputs * torch.rand(8, generator=generator)).sin()

    def run(call):
        generator.manual_seed(0)
        inputs = torch.ones(8, requires_grad=True)
        call(layer, call(layer, inputs)).sum().backward()
        return inputs.grad, generator.get_state()

    torch.testing.assert_close(run(checkpoint), run(lambda function, inputs: function(inputs)), atol=0, rtol=0)


@pytest.mark.parametrize(("held", "calls"), [(9, 0), (11, 1)])
def test_the_cache_is_emptied_only_under_pressure(held, calls, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: held)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(True))
    hardware.empty_mps_cache_above(10)
    assert len(emptied) == calls
