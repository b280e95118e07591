"""Every random draw derives from the run's seed and a place, so there is no generator state to save."""

import random
from hashlib import blake2b

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, *place: int) -> int:
    """A 63-bit seed that is the same on every machine."""
    key = ":".join(map(str, (seed, purpose, *place))).encode()
    return int.from_bytes(blake2b(key, digest_size=8).digest()) >> 1


def permutation(count: int, seed: int, purpose: str, *place: int) -> np.ndarray:
    """NumPy promises a bit generator's stream for every version, and not that of its shuffles."""
    return np.argsort(np.random.PCG64(derive_seed(seed, purpose, *place)).random_raw(count), kind="stable")


def seed_everything(seed: int, purpose: str, *place: int) -> None:
    """Seed the global generators, from which a user's own functions draw."""
    derived = derive_seed(seed, purpose, *place)
    random.seed(derived)
    np.random.seed(derived % 2**32)
    torch.manual_seed(derived)
