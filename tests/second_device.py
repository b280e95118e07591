"""A simulated accelerator with real numbers, which refuses to mix with CPU tensors.

Registering a device changes the whole process, which is why this is not a test module.
"""

from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
DEVICE = torch.device("toy", 0)
torch.get_device_module(DEVICE).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # for checkpointing
aten = torch.ops.aten
_TRANSFERS = (aten.copy_.default, aten._to_copy.default)
_TAKE_CPU_INDICES = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_TAKE_CPU_SCALARS = (*_TAKE_CPU_INDICES, aten.fill_.Tensor, aten.masked_fill.Tensor, aten.masked_fill_.Tensor)


class ToyTensor(torch.Tensor):
    """A tensor whose values are attached to its storage, so that they follow an assignment to `.data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        storage = tensor.untyped_storage()
        storage.values, storage.data_ptr = values.untyped_storage(), values.untyped_storage().data_ptr
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(_run, function, args, dict(kwargs or {}))


def dispatch(run, function, args, kwargs):
    """`streams` replaces this, to put operations off."""
    return run(function, args, kwargs)


def _run(function, args, kwargs):
    checked = [args[0], *args[2:]] if function in _TAKE_CPU_INDICES else args
    on_cpu = [value for value in tree_leaves((checked, kwargs)) if torch.is_tensor(value) and value.is_cpu]
    # As on CUDA, a scalar on the CPU may be an operand of an elementwise operation, but not its target.
    if torch.Tag.pointwise in function.tags or function in _TAKE_CPU_SCALARS:
        target = kwargs.get("out", args[0]) if function._schema.is_mutable else None
        on_cpu = [value for value in on_cpu if value.dim() or value is target]
    if on_cpu and function not in _TRANSFERS:
        raise RuntimeError(f"{function} got tensors on two devices")
    leaves_device = kwargs.get("device") is not None and kwargs.pop("device").type == "cpu"
    result = function(*tree_map(values_of, args), **tree_map(values_of, kwargs))
    if function._schema.is_mutable:
        return kwargs.get("out", args[0]) if torch.is_tensor(result) else result
    return (
        result
        if leaves_device
        else tree_map(lambda value: ToyTensor(value) if torch.is_tensor(value) else value, result)
    )


def values_of(tensor):
    if not torch.is_tensor(tensor) or tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage().values
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_cpu(function):
    return lambda *args, **kwargs: ToyTensor(function(*args, **kwargs | {"device": "cpu"}))


_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
for _factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    _kernels.impl(_factory, _on_cpu(_factory))
_kernels.impl(
    "_copy_from",
    lambda source, target, non_blocking=False: dispatch(_run, aten.copy_.default, (target, source, non_blocking), {}),
)


def move_runs(folder, names):
    """Move each run from this device to the CPU and back."""
    from burnish.models import export_check

    import runs
    import tiny

    make = partial(runs.make, dropout=0.0, max_steps=6)  # Each device draws its own masks.
    for name in names:
        # With the default seed, two of a token's pre-activations differ in the last bit, so rounding would select.
        seeded = partial(make, name, seed=1) if "saes" in name else partial(make, name)
        unbroken = seeded(folder / name / "unbroken")
        unbroken.train()
        for last, use_cpu in ((3, False), (5, True), (None, False)):
            host = (
                {"optimizer_offloading": True, "activation_offloading": True}
                if last is None and "saes" not in name
                else {}
            )
            trainer = seeded(folder / name / "moved", callbacks=[runs.crash_after(last)], use_cpu=use_cpu, **host)
            with suppress(runs.Crash):
                trainer.train(resume_from_checkpoint=True)
            assert {value.device.type for value in trainer._weights.module.state_dict().values()} == {
                "cpu" if use_cpu else "toy"
            }
        assert {value.device.type for value in trainer._weights.masters.values()} == {"cpu" if host else "toy"}
        with patch("burnish.models.export_check.check_logits", wraps=export_check.check_logits) as check:
            trainer.save_model()
        assert check.called or "saes" in name
        torch.testing.assert_close(tiny.logged(trainer), tiny.logged(unbroken), atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(runs.weights(trainer), runs.weights(unbroken), atol=2e-4, rtol=1e-4, equal_nan=True)

    # With no room for the optimizer, the plan puts it on the host.
    needed = make("sft", folder / "roomy", use_cpu=False, bf16=True).model_wrapper.runner.plan.activations
    least = min(needed.activation_bytes(needed.needs.row_tokens, policy) for policy in needed._policies())
    budget = needed.budget - needed.free_bytes + least - 1
    tight, plain = (
        make("sft", folder / name, bf16=True, max_steps=3, **more)
        for name, more in (("tight", {"use_cpu": False, "memory_budget": budget}), ("cpu", {}))
    )
    tight.train(), plain.train()
    assert tight._weights.master_device.type == "cpu" and tight._weights.device.type == "toy"
    torch.testing.assert_close(tiny.logged(tight), tiny.logged(plain), atol=0, rtol=0.01)
