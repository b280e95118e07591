"""Seeds. Every random draw derives from the run's seed and a position, so there is no generator state to save."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, Self

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    """Return a 63-bit seed that is the same on every machine. Rewording a `purpose` changes a run's numbers."""
    key = ":".join(map(str, (seed, purpose, *position))).encode()
    return int.from_bytes(blake2b(key, digest_size=8).digest()) >> 1


def permutation(count: int, seed: int, purpose: str, *position: int) -> np.ndarray:
    """Return `range(count)` shuffled by raw bits, which NumPy keeps stable across versions, unlike its shuffles."""
    return np.argsort(np.random.PCG64(derive_seed(seed, purpose, *position)).random_raw(count), kind="stable")


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed torch on the CPU and on `device`, which is the current one. Other accelerators keep their state."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch.get_device_module(device), "manual_seed", torch.manual_seed)(seed)


def seed_everything(seed: int, purpose: str, *position: int, device: torch.device) -> None:
    """Seed the global generators, from which dropout and a user's own functions draw."""
    derived = derive_seed(seed, purpose, *position)
    random.seed(derived)
    np.random.seed(derived % 2**32)
    seed_torch(derived, device)


@dataclass
class RandomState:
    """A separate state for the global generators of Python, NumPy and torch's CPU, which a block can draw from."""

    states: tuple[Any, Any, torch.Tensor]

    @classmethod
    def current(cls) -> Self:
        """Return the state that the generators have now."""
        return cls((random.getstate(), np.random.get_state(), torch.get_rng_state()))

    def copy(self) -> Self:
        """Return a state that goes on independently of this one."""
        return replace(self)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the generators go on from this state inside the block."""
        with preserve_rng_state(torch.device("cpu")):
            random.setstate(self.states[0])
            np.random.set_state(self.states[1])
            torch.set_rng_state(self.states[2])
            yield
            self.states = self.current().states


@contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch (the CPU's and `device`'s) after the block."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if hasattr(module := torch.get_device_module(device), "get_rng_state"):
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def random_tensors(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    """Return fixed normal values on the CPU, and leave torch's own generator alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes]
